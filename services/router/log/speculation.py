"""Acceptance statistics of speculative decoding, for a sample or an engine."""

from dataclasses import dataclass

from trunkline.common.rpc.worker_pb2 import DraftOutcome, EngineState


@dataclass(slots=True)
class Acceptance:
    verifications: int = 0
    proposed: int = 0
    accepted: int = 0

    @classmethod
    def of(cls, engine: EngineState) -> "Acceptance":
        return cls(engine.verifications, engine.proposed_drafts, engine.accepted_drafts)

    @property
    def length(self) -> float:
        return 1 + self.accepted / self.verifications if self.verifications else 0.0

    @property
    def rate(self) -> float:
        return self.accepted / self.proposed if self.proposed else 0.0

    def add(self, outcome: DraftOutcome) -> None:
        self.verifications += 1
        self.proposed += outcome.proposed
        self.accepted += outcome.accepted

    def fields(self) -> dict[str, float]:
        """For `meta_info`."""
        if not self.verifications:
            return {}
        return {
            "spec_verify_ct": self.verifications,
            "spec_accept_length": self.length,
            "spec_accept_rate": self.rate,
            "spec_num_correct_drafts": self.accepted,
            "spec_num_proposed_drafts": self.proposed,
        }
