"""The search for the fields that bring a block nearest to its weights. It knows an encoding only by its row.

1. Each run gets a line, `scale * code + offset`, in real numbers. Several grids are laid over the run; for each the
   weights are rounded to codes, and the line is fitted to those codes by least squares. The best line is kept.
2. The line is rounded to what the block can store. The stored numbers on both sides of it are tried, and judged by the
   error of what would be decoded.

Runs are the columns of arrays here, so that a sum over each run is a few additions of long vectors.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pir.weights.encodings import Encoding, Field, Integers

SHIFTS = (0, 0.25, 0.5, 0.75, -0.25, -0.5, -0.75, -1)
"""How far past the longer end of the codes a run's largest weight is put, in steps between codes."""
OTHER_SHIFTS = (0, 0.4, -0.4)
"""The same for the shorter end, where the two differ."""
MARGINS = ((0, 0), (-0.4, -0.4), (-0.4, 0), (0, -0.4), (-0.4, 0.4), (0.4, -0.4), (0, 0.4), (0.4, 0), (0.4, 0.4))
"""With an offset: how far past the lowest and the highest code a run's least and greatest weights are put."""
TABLE_CELLS = 4096

_TINY = np.float32(1e-30)


class Ladder:
    """The finite values that a field can have, in rising order, with the numbers that are stored for them."""

    def __init__(self, field: Field, symmetric: bool = False) -> None:
        if isinstance(field, Integers):
            stored, values = np.arange(1 << field.bits, dtype=np.uint8), field.meanings
        else:
            stored = np.arange(1 << field.bits, dtype=np.uint16).view(np.float16)
            values = stored.astype(np.float32)
        order = np.unique(values, return_index=True)[1]
        order = order[np.isfinite(values[order])][symmetric:]
        self.stored, self.values = stored[order], values[order]
        self.low, self.high = float(self.values[0]), float(self.values[-1])
        self.longer_end = max(self.high, self.low, key=abs)
        self.is_regular = bool((np.diff(self.values) == 1).all()) and self.low.is_integer()

    def below(self, x: np.ndarray) -> np.ndarray:
        """The rung of the nearest value that is not above `x`, kept such that there is a next one."""
        if self.is_regular:
            rungs = np.floor(x.clip(self.low, self.high)) - self.low
        elif self.stored.dtype == np.float16:  # its bits count the rungs from zero
            nearest = x.clip(self.low, self.high).astype(np.float16)
            steps = (nearest.view(np.int16) & 0x7FFF).astype(np.intp)
            rungs = len(self.values) // 2 + np.where(x < 0, -steps, steps)
            rungs -= self.values[rungs] > x
        else:
            rungs = np.searchsorted(self.values, x, "right") - 1
        return rungs.clip(0, len(self.values) - 2).astype(np.intp)


class Codes(Ladder):
    """The values that a weight may be rounded to."""

    def __init__(self, field: Integers) -> None:
        # Other programs' kernels negate codes, which the lowest in two's complement does not survive.
        super().__init__(field, symmetric=field.signed)
        self._bounds = (self.values[1:] + self.values[:-1]) / 2
        self._density = (TABLE_CELLS - 1) / (self.high - self.low)
        middles = self.low + (np.arange(TABLE_CELLS) + 0.5) / self._density
        self._cells = self.values[np.searchsorted(self._bounds, middles)]

    def round(self, x: np.ndarray) -> np.ndarray:
        """In place. With a table, a number within a hair of the middle between two codes may get either."""
        x.clip(self.low, self.high, out=x)
        if self.is_regular:
            return np.rint(x, out=x)
        x -= self.low
        x *= self._density
        return self._cells.take(x.astype(np.intp), out=x, mode="clip")

    def numbers(self, x: np.ndarray) -> np.ndarray:
        """What is stored for the nearest codes."""
        if self.is_regular:
            return self.stored.take((self.round(x) - self.low).astype(np.intp))
        rungs = np.zeros(x.shape, np.uint8)
        for bound in self._bounds:
            rungs += x > bound
        return self.stored.take(rungs)

    def targets(self) -> list[float]:
        """Where a run's largest weight may be put."""
        steps = {self.high: self.high - float(self.values[-2]), self.low: self.low - float(self.values[1])}
        longer, shorter = self.longer_end, self.low + self.high - self.longer_end
        targets = [longer + shift * steps[longer] for shift in SHIFTS]
        if shorter not in (0, -longer):
            targets += [shorter + shift * steps[shorter] for shift in OTHER_SHIFTS]
        return targets


class Choice(NamedTuple):
    """A value of a factor for each run, and the rungs that give it."""

    values: np.ndarray
    outer: np.ndarray
    inner: np.ndarray


class Factor:
    """A scale or a least as it is stored: a number for the block, times an integer for each run if there are such."""

    def __init__(self, encoding: Encoding, outer: str, inner: str) -> None:
        fields = encoding.fields
        self.names, self.runs = (outer, inner), encoding.runs
        self.outer = Ladder(fields[outer])
        self.inner = Ladder(fields[inner]) if inner in fields else None
        self.reach = abs(self.outer.longer_end * (self.inner.longer_end if self.inner else 1))
        """The largest magnitude that it can have."""

    def around(self, wanted: np.ndarray) -> list[Choice]:
        """The nearest values on both sides of those that the runs want."""
        if self.inner is None:
            rungs = self.outer.below(wanted)
            return [Choice(self.outer.values[rung], rung, rung) for rung in (rungs, rungs + 1)]
        ideal = _largest(wanted.reshape(-1, self.runs).T.copy()) / self.inner.longer_end
        # Away from zero, so that the largest run is within reach even where float16 is coarse.
        outer = self.outer.below(ideal)
        outer = (outer + ((self.outer.values[outer] < ideal) & (ideal > 0))).repeat(self.runs)
        unit = self.outer.values[outer]
        rungs = self.inner.below(wanted * _inverse(unit))
        return [Choice(unit * self.inner.values[rung], outer, rung) for rung in (rungs, rungs + 1)]

    def fields(self, choice: Choice) -> dict[str, np.ndarray]:
        outer, inner = self.names
        fields = {outer: self.outer.stored[choice.outer[:: self.runs, None]]}
        if self.inner:
            fields[inner] = self.inner.stored[choice.inner].reshape(-1, self.runs)
        return fields


class OutOfReachError(ArithmeticError):
    """A run, of which this has the number, needs a larger scale or least than its block can store."""


class Fitter:
    def __init__(self, encoding: Encoding) -> None:
        self.encoding, self.codes = encoding, Codes(encoding.codes)
        self.scale = Factor(encoding, "d", "scales")
        self.least = None if encoding.m is None else Factor(encoding, "m", "leasts")
        self.sign = 1 if encoding.adds else -1
        """Of the offset, against the least that is stored."""

    def blocks(self, weights: np.ndarray) -> np.ndarray:
        """Finite float32 weights, as blocks of shape [blocks, size]."""
        x = weights.reshape(-1, self.encoding.run).T.copy()
        work = np.empty_like(x)
        options: Sequence[tuple[Choice, Choice | None]]
        if self.least is None:
            options = [(scale, None) for scale in self._scales(x, work)]
        else:
            options = self._scales_and_leasts(x, work, self.least)

        errors = []
        for scale, least in options:
            rest = x if least is None else x - self.sign * least.values
            codes = self.codes.round(np.multiply(rest, _inverse(scale.values), out=work))
            codes *= scale.values
            codes -= rest
            errors.append(_dot(codes, codes))
        best = np.argmin(errors, 0)

        scale = _picked([scale for scale, _ in options], best)
        fields = self.scale.fields(scale)
        if self.least:
            least = _picked([least for _, least in options if least], best)
            fields |= self.least.fields(least)
            x -= self.sign * least.values
        x *= _inverse(scale.values)
        return self.encoding.write(codes=self.codes.numbers(x).T.reshape(-1, self.encoding.block), **fields)

    def _scales(self, x: np.ndarray, work: np.ndarray) -> list[Choice]:
        largest = _largest(x)
        if self.codes.low == -self.codes.high:
            largest = np.abs(largest)
        plain = largest / self.codes.longer_end
        _check_reach(np.abs(plain) > self.scale.reach)
        unit = x * _inverse(largest)
        targets = self.codes.targets()
        products, squares = np.empty((2, len(targets), len(largest)), np.float32)
        for index, target in enumerate(targets):
            codes = self.codes.round(np.multiply(unit, target, out=work))
            products[index], squares[index] = _dot(codes, unit), _dot(codes, codes)
        slopes = products * _inverse(squares)
        scale = _at(slopes, (slopes * products).argmax(0)) * largest
        return self.scale.around(scale) + ([] if self.scale.inner else self.scale.around(plain))

    def _scales_and_leasts(self, x: np.ndarray, work: np.ndarray, least: Factor) -> list[tuple[Choice, Choice]]:
        low, high = x.min(0), x.max(0)
        if least.inner:  # the offsets of a block have one sign
            is_positive = (low.reshape(-1, self.encoding.runs) > 0).all(1).repeat(self.encoding.runs)
            low = np.where(is_positive, low, low.clip(None, 0))
        low = low.clip(None, least.reach)
        _check_reach(low < -least.reach)
        width, steps = high - low, self.codes.high - self.codes.low
        _check_reach(width / steps > self.scale.reach)
        total, mean = len(x), x.mean(0)
        unit = (x - low) * _inverse(width)
        centred = (x - mean) * _inverse(width)
        products, sums, squares = np.empty((3, len(MARGINS), len(low)), np.float32)
        for index, (under, over) in enumerate(MARGINS):
            np.multiply(unit, steps + under + over, out=work)
            work += self.codes.low - under
            codes = self.codes.round(work)
            products[index], sums[index], squares[index] = _dot(codes, centred), codes.sum(0), _dot(codes, codes)
        slopes = products * _inverse(squares - sums * sums / total)
        best = (slopes * products).argmax(0)
        scale, mean_code = _at(slopes, best) * width, _at(sums, best) / total
        offset = mean - scale * mean_code
        if least.inner:
            offset = np.where(is_positive, offset.clip(0), offset.clip(None, 0))
        options = list(itertools.product(self.scale.around(scale), least.around(self.sign * offset)))
        if not least.inner:
            plain = width / steps
            options += [(self.scale.around(plain)[0], least.around(self.sign * (low - plain * self.codes.low))[0])]
        return options


def _check_reach(is_beyond: np.ndarray) -> None:
    if is_beyond.any():
        raise OutOfReachError(int(is_beyond.argmax()))


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def _largest(x: np.ndarray) -> np.ndarray:
    """Of each column, the number of the greatest magnitude."""
    low, high = x.min(0), x.max(0)
    return np.where(-low > high, low, high)


def _inverse(x: np.ndarray) -> np.ndarray:
    """0 for what is 0, or too small for any block to hold."""
    return np.divide(1, x, out=np.zeros_like(x), where=np.abs(x) > _TINY)


def _at(options: np.ndarray, best: np.ndarray) -> np.ndarray:
    return options[best, np.arange(len(best))]


def _picked(options: list[Choice], best: np.ndarray) -> Choice:
    return Choice(*(_at(np.array(parts), best) for parts in zip(*options, strict=True)))
