"""Asks the tokenizer for each prompt's grammar and output parser, once for each distinct constraint in a request."""

from trunkline.common.rpc.detokenizer_pb2 import Markup
from trunkline.common.rpc.tokenizer_pb2 import Demands, Opening, OutputPlan
from trunkline.router.errors import RequestError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.requests import limits
from trunkline.router.requests.types import Model, Prompt


class OutputPlans:
    def __init__(self, fleet: ModelPool, model: Model, n: int) -> None:
        self._fleet = fleet
        self._model = model
        self._n = n
        self._bytes = 0
        self._known: dict[tuple[str, str, Opening], tuple[str, OutputPlan]] = {}  # A batch has no tools.

    async def for_prompt(self, prompt: Prompt, opening: Opening) -> tuple[str, Markup | None]:
        constraints, grammar = prompt.decoding.constraints, ""
        markup = Markup(
            reasoning_parser=self._model.reasoning_parser,
            opening=opening,
            separates_reasoning=prompt.separates_reasoning,
        )
        if constraints:
            grammar, plan = await self._plan(constraints, opening)
            markup.tool_call_parser, markup.parameter_types_json = plan.tool_call_parser, plan.parameter_types_json
            markup.single_call = constraints.single_call
            self._bytes += self._n * len(grammar)
            limits.check_total("bytes of grammars over all samples", self._bytes, limits.GRAMMAR_BYTES)
        return grammar, markup if markup.reasoning_parser or markup.tool_call_parser else None

    async def _plan(self, constraints: Demands, opening: Opening) -> tuple[str, OutputPlan]:
        """Returns the grammar separately so that prompts share one string: reading a protobuf field copies it."""
        if (key := (constraints.kind, constraints.constraint, opening)) not in self._known:
            limits.check_total("different grammars", len(self._known) + 1, limits.GRAMMARS)
            if not self._model.has_tokenizer:
                raise RequestError(
                    f"{constraints.field} needs a tokenizer, but the server runs with --skip-tokenizer-init"
                )
            constraints.opening = opening
            plan = await self._fleet.tokenizers.PlanOutput(constraints)
            self._known[key] = plan.grammar, plan
        return self._known[key]
