"""Seeded random programs, each with a plain NumPy evaluator that never frees or reuses anything.

`generate(seed)` writes a Python function twice over the same names: once in the builder's terms, and once in
NumPy's. The NumPy text shares no code with pir. `python tests/random_programs.py FIRST LAST` checks those seeds,
and prints each failing program, shrunk as far as it will go.

Floats stay bounded and never decide a branch, an index or an integer, so rounding cannot change a path.
"""

import random
import re
import sys
import traceback
import warnings
from dataclasses import dataclass, field, replace

import numpy as np
from support import DEVICES, assert_matches, checked, to_host, tolerance

import pir
from pir.dialects.program import Module
from pir.dialects.verify import verify
from pir.executor.compile.cpu.table import has_native_form
from pir.passes.pipeline import Target, level_passes

FLOATS = ("float16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
LENGTHS = (1, 2, 3, 4, 6, 9, 17, 40)
LONG_LENGTHS = (16, 24, 33, 40)
"""Every third program has these, so that its tensors are large enough for the memory passes to act."""
NAMED = ("n", "m")
"""Sizes that come with the inputs. Any other string in a shape is a size that only the run knows, perhaps 0."""


@dataclass(frozen=True)
class Var:
    name: str
    dtype: str
    shape: tuple
    least: int | None = None
    """For a tensor array, how many elements it is sure to have. `shape` is then that of each."""

    def __str__(self):
        return self.name

    @property
    def is_array(self):
        return self.least is not None

    @property
    def is_float(self):
        return self.dtype in FLOATS

    @property
    def is_sized(self):
        """Whether all sizes are static or named, and so at least 1."""
        return all(type(n) is int or n in NAMED for n in self.shape)


@dataclass
class Statement:
    """`results = text`, where `text` has a form for pir and one for NumPy; or an If or While over `blocks`."""

    results: list
    pir: str
    numpy: str
    blocks: list = field(default_factory=list)


@dataclass
class Block:
    name: str
    arguments: list
    statements: list = field(default_factory=list)
    results: list = field(default_factory=list)

    def lines(self, side):
        yield f"def {self.name}({', '.join(map(str, self.arguments))}):"
        for statement in self.statements:
            for block in statement.blocks:
                yield from ("    " + line for line in block.lines(side))
            yield f"    {', '.join(map(str, statement.results))}{',' * bool(statement.blocks)} = {getattr(statement, side)}"
        yield f"    return [{', '.join(map(str, self.results))}]"


def _updated(x, key, value):
    x = np.array(x)
    x[key] = value
    return x


def _scatter_added(x, rows, value):
    x = np.array(x)
    np.add.at(x, rows, value)
    return x


def _while(condition, body, values):
    while condition(*values):
        values = body(*values)
    return values


def _softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _draw(seed, dtype, shape):
    rng = np.random.default_rng(seed)
    values = rng.uniform(-1, 1, shape) if dtype in FLOATS else rng.integers(0, 2 if dtype == "bool" else 7, shape)
    return np.asarray(values).astype(dtype)


HELPERS = {"np": np, "updated": _updated, "scatter_added": _scatter_added, "while_": _while, "softmax": _softmax}


@dataclass
class Case:
    seed: int
    main: Block

    def text(self, side="pir"):
        return "\n".join(self.main.lines(side))

    def _function(self, side, **names):
        scope = {**HELPERS, "draw": _draw, **names}
        exec(self.text(side), scope)
        return scope["main"]

    def program(self):
        b = pir.Builder()
        return b.build(*self._function("pir", b=b)(*(b.input(x.name, x.dtype, x.shape) for x in self.main.arguments)))

    def inputs(self, variant):
        """Each variant has other sizes, takes other branches and makes other numbers of trips."""
        rng = random.Random(f"{self.seed}/{variant}")
        sizes = {name: rng.choice(LENGTHS) for name in NAMED}
        return {
            x.name: _draw(rng.getrandbits(32), x.dtype, [sizes.get(n, n) for n in x.shape]) for x in self.main.arguments
        }

    def tolerance(self):
        """That of the narrowest floating-point dtype, since a cast hands its rounding on."""
        names = self.text() + str(self.main.arguments)
        return tolerance(next((dtype for dtype in FLOATS if dtype in names), "float64"))

    def expected(self, inputs):
        with np.errstate(all="ignore"):
            return self._function("numpy")(**inputs)


class _Generator:
    def __init__(self, seed, budget):
        self.rng, self.budget, self.count = random.Random(seed), budget, 0
        self.lengths = self.rng.sample(LENGTHS if seed % 3 else LONG_LENGTHS, 3) + list(
            NAMED[: self.rng.choice([0, 0, 1, 2])]
        )
        self.floats = FLOATS[self.rng.choice([0, 1, 1, 1, 2]) :]  # so that most programs have a tight tolerance
        self.dtypes = [self.floats[0]] * 3 + [self.rng.choice(INTEGERS), self.rng.choice(self.floats + INTEGERS)]
        self.scope, self.block, self.depth = [], None, 0
        self.subject = None
        """The tensor that the next statement should work on."""

    # Values

    def fresh(self, stem="v"):
        self.count += 1
        return f"{stem}{self.count}"

    def chance(self, p):
        return self.rng.random() < p

    def let(self, dtype, shape, text, numpy=None, least=None):
        var = Var(self.fresh(), dtype, tuple(shape), least)
        self.block.statements.append(Statement([var], text, numpy or text.replace("b.", "np.")))
        self.scope.append(var)
        return var

    def like(self, x, text, numpy=None):
        return self.let(x.dtype, x.shape, text, numpy, x.least)

    def find(self, test):
        """A value in scope that passes `test`, most often a recent one; or None."""
        found = [x for x in self.scope if test(x)]
        return self.rng.choice(found[-3:] if self.chance(0.6) else found) if found else None

    def tensor(self, test=lambda x: True):
        def fits(x):
            return not x.is_array and x.dtype != "bool" and x.shape and test(x)

        found = self.subject if self.subject and fits(self.subject) else self.find(fits)
        return found or self.make(self.rng.choice(self.dtypes), self.some_shape())

    def sized(self):
        return self.tensor(lambda x: x.is_sized)

    def some_shape(self):
        return tuple(self.rng.choice(self.lengths) for _ in range(self.rng.choice([1, 2, 2, 2, 3])))

    def sizes(self, shape):
        """The text of a shape for pir and for NumPy. Dynamic sizes are read from values that have them."""
        pairs = []
        for size in shape:
            x = None if type(size) is int else self.find(lambda x, size=size: not x.is_array and size in x.shape)
            axis = x and x.shape.index(size)
            pairs.append((f"b.dim({x}, {axis})", f"{x}.shape[{axis}]") if x else (str(size), str(size)))
        return [f"[{', '.join(pair[side] for pair in pairs)}]" for side in (0, 1)]

    def make(self, dtype, shape):
        """A new value: a constant, a weight, or something broadcast."""
        if all(type(n) is int for n in shape) and self.chance(0.7):
            data = f"draw({self.count}, '{dtype}', {list(shape)})"
            weight = f"b.weight('{self.fresh('w')}', {data})"
            return self.let(dtype, shape, weight if self.chance(0.5) else f"b.constant({data})", data)
        ours, theirs = self.sizes(shape)
        fill = self.rng.randrange(2)
        return self.let(dtype, shape, f"b.full({ours}, {fill}, '{dtype}')", f"np.full({theirs}, {fill}, '{dtype}')")

    def of(self, dtype, shape):
        """A tensor of just this dtype and shape."""
        shape = tuple(shape)
        if x := self.find(lambda x: not x.is_array and (x.dtype, x.shape) == (dtype, shape)):
            return x
        x = self.find(lambda x: not x.is_array and x.shape == shape and (dtype in FLOATS or not x.is_float))
        return self.let(dtype, shape, f"{x}.astype('{dtype}')") if x else self.make(dtype, shape)

    def partner(self, x):
        """A tensor that broadcasts to the shape of `x`."""
        shape = x.shape if self.chance(0.7) else x.shape[self.rng.randint(0, len(x.shape)) :]
        return self.of(x.dtype, [1 if self.chance(0.1) else n for n in shape])

    def number(self):
        return self.find(lambda x: (x.dtype, x.shape, x.least) == ("int64", (), None))

    def position(self, size):
        """The text of a position within a size that is at least 1."""
        if self.chance(0.3):
            return [self.rng.choice(["0", "-1"])] * 2
        number = self.number()
        return [f"{number} % {text[1:-1]}" for text in self.sizes([size])]

    def condition(self):
        if self.chance(0.1):
            flag = self.chance(0.5)
            return self.let("bool", (), f"b.constant({flag})", f"np.bool_({flag})")
        return self.let("bool", (), f"{self.number()} % {self.rng.choice([2, 3])} == 0")

    def tamed(self, x):
        return self.like(x, f"b.tanh({x})") if x.is_float else x

    # Tensor statements

    def unary(self):
        x = self.tensor()
        forms = ["-{}", "abs({})", "{} * 1", "b.maximum({}, 0)", "1 - {}"]
        forms += ["b.tanh({})", "b.sin({})", "b.exp(-abs({}))", "{} * 0.5"] if x.is_float else ["{} // 3", "{} % 5"]
        self.like(x, self.rng.choice(forms).format(x))

    def binary(self):
        x = self.tensor()
        operands = self.rng.sample([x, self.partner(x)], 2)
        forms = ["b.maximum({}, {})", "b.minimum({}, {})"]
        if x.is_float:
            forms += ["({} + {}) * 0.5", "({} - {}) * 0.5", "{} * b.tanh({})", "{} / (1 + abs({}))"]
        else:
            forms += ["{} + {}", "{} - {}", "{} * {}", "{} ^ {}", "{} // ({} % 3 + 1)"]
        self.like(x, self.rng.choice(forms).format(*operands))

    def select(self):
        x = self.tensor()
        mask = self.of(self.rng.choice(INTEGERS), x.shape if self.chance(0.7) else ())
        self.like(x, f"b.where({mask} % 2 == 0, {x}, {self.partner(x)})")

    def cast(self):
        x = self.tensor()
        dtype = self.rng.choice(self.floats if x.is_float else INTEGERS + self.floats)
        source = f"({x} % 3)" if dtype in FLOATS and not x.is_float else x
        self.let(dtype, x.shape, f"{source}.astype('{dtype}')")

    def repeat(self):
        """An earlier statement of this block again, for CSE."""
        if plain := [s for s in self.block.statements if not s.blocks and len(s.results) == 1]:
            statement = self.rng.choice(plain)
            self.like(statement.results[0], statement.pir, statement.numpy)

    def scalar(self):
        choice, x = self.rng.randrange(4), self.tensor()
        if choice == 0:
            axis = self.rng.randrange(len(x.shape))
            self.let("int64", (), f"b.dim({x}, {axis})", f"np.int64({x}.shape[{axis}])")
        elif choice == 1 and not x.is_float:
            self.let("int64", (), f"{x}.astype('int64').sum() % 11")
        elif choice == 2:
            self.let("int64", (), f"b.shape({x}).sum()", f"np.int64(sum({x}.shape))")
        else:
            self.let("int64", (), f"({self.number()} * 3 + {self.number()}) % 7")

    def view(self):
        x, rng = self.tensor(), self.rng
        shape, axis = list(x.shape), rng.randrange(len(x.shape))
        lead, size, choice = ":, " * axis, x.shape[axis], rng.randrange(7)
        if choice == 0:
            perm = rng.sample(range(len(shape)), len(shape))
            self.let(x.dtype, [shape[i] for i in perm], f"{x}.transpose({perm})")
        elif choice == 1:
            self.like(x, f"{x}[{lead}::-1]")
        elif choice == 2:
            part = rng.choice([slice(1), slice(-1, None), slice(2), slice(1, None), slice(None, None, 2)])
            length = len(range(size)[part]) if type(size) is int else self.fresh("?")
            if length:
                self.let(x.dtype, [*shape[:axis], length, *shape[axis + 1 :]], f"{x}[{lead}{part}]")
        elif choice == 3:
            self.moving_slice(x)
        elif choice == 4 and x.is_sized:
            ours, theirs = self.position(size)
            self.let(x.dtype, shape[:axis] + shape[axis + 1 :], f"{x}[{lead}{ours}]", f"{x}[{lead}{theirs}]")
        elif choice == 5:
            rng.shuffle(shape)
            ours, theirs = self.sizes(shape)
            self.let(x.dtype, shape, f"{x}.reshape({ours})", f"{x}.reshape({theirs})")
        elif len(shape) < 3 and self.chance(0.5):
            ours, theirs = self.sizes(shape := [rng.choice(self.lengths), *shape])
            self.let(x.dtype, shape, f"b.broadcast_to({x}, {ours})", f"np.broadcast_to({x}, {theirs})")
        elif size == 1:
            self.let(x.dtype, shape[:axis] + shape[axis + 1 :], f"b.squeeze({x}, {axis})")
        elif len(shape) < 3:
            self.let(x.dtype, [*shape[:axis], 1, *shape[axis:]], f"{x}[{lead}None]")

    def moving_slice(self, x=None):
        """A slice whose bounds only the run knows."""
        x = x or self.tensor()
        shape, axis = list(x.shape), self.rng.choice([0, self.rng.randrange(len(x.shape))])
        shape[axis] = self.fresh("?")
        bounds = self.rng.choice([":{} % 4", ":{} % 7 + 3", "{} % 4:", "{0} % 3:{0} % 3 + 5", "::{} % 2 + 1"])
        self.let(x.dtype, shape, f"{x}[{':, ' * axis}{bounds.format(self.number())}]")

    def update(self, x=None):
        x, rng = x or self.sized(), self.rng
        axis, choice = rng.randrange(len(x.shape)), rng.randrange(4)
        lead = ":, " * axis
        if choice == 0:  # from an overlapping view of itself
            target, source = rng.sample(["1:", ":-1"], 2)
            key, value = f"np.s_[{lead}{target}]", f"{x}[{lead}{source}]"
            return self.like(x, f"b.update({x}, {key}, {value})", f"updated({x}, {key}, {value})")
        if choice == 1:
            rows = self.of("int64", [2])
            ours, theirs = (f"{rows} % {text[1:-1]}" for text in self.sizes(x.shape[:1]))
            value = self.of(x.dtype, x.shape[1:])
            added = f"b.scatter({x}, [{ours}], {value}, mode='add')", f"scatter_added({x}, {theirs}, {value})"
            return self.tamed(self.like(x, *added))
        ours, theirs = self.position(x.shape[axis])
        value = self.of(x.dtype, x.shape[:axis] + x.shape[axis + 1 :] if self.chance(0.8) else ())
        return self.like(
            x, f"b.update({x}, np.s_[{lead}{ours}], {value})", f"updated({x}, np.s_[{lead}{theirs}], {value})"
        )

    def gather(self):
        x, rows = self.sized(), self.of("int64", [self.rng.choice(self.lengths)])
        ours, theirs = (f"{x}[{rows} % {text[1:-1]}]" for text in self.sizes(x.shape[:1]))
        self.let(x.dtype, rows.shape + x.shape[1:], ours, theirs)

    def concat(self, x=None, axis=None):
        x = x or self.sized()
        axis = self.rng.randrange(len(x.shape)) if axis is None else axis
        shape = list(x.shape)
        shape[axis] = added = self.rng.choice([1, 2])
        parts = [x, self.of(x.dtype, shape)][:: 1 if self.chance(0.85) else -1]
        shape[axis] = x.shape[axis] + added if type(x.shape[axis]) is int else self.fresh("?")
        listed = f"([{parts[0]}, {parts[1]}], {axis})"
        return self.let(x.dtype, shape, f"b.concat{listed}", f"np.concatenate{listed}")

    def pad(self):
        x = self.tensor()
        widths = [(self.rng.randrange(2), self.rng.randrange(2)) for _ in x.shape]
        shape = [n + sum(w) if type(n) is int else self.fresh("?") for n, w in zip(x.shape, widths, strict=True)]
        self.let(x.dtype, shape, f"b.pad({x}, {widths})")

    def reduce(self):
        x, keep = self.tensor(), self.chance(0.5)
        axes = tuple(sorted(self.rng.sample(range(len(x.shape)), self.rng.randint(1, len(x.shape)))))
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes]
        call = f"{x}.{{}}({axes}, keepdims={keep})"
        if x.is_sized and self.chance(0.7):
            y = self.let(x.dtype, shape, call.format(self.rng.choice(["max", "min"] + ["mean"] * x.is_float)))
        else:
            y = self.let(x.dtype, shape, f"{call.format('sum')}.astype('{x.dtype}')")
            y = self.like(y, f"b.tanh({y} / 64)") if y.is_float else y
        if keep and self.chance(0.6):
            self.like(x, f"({x} - {y}) * 0.5" if x.is_float else f"{x} - {y}")

    def along_axis(self):
        x = self.sized()
        axis = self.rng.randrange(len(x.shape))
        if not x.is_float and x.is_sized and self.chance(0.5):
            self.let("int64", x.shape[:axis] + x.shape[axis + 1 :], f"{x}.argmax({axis})")
        else:
            y = self.like(x, f"{x}.cumsum({axis}).astype('{x.dtype}')")
            self.tamed(self.like(y, f"{y} * 0.0625") if y.is_float else y)

    def softmax(self):
        x = self.sized()
        if x.is_float and x.is_sized:
            self.like(x, f"b.softmax({x})", f"softmax({x})")

    def matmul(self):
        x = self.tensor()
        batch = x.shape[:1] if len(x.shape) == 3 and self.chance(0.3) else ()
        shape = [x.shape[-1], columns := self.rng.choice(self.lengths)]
        w = f"{self.of(x.dtype, [*batch, *shape[::-1]])}.mT" if self.chance(0.3) else self.of(x.dtype, [*batch, *shape])
        if x.is_float and self.chance(0.5):  # small enough to stay bounded with nothing after it
            w = f"({w} * 0.015625)"
            return self.let(x.dtype, [*x.shape[:-1], columns], f"{x} @ {w}")
        y = self.let(x.dtype, [*x.shape[:-1], columns], f"{x} @ {w}")
        if y.is_float:
            self.tamed(self.like(y, f"{y} * 0.125 + {self.of(y.dtype, [columns])}"))

    def chain(self):
        """A temporary, views of it, a change and a reader. Only the next reads each, so the change can be in place."""
        views = [self.view, self.moving_slice, self.moving_slice]
        makers = [self.matmul, self.matmul, self.binary, self.concat, self.reduce, self.gather]
        changes = [self.unary, self.unary, self.binary, self.update]
        start = len(self.scope)
        for steps in (makers, *[views] * self.rng.choice([1, 1, 2]), changes, makers):
            size = len(self.scope)
            self.rng.choice(steps)()
            if len(self.scope) > size:
                self.subject = self.scope[-1]
        self.subject = None
        del self.scope[start:-1]

    # Tensor arrays

    def array(self, items=None):
        items = items or self.find(lambda x: x.is_array)
        if items is None or self.chance(0.1) and not items.least:
            x = self.sized()
            static = [n if type(n) is int else None for n in x.shape]
            items = self.let(x.dtype, x.shape, f"b.array('{x.dtype}', {static})", "[]", least=0)
        dtype, shape, choice = items.dtype, items.shape, self.rng.randrange(9) if items.least else 0
        if choice <= 2:
            x = self.of(dtype, shape)
            self.let(dtype, shape, f"b.append({items}, {x})", f"[*{items}, {x}]", items.least + 1)
            return
        number = self.number()
        ours, theirs = f"{number} % b.length({items})", f"{number} % len({items})"
        if choice == 3:
            self.let(dtype, shape, f"{items}[{ours}]", f"{items}[{theirs}]")
        elif choice == 4:
            x = self.of(dtype, shape)
            written = f"[{x} if k == {theirs} else item for k, item in enumerate({items})]"
            self.like(items, f"b.update({items}, {ours}, {x})", written)
        elif choice == 5:
            results = [replace(items, name=self.fresh(), least=items.least - 1), Var(self.fresh(), dtype, shape)]
            self.block.statements.append(Statement(results, f"b.pop({items})", f"{items}[:-1], {items}[-1]"))
            self.scope += results
        elif choice == 6:
            self.let("int64", (), f"b.length({items})", f"np.int64(len({items}))")
        elif choice == 7 and len(shape) < 3:
            self.let(dtype, [self.fresh("?"), *shape], f"b.array_stack({items})", f"np.stack({items})")
        else:
            self.let(dtype, [self.fresh("?"), *shape[1:]], f"b.array_concat({items})", f"np.concatenate({items})")

    # Regions

    def region(self, stem, arguments, finish):
        outer, size = self.block, len(self.scope)
        block = self.block = Block(self.fresh(stem), arguments)
        self.scope += arguments
        self.depth += 1
        self.statements(self.rng.randint(0, 6))
        self.use_leftovers()
        block.results = finish()
        self.block, self.depth = outer, self.depth - 1
        del self.scope[size:]
        return block

    def leftovers(self):
        """The values of this block that nothing has used."""
        used = set(re.findall(r"\w+", " ".join(line.partition(" = ")[2] or line for line in self.block.lines("pir"))))
        return [x for s in self.block.statements for x in s.results if x.name not in used and x.dtype != "bool"]

    def use_leftovers(self):
        """Folds some unused tensors into one that the region may yield, so that they are not all dead code."""
        for x in self.leftovers():
            y = self.find(lambda y, x=x: not y.is_array and y.dtype == x.dtype and y is not x)
            if y and not x.is_array and x.is_sized and self.chance(0.7):
                self.like(y, f"b.minimum({y}, {x}.max())" if x.is_float else f"{y} + {x}.max()")

    def matching(self, x):
        """A value that can stand where `x` does, often with some work done on it."""
        if x.is_array:
            found = self.find(lambda y: y.is_array and (y.dtype, y.shape) == (x.dtype, x.shape) and y.least >= x.least)
            if self.chance(0.5):
                item = self.of(x.dtype, x.shape)
                return self.like(found, f"b.append({found}, {item})", f"[*{found}, {item}]")
            return found
        if x.shape and x.is_sized and self.chance(0.25):
            return self.update(x)
        y = self.of(x.dtype, x.shape)
        return self.like(x, f"({x} + {y}) * 0.5" if x.is_float else f"{x} + {y}") if self.chance(0.4) else y

    def some_values(self):
        values = [self.find(lambda x: x.dtype != "bool") for _ in range(self.rng.randint(1, 3))]
        return values + values[:1] * self.chance(0.3)

    def close(self, templates, texts, blocks):
        results = [replace(x, name=self.fresh()) for x in templates]
        self.block.statements.append(Statement(results, *texts, blocks))
        self.scope += results

    def if_(self):
        condition, templates = self.condition(), self.some_values()
        ragged = not templates[0].is_array and templates[0].shape and self.chance(0.2)

        def finish(grow):
            results = [self.matching(x) for x in templates]
            return [self.concat(results[0], 0), *results[1:]] if grow else results

        then, otherwise = (self.region("branch", [], lambda grow=grow: finish(grow)) for grow in (ragged, False))
        if ragged:
            templates[0] = replace(templates[0], shape=(self.fresh("?"), *templates[0].shape[1:]))
        texts = (
            f"b.if_({condition}, {then.name}, {otherwise.name})",
            f"({then.name} if {condition} else {otherwise.name})()",
        )
        self.close(templates, texts, [then, otherwise])

    def while_(self):
        trips = f"{self.number()} % 4" if self.chance(0.75) else self.rng.choice(["0", "1", "3"])
        if not self.depth and self.chance(0.15):
            trips = "11"  # enough for what grows to move to a new buffer more than once
        zero = self.let("int64", (), "b.constant(0)", "np.int64(0)")
        initial = [zero, *self.some_values()]
        arguments = [replace(x, name=self.fresh("a")) for x in initial]
        last, axis = arguments[-1], None
        if not last.is_array and last.shape and self.chance(0.3):  # it grows on each trip
            axis = self.rng.randrange(len(last.shape))
            arguments[-1] = replace(last, shape=(*last.shape[:axis], self.fresh("?"), *last.shape[axis + 1 :]))

        def finish():
            results = [self.like(zero, f"{arguments[0]} + 1"), *map(self.matching, arguments[1:])]
            i, j = (self.rng.randrange(1, len(results)) for _ in range(2))
            if replace(arguments[i], name="") == replace(arguments[j], name="") and self.chance(0.6):
                results[i], results[j] = (arguments if self.chance(0.5) else results)[j], arguments[i]
            if axis is not None:
                results[-1] = self.concat(arguments[-1] if self.chance(0.7) else results[-1], axis)
            return results

        body = self.region("body", arguments, finish)
        call = f"while_(lambda i, *_: i < {trips}, {body.name}, [{', '.join(map(str, initial))}])"
        templates = list(arguments)
        if axis is not None:
            templates[-1] = replace(last, shape=(*last.shape[:axis], self.fresh("?"), *last.shape[axis + 1 :]))
        self.close(templates, (f"b.{call}", call), [body])

    def statements(self, count):
        weights = {self.unary: 4, self.binary: 6, self.view: 6, self.update: 3, self.array: 4, self.reduce: 2}
        weights |= dict.fromkeys([self.select, self.cast, self.repeat, self.gather, self.concat, self.pad], 1)
        weights |= {self.softmax: 0.5, self.along_axis: 1, self.matmul: 1.5, self.scalar: 2, self.chain: 4}
        weights |= dict.fromkeys([self.if_, self.while_], 4 if self.depth < 3 else 0)
        for _ in range(count):
            if self.budget > 0:
                self.budget -= 1
                self.rng.choices(list(weights), list(weights.values()))[0]()

    def main(self):
        inputs = [Var("p", "int64", ()), Var("q", "int64", ())]
        shapes = [self.some_shape(), self.some_shape(), *((n,) for n in NAMED if n in self.lengths)]
        inputs += [Var(f"x{i}", self.rng.choice(self.dtypes), shape) for i, shape in enumerate(shapes)]
        self.block, self.scope = Block("main", inputs), list(inputs)
        self.statements(self.budget)
        self.block.results = [*self.some_values(), self.scope[-1], *(x for x in self.leftovers() if self.chance(0.7))]
        return self.block


def generate(seed):
    return Case(seed, _Generator(seed, budget=8 + seed % 5 * 6).main())


def check(case, level, device="cpu"):
    """Runs a case on several inputs with one executable, which poisons what it frees and fails on a leak."""
    program = case.program()
    weights = {key: array.copy() for key, array in Module.view(program).weights.items()}
    exe, kept = checked(program, level, device), []
    for variant in (0, 1, 2, 0):
        inputs = case.inputs(variant)
        kept.append((exe.run(inputs), case.expected(case.inputs(variant))))
        assert_matches(list(inputs.values()), list(case.inputs(variant).values()), rtol=0, atol=0)
        assert exe.memory_stats().live_bytes == 0
    for outputs, expected in kept:  # only now, since a later run must not touch them
        assert_matches(to_host(outputs), expected, **case.tolerance())
    assert_matches(list(Module.view(program).weights.values()), list(weights.values()), rtol=0, atol=0)


def check_passes(case):
    """Verifies the program after each pass."""
    module = Module.of(case.program())
    for run in level_passes(Target("cpu", has_native_form), 2, True, None, None):
        run(module)
        verify(module.op)


def _failure(case, attempt):
    try:
        attempt(case)
    except Exception as error:
        return type(error), traceback.extract_tb(error.__traceback__)[-1].name
    return None


def shrink(case, attempt):
    """Drops outputs and statements, and reroutes yields, for as long as `attempt` fails in the same way."""
    original = _failure(case, attempt)

    def still_fails():
        return _failure(case, lambda c: c.expected(c.inputs(0))) is None and _failure(case, attempt) == original

    def drop_from(items, fewest):
        for index in reversed(range(len(items))):
            if len(items) > fewest:
                item = items.pop(index)
                if not still_fails():
                    items.insert(index, item)

    def visit(block, scope):
        scope = [*scope, *block.arguments]
        for index, result in list(enumerate(block.results))[block.name.startswith("body") :]:  # not the counter
            for block.results[index] in [x for x in scope if replace(x, name=result.name) == result][-2:]:
                if still_fails():
                    break
            else:
                block.results[index] = result
        drop_from(block.statements, 0)
        for statement in block.statements:
            for inner in statement.blocks:
                visit(inner, scope)
            scope += statement.results

    drop_from(case.main.results, 1)
    for _ in range(2):
        visit(case.main, [])
    return case


def search(seeds, attempts):
    """Prints each program that fails one of the named `attempts`, shrunk, and tells whether there was any."""
    failures = 0
    for seed in seeds:
        for name, attempt in attempts.items():
            if _failure(generate(seed), attempt):
                failures += 1
                case = shrink(generate(seed), attempt)
                print(f"seed {seed}, {name}:", *(f"{x}: {x.dtype}{list(x.shape)}" for x in case.main.arguments))
                print(case.text())
                try:
                    attempt(case)
                except Exception:
                    print(traceback.format_exc(-3), flush=True)
                break
    print(f"{failures} failures")
    return bool(failures)


def main(first, last, levels="012"):
    attempts = {"passes": check_passes}
    for device in DEVICES:
        attempts |= {f"{device} -O{n}": lambda case, n=n, device=device: check(case, int(n), device) for n in levels}
    return search(range(int(first), int(last) + 1), attempts)


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    sys.exit(main(*sys.argv[1:]))
