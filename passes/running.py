"""Runs passes by name: pir's own, and any other `ModulePass`."""

from __future__ import annotations

import dataclasses
import re
import typing
from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec

from pir.dialects.context import new_context
from pir.dialects.program import Module
from pir.dialects.verify import only_program, take_weights, verify, verify_foreign
from pir.errors import InputError, PirError, VerifyError, suggestion
from pir.passes.base import ProgramPass
from pir.passes.pipeline import PASSES, PREFIX, announce, name_of

Passes = Mapping[str, type[ModulePass]]

# xDSL's own grammar would want quotes around a weight's name such as fc.w_0, and take the name 0 for a number.
_WORD = r'"[^"]*"|[^\s,{}="]+'
_OPTION = rf"([\w-]+)=((?:{_WORD})(?:,(?:{_WORD}))*)"
_PASS = re.compile(rf"\s*(?P<name>[\w-]+)(?:\{{(?P<options>(?:\s*{_OPTION}(?=[\s}}]))*)\s*\}})?\s*(?:,|$)")


def parse_pipeline(text: str, known: Passes = PASSES) -> list[ModulePass]:
    """The passes in text such as `fold,grad{wrt=w,b},dce`. Spaces part options, and a value may be in double quotes."""
    passes, start = [], 0
    while text[start:].strip():
        if (match := _PASS.match(text, start)) is None:
            raise InputError(f"cannot read the passes from {text[start:]!r}; write them as in fold,grad{{wrt=w,b}},dce")
        name = match["name"] if match["name"] in known else match["name"].removeprefix(PREFIX)
        if name not in known:
            raise InputError(f"unknown pass {match['name']!r}{suggestion(name, known)}")
        options = {
            key.replace("-", "_"): [word.strip('"') for word in re.findall(_WORD, words)]
            for key, words in re.findall(_OPTION, match["options"] or "")
        }
        passes.append(_configured(name, known[name], options))
        start = match.end()
    return passes


def _configured(name: str, cls: type[ModulePass], options: dict[str, list[str]]) -> ModulePass:
    taken = [field.name for field in dataclasses.fields(cls) if field.init]
    for key in options.keys() - taken:
        raise InputError(f"pass {name!r} has no option {key!r}{suggestion(key, taken)}")
    for key in cls.required_fields().intersection(taken) - options.keys():
        raise InputError(f"pass {name!r} needs the option {key!r}, as in {name}{{{key}=a,b}}")
    types = typing.get_type_hints(cls)
    values = {key: tuple(_value(word, _leaves(types[key])) for word in words) for key, words in options.items()}
    try:
        return cls.from_spec(ArgSpec(cls.name, values))
    except ValueError as error:
        raise InputError(f"pass {name!r} cannot take these options: {error}") from None


def _leaves(type_: Any) -> set[Any]:
    """The plain types in an annotation such as `tuple[int, ...] | None`."""
    return {leaf for part in typing.get_args(type_) for leaf in _leaves(part)} or {type_}


def _value(word: str, types: set[Any]) -> Any:
    if bool in types and word in ("true", "false"):
        return word == "true"
    for number in (int, float):
        try:
            if number in types:
                return number(word)
        except ValueError:
            pass
    return word


def run_passes(module: Module, pipeline: str, known: Passes = PASSES) -> None:
    """Runs the passes that `parse_pipeline` reads, and verifies after each."""
    for item in parse_pipeline(pipeline, known):
        if isinstance(item, ProgramPass):
            item.run(module)
        else:
            item.apply(new_context(), holder := ModuleOp([module.op]))
        try:
            if not isinstance(item, ProgramPass):
                module.op = only_program(holder)
                module.op.detach()
            if type(item) in PASSES.values():
                verify(module.op)
            else:
                verify_foreign(module.op)
                _check_weights(module)
        except PirError as error:
            raise VerifyError(f"after pass {name_of(item)!r}: {error.message}", error.place) from None
        announce(item, module)


def _check_weights(module: Module) -> None:
    spelt, wanted = take_weights(module.op)
    module.weights.update(spelt)
    for key, op in wanted.items():
        array = module.weights.entries.get(key)
        if array is None or (array.dtype, array.shape) != op.type.data:
            raise VerifyError(f"there is no weight {key!r} that is a {op.type}", op.place)
