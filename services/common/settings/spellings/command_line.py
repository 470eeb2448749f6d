"""A command line's syntax beyond argparse's: underscores, `--no-` forms, dotted JSON keys and other engines' flags."""

import argparse
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from trunkline.common.settings.spellings.names import OWN_FLAGS, closest_name, find_rule, normalized
from trunkline.common.settings.spellings.other_engines import SHORT_NAMES
from trunkline.common.settings.spellings.rules import SWITCH, VALUES

# Carries NAME=VALUE through argparse, for the spellings that it does not know.
CARRIER = "--other-flag"

_FLAG = re.compile(r"(--?)([A-Za-z][\w.+-]*)(?:=(.*))?", re.ASCII | re.DOTALL)
# An abbreviation that is unique among these keeps its meaning when a newer flag starts the same way.
ESTABLISHED = """
    help config model-path model revision tokenizer-path skip-tokenizer-init trust-remote-code log-level host port
    served-model-name stream-interval incremental-streaming-output stalled-client-timeout max-indexer-topk-mib
    allow-auto-truncate chat-template default-chat-template-kwargs reasoning-parser tool-call-parser grammar-backend
    sampling-defaults enable-cache-report random-seed api-key admin-api-key allowed-origins grpc-secret
    grpc-tls-cert grpc-tls-key grpc-tls-ca grpc-tls-name redis-url advertise-host drain-timeout load-balance-method
    max-queued-requests max-priority max-failovers failover-timeout session-timeout max-sessions-mib
    stored-response-timeout max-stored-responses-mib enable-streaming-session enable-metrics max-total-tokens
    max-mamba-cache-size max-running-requests chunked-prefill-size max-prefill-tokens page-size disable-radix-cache
    disable-overlap-schedule enable-mixed-chunk schedule-policy watchdog-timeout weight-version device base-gpu-id
    dtype quantization kv-cache-dtype mamba-ssm-dtype load-format context-length json-model-override-args
    mem-fraction-static enable-return-routed-experts enable-return-indexer-topk attention-backend moe-runner-backend
    fp8-gemm-backend kernels cuda-graph-max-bs-decode cuda-graph-max-bs disable-cuda-graph disable-decode-cuda-graph
    disable-prefill-cuda-graph tp-size tp tensor-parallel-size ep-size ep expert-parallel-size attn-dp-size
    attention-data-parallel-size dp-size dp data-parallel-size enable-dp-attention enable-dp-lm-head moe-a2a-backend
    nnodes node-rank dist-init-addr nccl-init-addr dist-timeout gpu-id-step pp-size pipeline-parallel-size
    attn-cp-size attention-context-parallel-size moe-dp-size moe-data-parallel-size deepep-mode enable-eplb
    ep-num-redundant-experts enable-symm-mem enable-torch-symm-mem flashinfer-allreduce-fusion-backend
    enable-flashinfer-allreduce-fusion enforce-disable-flashinfer-allreduce-fusion disable-custom-all-reduce
    enable-deterministic-inference enable-memory-saver weight-update-timeout disaggregation-mode
    disaggregation-threshold disaggregation-transfer-backend disaggregation-ib-device disaggregation-timeout
    disaggregation-bootstrap-port speculative-algorithm speculative-num-steps speculative-num-draft-tokens
    speculative-eagle-topk speculative-draft-model-path speculative-draft-model speculative-max-batch-size
    speculative-disable-backoff
""".split()  # noqa: SIM905


class FlagParser(argparse.ArgumentParser):
    """With `add_flags`, it takes every spelling. Without, it is argparse's parser."""

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if args is not None and CARRIER in self._option_string_actions:
            args = list(self._rewritten(deque(args)))
        return super().parse_known_args(args, namespace)

    def _rewritten(self, words: deque[str]) -> Iterator[str]:
        registered = [option[2:] for option in self._option_string_actions if option[1] == "-" and option != CARRIER]
        while words and words[0] != "--":
            word = re.sub(r"^-O(?=\d$)", "-O=", words.popleft())
            if word == "-h" or not (match := _FLAG.fullmatch(word)):
                yield word
                continue
            dashes, name, value = match.groups()
            name = self._expanded(normalized(name), registered) if dashes == "--" else self._long_name(name)
            if name in registered or not (rule := find_rule(name)):
                yield f"--{name}" if value is None else f"--{name}={value}"
            elif rule.takes == SWITCH:
                if value is not None:
                    self.error(f"--{name} takes no value")
                yield f"{CARRIER}={name}=true"
            else:
                values = [] if value is None else [value]
                while words and not _FLAG.fullmatch(words[0]) and (not values or rule.takes == VALUES):
                    values.append(words.popleft())
                if not values:
                    self.error(f"--{name} needs a value")
                yield f"{CARRIER}={name}={' '.join(values)}"
        yield from words

    def _long_name(self, short: str) -> str:
        letters, dot, keys = short.partition(".")
        if letters not in SHORT_NAMES or not find_rule(SHORT_NAMES[letters] + dot + keys):
            self._unknown(f"-{short}", closest_name(normalized(short)))
        return SHORT_NAMES[letters] + dot + keys

    def _expanded(self, name: str, registered: list[str]) -> str:
        """Only trunkline's own flags can be abbreviated."""
        if name in registered or find_rule(name):
            return name
        matches = [each for each in registered if each.startswith(name)]
        for candidates in (matches, [each for each in matches if each in ESTABLISHED]):
            if len({OWN_FLAGS.get(each, each) for each in candidates}) == 1:
                return candidates[0]
        if matches:
            self.error(f"--{name} is ambiguous: it could be --{', --'.join(matches)}")
        return self._unknown(f"--{name}", closest_name(name, registered))

    def _unknown(self, flag: str, closest: str | None) -> str:
        self.error(f"unknown flag {flag}" + (f"; did you mean --{closest}?" if closest else ""))
