"""One grammar for a whole output: free reasoning, and then the constrained answer or the calls."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from trunkline.common import markup
from trunkline.common.call_formats import CALL_FORMATS, NAME
from trunkline.common.grammars import GrammarError
from trunkline.common.markup import Opening
from trunkline.tokenizer.grammar import schemas
from trunkline.tokenizer.grammar.calls import forced_calls
from trunkline.tokenizer.grammar.lark import Lark, one_of
from trunkline.tokenizer.grammar.spec import GrammarSpec


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: Any = True


class _StructuralTag(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def build_grammar(spec: GrammarSpec, special_ids: Mapping[str, int]) -> str:
    """Runs in the sandbox, because a bad constraint can take any time and raise any error."""
    lark = Lark(special_ids)
    if spec.opening != Opening.ANSWER and (spec.reasoning_format or spec.call_format) == markup.MUSE:
        return lark.finish(_muse_turn(lark, spec))
    has_channels = markup.HARMONY in (spec.reasoning_format, spec.call_format) and spec.opening != Opening.ANSWER
    endings = []
    if spec.kind:
        header = f"{markup.CHANNEL}final{markup.MESSAGE}" if has_channels else ""
        endings.append(f"{lark.markup(header)} {_answer(lark, spec.kind, spec.constraint)}")
    if spec.functions:
        endings.append(forced_calls(lark, CALL_FORMATS[spec.call_format], spec))
    return lark.finish(f"{_analysis(lark) if has_channels else _reasoning(lark, spec)} {one_of(endings)}")


def _reasoning(lark: Lark, spec: GrammarSpec) -> str:
    if spec.opening == Opening.ANSWER:
        return ""
    think, end_think = markup.reasoning_tags(spec.reasoning_format)
    rest = lark.text_then(end_think, without=[end_think]) + r' "\n"? "\n"?'
    opener = lark.markup(think)
    if spec.opening == Opening.UNDECIDED:
        unopened = f" | {lark.markup(end_think)}" if markup.may_close_unopened(spec.reasoning_format) else ""
        return f"({opener} {rest}{unopened})?"
    return rest if opener.startswith('"') else f"({opener})? {rest}"  # Free text matches it, unless it is special.


def _analysis(lark: Lark) -> str:
    header = lark.markup(f"{markup.CHANNEL}analysis{markup.MESSAGE}")
    body = lark.text_then(f"{markup.END}{markup.START}assistant", (*markup.HARMONY_ENDS, markup.START, markup.CHANNEL))
    return f"({header} {body})?"


def _muse_turn(lark: Lark, spec: GrammarSpec) -> str:
    """Each call is a message of its own, addressed to its function."""

    def header(recipient: str) -> str:
        return lark.markup(f" to={NAME}{markup.MESSAGE}", {NAME: recipient})

    between, endings = f"{markup.EOM}{markup.START}assistant", []
    if spec.kind:
        endings.append(f"{header('user')} {_answer(lark, spec.kind, spec.constraint)}")
    if spec.functions:
        alone = (msgspec.structs.replace(spec, functions=[each], single_call=True) for each in spec.functions)
        format = CALL_FORMATS[spec.call_format]
        call = lark.rule(
            one_of(f"{header(each.functions[0].name)} {forced_calls(lark, format, each)}" for each in alone)
        )
        endings.append(call if spec.single_call else f"{call} ({lark.markup(between)} {call})*")
    reasoning = lark.text_then(between, (*markup.MUSE_ENDS, markup.START))
    return f"({header(markup.MUSE_REASONING)} {reasoning})? {one_of(endings)}"


def _answer(lark: Lark, kind: str, constraint: str) -> str:
    if kind == "json_schema":
        try:
            schema = json.loads(constraint)
        except ValueError as error:
            raise GrammarError(f"it is not valid JSON: {error}") from None
        return _json(lark, schema)
    if kind == "structural_tag":
        return _tagged_text(lark, msgspec.json.decode(constraint, type=_StructuralTag))
    if kind == "regex":
        return lark.embed(lark_grammar=f"start: /{regex_to_lark(constraint, use_ascii='dws')}/")
    return lark.embed(lark_grammar=any_to_lark(constraint))


def _json(lark: Lark, schema: Any) -> str:
    schemas.close_objects(schema)
    return lark.embed(json_schema=schemas.prepared(schema, is_strict=True))


def _tagged_text(lark: Lark, tag: _StructuralTag) -> str:
    """Free text, in which each trigger must begin one of the structures."""
    options = []
    for structure in tag.structures:
        trigger = next((each for each in tag.triggers if each and structure.begin.startswith(each)), None)
        if trigger is None:
            raise GrammarError("the begin of each structure must start with one of the triggers")
        parts = [lark.text_then(trigger, tag.triggers), lark.markup(structure.begin.removeprefix(trigger))]
        options.append(" ".join([*parts, _json(lark, structure.schema), lark.markup(structure.end)]))
    if not options:
        raise GrammarError("it has no structures")
    return f"{one_of(options)}* {lark.text_then('', tag.triggers)}"
