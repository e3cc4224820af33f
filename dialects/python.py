"""Ops that Python serves: a call of one of its functions, and a `raise` whose message has the run's values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block
from xdsl.irdl import irdl_op_definition, traits_def, var_operand_def, var_result_def
from xdsl.traits import MemoryWriteEffect

from pir.base import callbacks
from pir.base.callbacks import Callback
from pir.dialects.base import Ints, Op, Setting
from pir.dialects.control import walk
from pir.dialects.settings import Strings
from pir.dialects.traits import FreshResult
from pir.dialects.types import BOOL, DTYPES, AnyTensor, AnyValue, TensorType, Type
from pir.errors import VerifyError


class _CallbackKey(Setting[str]):
    """The attribute keeps its callback alive, in every copy of the op."""

    def encode(self, value: Any, settings: Mapping[str, Any]) -> Attribute:
        attribute = StringAttr(value)
        vars(attribute)["callback"] = callbacks.callback_for(value)
        return attribute


class PythonOp(Op):
    """Python gets copies of the operands. The first result is true, so that each such op has one."""

    values = var_operand_def(AnyValue)
    res = var_result_def(AnyTensor)
    BARRIER = True

    @property
    def run(self) -> callbacks.Run:
        raise NotImplementedError


class CallbackOp(PythonOp):
    traits = traits_def(MemoryWriteEffect())
    function: Setting[str] = _CallbackKey(str)
    dtypes: Setting[Strings] = Setting(Strings, ())
    ranks: Setting[Ints] = Setting(Ints, ())
    INTERNAL = EFFECT = True

    @property
    def callback(self) -> Callback:
        return callbacks.callback_for(self.function)

    @property
    def run(self) -> callbacks.Run:
        return self.callback.run

    def types(self) -> Sequence[Type]:
        callbacks.callback_for(self.function)
        if len(self.dtypes) != len(self.ranks) or not DTYPES.keys() >= set(self.dtypes):
            raise VerifyError("needs a dtype and a rank for each result")
        results = [TensorType(DTYPES[name], [None] * rank) for name, rank in zip(self.dtypes, self.ranks, strict=True)]
        return [TensorType(BOOL, ()), *results]

    def vjp(self, b: Any, *values: Any, **_: Any) -> Any:
        problem = f"Python's {self.callback.name} has no gradient, but the loss depends on `wrt` through it"
        raise VerifyError(f"{problem}; give it one with pir.custom_gradient, or use pir.stop_gradient", self.place)


@irdl_op_definition
class CallPythonOp(CallbackOp):
    """Calls a function of this process. The results after the first have `dtypes` and `ranks`."""

    name = "pir.call_python"


@irdl_op_definition
class DrawOp(CallbackOp):
    """A call of a random generator's method, which native code makes without Python.

    The last operands are for that: the generator's key, `count` arguments of `routine`, and the result's sizes.
    """

    name = "pir.draw"
    routine: Setting[str] = Setting(str)
    count: Setting[int] = Setting(int)


@irdl_op_definition
class RaiseOp(PythonOp):
    """Fails the run with the error that the JSON in `error` makes of the operands; a C library gives `message`.

    Like a check, it is dropped if nothing needs its result.
    """

    name = "pir.raise"
    traits = traits_def(FreshResult())
    error: Setting[str] = Setting(str)
    message: Setting[str] = Setting(str)
    FLAT = True

    @property
    def run(self) -> callbacks.Run:
        return functools.partial(callbacks.raise_error, self.error, self.place)

    def types(self) -> Sequence[Type]:
        return [TensorType(BOOL, ())]


def callbacks_in(block: Block) -> tuple[Callback, ...]:
    return tuple(op.callback for op in walk(block) if isinstance(op, CallbackOp))
