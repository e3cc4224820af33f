"""The JSON of an export, checked and turned into ops, blocks and types.

Format versions 1 to 4 share this layout. Between them, attributes changed width (int32 to int64, float to double),
which reading by value absorbs, and some were added with defaults, which the rules state.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pir.base.files import check_contents, reading
from pir.dialects.types import MAX_RANK, DType, Shape, as_dtype
from pir.dialects.verify import check_count, check_depth
from pir.errors import LoadError, PirError, Place

VERSIONS = range(1, 5)
PARAMETER, YIELD = "builtin.parameter", "cf.yield"

_DIALECTS = {"0": "builtin.", "1": "", "2": "cf.", "3": "custom_op.", "4": "pd_dist."}
_ELEMENTS = {"bool": "bool", "ui8": "uint8", "bf16": "bfloat16", "c64": "complex64", "c128": "complex128"}
_ELEMENTS |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)} | {f"f{n}": f"float{n}" for n in (16, 32, 64)}
_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}

T = TypeVar("T")


def dtype_named(name: str) -> DType:
    if name not in _DTYPES:
        raise LoadError(f"the dtype {name!r} is not supported")
    return as_dtype(name)


class Declared(NamedTuple):
    """What the file says of a tensor, or of each element of a tensor array. The shape may be false."""

    element: str
    shape: Shape
    is_array: bool = False

    @property
    def dtype(self) -> DType:
        return dtype_named(self.element)


@dataclass
class Block:
    arguments: list[int]
    ops: list[Op]


@dataclass
class Op:
    """Values are ids, and 0 is an absent one. Names from the pd_op dialect have no prefix."""

    name: str
    operands: list[int]
    results: list[int]
    attributes: dict[str, Any]
    place: Place
    blocks: list[Block] = field(default_factory=list)


@dataclass
class Document:
    body: Block
    types: dict[int, Declared]
    """Vectors, and values of other kinds, have no entry."""
    vector_lengths: dict[int, int]


def walk(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        for inner in op.blocks:
            yield from walk(inner)


def read_document(path: Path) -> Document:
    place = Place(str(path))
    with reading(path):
        data = path.read_bytes()
    check_contents(data[:64], place)
    try:
        root = json.loads(data)
    except json.JSONDecodeError as error:
        cut = not error.doc[error.pos :].strip() or not error.doc.rstrip().endswith("}}")
        cause = "truncated, or is not JSON" if cut else "not valid JSON"
        raise LoadError(f"the file is {cause} ({error.msg})", Place(str(path), error.lineno, error.colno)) from None
    except ValueError:
        raise LoadError("the file is not JSON text", place) from None
    except RecursionError:
        raise LoadError("the file is nested too deeply", place) from None
    header = root.get("base_code") if isinstance(root, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise LoadError("this JSON is not a Paddle PIR export, as paddle.jit.save writes", place)
    try:
        if (version := _get(header, "version", int)) not in VERSIONS:
            raise LoadError(f"the format version is {version}; pir reads {VERSIONS[0]} to {VERSIONS[-1]}")
        reader = _Reader(str(path))
        body = reader.region(_only(_get(root, "program", dict), "regions"), 0)
        return Document(body, reader.types, reader.vector_lengths)
    except PirError as error:
        raise error.at(place) from None


def _damaged(problem: str) -> LoadError:
    return LoadError(f"the file is damaged: {problem}")


def _get(item: Any, key: str, kind: type[T], default: T | None = None) -> T:
    value = item.get(key, default) if isinstance(item, dict) else None
    if type(value) is not kind:
        raise _damaged(f"expected {_KINDS[kind]} under {key!r}")
    return value


def _only(item: Any, key: str) -> Any:
    if len(items := _get(item, key, list)) != 1:
        raise _damaged(f"expected one entry under {key!r}, found {len(items)}")
    return items[0]


def _declared(item: Any) -> Declared | None:
    kind = _get(item, "#", str)
    if kind not in ("0.t_dtensor", "1.t_dense_tensor_array"):
        return None
    match _get(item, "D", list):
        case [{"#": str(element)}, list(sizes), *_] if len(sizes) <= MAX_RANK:
            if all(type(n) is int and n < 2**62 for n in sizes):
                element = element.removeprefix("0.t_")
                shape = tuple(None if n < 0 else n for n in sizes)
                return Declared(_ELEMENTS.get(element, element), shape, kind != "0.t_dtensor")
    raise _damaged("a tensor type needs an element type and a list of sizes")


def _attribute(item: Any, nested: bool = False) -> Any:
    kind = _get(item, "#", str)
    if "VD" in item:
        return _NOT_FINITE.get(_get(item, "VD", str))
    if kind == "0.a_array" and not nested:
        return [_attribute(each, True) for each in _get(item, "D", list, [])]
    match item.get("D"):
        case [str(), value] if kind == "1.a_scalar":
            return _NOT_FINITE.get(value) if isinstance(value, str) else value
    return item.get("D")


class _Reader:
    """Also checks that each id is defined once, and is used only where it is in scope."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.types: dict[int, Declared] = {}
        self.vector_lengths: dict[int, int] = {}
        self.defined: set[int] = set()
        self.visible: set[int] = {0}
        self.count = 0

    def define(self, item: Any, key: str) -> int:
        if number := _get(item, key, int):
            if number in self.defined:
                raise _damaged(f"value {number} is defined twice")
            self.defined.add(number)
            self.visible.add(number)
            if declared := _declared(type_ := _get(item, "TT", dict)):
                self.types[number] = declared
            elif type_["#"] == "0.t_vec":
                self.vector_lengths[number] = len(_get(type_, "D", list, []))
        return number

    def region(self, region: Any, depth: int) -> Block:
        check_depth(depth, Place(self.file))
        item = _only(region, "blocks")
        arguments = [self.define(each, "#") for each in _get(item, "args", list, [])]
        ops = [self.op(each, depth) for each in _get(item, "ops", list)]
        self.visible -= {*arguments, *(result for op in ops for result in op.results)} - {0}
        return Block(arguments, ops)

    def op(self, item: Any, depth: int) -> Op:
        self.count += 1
        check_count(self.count, Place(self.file))
        if (code := _get(item, "#", str)) == "p":
            return self.parameter(item)
        dialect, _, rest = code.partition(".")
        name = _DIALECTS[dialect] + rest if dialect in _DIALECTS else code.removeprefix("pd_op.")
        place = Place(self.file, node=f"{name}#{self.count}")
        try:
            attributes = {
                _get(each, "N", str): _attribute(_get(each, "AT", dict)) for each in _get(item, "A", list, [])
            }
            if isinstance(layer := attributes.get("struct_name"), str):
                place = Place(self.file, node=layer + place.node)
            operands = [_get(each, "%", int) for each in _get(item, "I", list, [])]
            for number in set(operands) - self.visible:
                raise _damaged(f"value {number} is used before its definition, or outside its region")
            blocks = [self.region(each, depth + 1) for each in _get(item, "regions", list, [])]
            results = [self.define(each, "%") for each in _get(item, "O", list, [])]
        except PirError as error:
            raise error.at(place) from None
        return Op(name, operands, results, attributes, place, blocks)

    def parameter(self, item: Any) -> Op:
        """A weight has a short form, with its attributes by position."""
        match _get(item, "A", list):
            case [_, _, _, str(name), *_]:
                attributes: dict[str, Any] = {"parameter_name": name}
            case _:
                raise _damaged("a weight has no name")
        if flags := _get(item, "OA", list, []):
            attributes["persistable"] = flags[0]
        result = self.define(_get(item, "O", dict), "%")
        return Op(PARAMETER, [], [result], attributes, Place(self.file, node=name))
