"""The object files of the runtime and of its binding, for this process."""

from __future__ import annotations

from pir.executor.compile.cpu.hosts import python, shortcuts
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.llvm.code import Unit
from pir.executor.compile.cpu.llvm.routine import define_all
from pir.executor.compile.cpu.support import whole
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.runtime.cpu.host import host


def object_files() -> list[bytes]:
    with compiling_for(host().baseline):
        define_all(binding := Unit(), python, shortcuts)
        return objects.compile_all([(whole.text(host().baseline), True), (binding.text(), True)])
