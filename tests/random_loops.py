"""Random programs that are mostly nested loops of fixed shapes, for the CUDA device's single-kernel loops.

`python tests/random_loops.py FIRST LAST` checks those seeds, on the emulated GPU if there is no real one.
"""

import os
import sys
import warnings

import emulated_gpu
import random_programs
from support import has_gpu

from pir.executor.cuda import loops


class _Generator(random_programs._Generator):
    def statements(self, count):
        if self.depth:
            super().statements(count + 1)
        while self.budget > 0 and not self.depth:
            self.while_()

    def array(self, items=None):
        self.rng.choice([self.if_, self.while_] if self.depth < 3 else [self.update])()

    def moving_slice(self, x=None):
        self.unary()

    def concat(self, x=None, axis=None):
        """With `x`, it would make a loop value grow, or one branch's result longer."""
        return x if x and self.chance(0.9) else super().concat(x, axis)

    def some_values(self):
        return [*super().some_values(), self.sized()]


def generate(seed):
    return random_programs.Case(seed, _Generator(seed, budget=10 + seed % 3 * 6).main())


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    os.environ[loops.SWITCH], loops.FUEL = "1", 1  # every trip is then a launch of its own
    if not has_gpu():
        emulated_gpu.pytest_configure(None)
    random_programs.generate, random_programs.DEVICES = generate, ["cuda"]
    sys.exit(random_programs.main(*sys.argv[1:], levels="2"))
