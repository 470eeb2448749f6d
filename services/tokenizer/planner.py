"""Turns a request's tools and output constraint into a grammar for the worker and settings for the parser."""

import logging
from pathlib import Path

import msgspec

from trunkline.common import markup
from trunkline.common.call_formats import JSON_CALLS
from trunkline.common.grammars import GrammarError
from trunkline.common.rpc.tokenizer_pb2 import Demands, OutputPlan
from trunkline.common.settings import Settings
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.formats import Formats
from trunkline.tokenizer.grammar.checker import GrammarChecker
from trunkline.tokenizer.grammar.parameter_types import parameter_types
from trunkline.tokenizer.grammar.spec import Function, GrammarSpec

logger = logging.getLogger(__name__)


class _Tool(msgspec.Struct):
    function: Function


class Planner:
    def __init__(self, formats: Formats, directory: Path, settings: Settings) -> None:
        self._formats = formats
        self._checker = None if settings.grammar_backend == "none" else GrammarChecker(directory)
        if settings.grammar_backend not in ("llguidance", "none"):
            logger.warning("llguidance is used in place of --grammar-backend %s", settings.grammar_backend)

    def plan(self, demands: Demands) -> OutputPlan:
        functions = [tool.function for tool in msgspec.json.decode(demands.tools_json or b"[]", type=list[_Tool])]
        functions = [function for function in functions if demands.required_function in ("", function.name)]
        call_format = self._formats.calls or (JSON_CALLS if demands.requires_call else "")
        if not (functions and call_format):
            functions, call_format = [], ""
        types = {function.name: parameter_types(function.parameters, call_format) for function in functions}
        plan = OutputPlan(tool_call_parser=call_format, parameter_types_json=msgspec.json.encode(types))
        if demands.kind or demands.requires_call:
            spec = GrammarSpec(
                kind=demands.kind,
                constraint=demands.constraint,
                functions=functions,
                single_call=demands.single_call,
                call_format=call_format,
                reasoning_format=self._formats.reasoning,
                opening=markup.Opening(demands.opening),
            )
            plan.grammar = self._grammar(spec, demands.field)
        return plan

    def _grammar(self, spec: GrammarSpec, field: str) -> str:
        try:
            if self._checker is None:
                raise GrammarError("the server runs with --grammar-backend none")
            return self._checker.grammar_for(spec)
        except GrammarError as error:
            raise UnusableInputError(f"{field} cannot be enforced: {error}") from error
