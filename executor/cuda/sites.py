"""The numbers under which kernels report a failure, and the errors that the reports stand for."""

from __future__ import annotations

from collections.abc import Iterable

from pir.base.raising import classified
from pir.dialects.base import Op
from pir.dialects.shape import CheckOp
from pir.dialects.sizes import Sizes
from pir.errors import VerifyError
from pir.executor.cuda.gpu import Gpu, Mailbox


class Sites:
    """Ops are numbered in the order of the text, so a kernel that spells a number out is the same in every process."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self._ops = list(ops)
        self.numbers = {op: number for number, op in enumerate(self._ops, 1)}

    def check(self, gpu: Gpu, mailbox: Mailbox) -> None:
        """Raises the error that a kernel has left in the mailbox, if any."""
        if not mailbox.words[0]:
            return
        with gpu.current():
            gpu.wait()
        site, index, size = mailbox.take()
        op = self._ops[site - 1]
        try:
            if isinstance(op, CheckOp):
                raise VerifyError(op.message)
            Sizes().position(index, size, "an axis of size")
        except VerifyError as error:
            raise classified(error.message, f"{op.name}: {error.message}", op.place) from None
