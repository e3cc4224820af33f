"""The JSON that describes an exported program, as plain records. Nothing else knows its field names."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pir.base.dtypes import complex_dtype
from pir.dialects.types import DType, as_dtype
from pir.errors import LoadError, Place

SCHEMA = 8
OLDEST = "2.9"
"""The first PyTorch that stores weights without pickling them, and notes what it assumed of the sizes."""
_STRIDED = 7
_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1)),
    **{9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16"},
    **{28: "uint16", 34: "uint32", 35: "uint64"},
    **dict.fromkeys(range(29, 34), "float8"),
}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class Symbolic(NamedTuple):
    """A number that may differ from run to run: SymPy's text for it, and its value in the example, if it had one."""

    text: str
    hint: int | None


class Declared(NamedTuple):
    """A tensor as PyTorch saw it."""

    element: str
    sizes: tuple[int | Symbolic, ...]
    strides: tuple[int | Symbolic, ...]
    offset: int | Symbolic
    requires_grad: bool

    @property
    def is_complex(self) -> bool:
        return self.element in _PARTS

    @property
    def dtype(self) -> DType:
        """complex32 is computed as complex64."""
        return complex_dtype(self.held_dtype) if self.is_complex else self.held_dtype

    @property
    def held_dtype(self) -> DType:
        """That of an input, an output or a weight: of each part, if it is complex."""
        return dtype_named(self.element)

    @property
    def held(self) -> tuple[int | None, ...]:
        """The shape of one of those, in which a complex number is a last axis of 2."""
        return self.shape + (2,) * self.is_complex

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(size if isinstance(size, int) else None for size in self.sizes)


class Name(NamedTuple):
    """Stands for what an input or a node gives. `declared` is None for a number, whose `kind` is int, float or bool."""

    name: str
    declared: Declared | None = None
    kind: str = "tensor"
    symbolic: int | Symbolic | None = None


class Node(NamedTuple):
    op: str
    """An ATen op without its namespace, such as "add_", and any other in full."""
    overload: str
    arguments: list[tuple[str, Any]]
    """Each is a `Name`, a `Graph`, a plain value or a list. Control flow's have no names."""
    results: list[Name | None]
    place: Place
    layers: tuple[tuple[str, str], ...] = ()
    """The dotted name and the class of each module whose `forward` it is in, from the outermost."""
    stack: str = ""
    """The lines of Python that led to it, as a traceback prints them."""
    is_detached: bool = False
    """Whether it comes from a `detach` or a `no_grad` that decomposing has dropped."""

    @property
    def layer(self) -> str:
        return self.layers[-1][0] if self.layers else ""

    @property
    def is_complex(self) -> bool:
        """Whether it takes or gives a complex tensor."""
        items = [item for _, x in self.arguments for item in (x if isinstance(x, list) else [x])] + self.results
        return any(isinstance(x, Name) and x.declared and x.declared.is_complex for x in items)

    @property
    def graphs(self) -> list[Graph]:
        return [x for _, x in self.arguments if isinstance(x, Graph)]


class Graph(NamedTuple):
    inputs: list[Any]
    nodes: list[Node]
    outputs: list[Any]


class Spec(NamedTuple):
    """What an input or an output of the graph is, such as a "parameter", and its name in the model."""

    kind: str
    name: str
    persistent: bool = True


class Document(NamedTuple):
    graph: Graph
    inputs: list[Spec]
    outputs: list[Spec]
    ranges: dict[str, tuple[int | None, int | None]]
    guards: list[str]
    """Python text that must hold of the inputs, which it calls by `paths`."""
    paths: list[tuple[str | int, ...]]
    """For each of the user's inputs, the argument of `forward`, and the keys that lead into it."""


def dtype_named(element: str) -> DType:
    if element.startswith("float8"):
        raise LoadError(f"pir has no {element} tensors")
    return as_dtype(_PARTS.get(element, element))


def walk(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.graphs:
            yield from walk(inner)


@contextmanager
def parsing(what: str, place: Place) -> Iterator[None]:
    """Turns whatever JSON of the wrong form causes into one error."""
    try:
        yield
    except LoadError as error:
        raise error.at(place) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise LoadError(f"{what} is damaged: {detail[:200]}", place) from None


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    ((tag, value),) = union.items()
    return tag, value


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and not -(2**63) <= value < 2**64):
        raise ValueError(f"{value!r} is not a valid {kind.__name__}")
    return value


def _number(union: dict[str, Any]) -> int | Symbolic:
    tag, value = _only(union)
    if tag == "as_int":
        return _typed(value, int)
    hint = (value.get("hint") or {}).get("as_int")
    return Symbolic(_typed(value["expr_str"], str), None if hint is None else _typed(hint, int))


def declared(meta: dict[str, Any]) -> Declared:
    if meta["layout"] != _STRIDED:
        raise LoadError("pir has no sparse tensors")
    sizes, strides = (tuple(map(_number, meta[key])) for key in ("sizes", "strides"))
    if len(sizes) != len(strides) or any(isinstance(n, int) and n < 0 for n in sizes + strides):
        raise ValueError("a tensor's sizes and strides do not fit together")
    return Declared(_DTYPES[meta["dtype"]], sizes, strides, _number(meta["storage_offset"]), meta["requires_grad"])


def _layers(stack: str) -> tuple[tuple[str, str], ...]:
    frames = [frame.split(",") for frame in stack.split(";")]
    return tuple((f[1], f[2]) for f in frames if len(f) == 3 and not f[1].startswith("_empty_nn_module"))


def _is_detached(op: str, metadata: dict[str, str]) -> bool:
    if op == "alias" and '"target": "aten.detach' in metadata.get("from_node", ""):
        return True
    return not op.startswith("higher_order.") and metadata.get("torch_fn", "").endswith(".wrap_with_set_grad_enabled")


def _graph(graph: dict[str, Any], file: str) -> Graph:
    names: dict[str, Name] = {key: Name(key, declared(meta)) for key, meta in graph["tensor_values"].items()}

    def argument(union: dict[str, Any], kind: str = "") -> Any:
        tag, value = _only(union)
        tag = tag.removeprefix("as_")
        match tag:
            case "none":
                return None
            case "tensor":
                return names[value["name"]]
            case "name":
                size = graph["sym_int_values"].get(value)
                return Name(_typed(value, str), None, kind, size and _number(size))
            case "sym_int" | "sym_float" | "sym_bool" | "optional_tensor":
                return argument(value, tag.removeprefix("sym_"))
            case "graph":
                return _graph(value["graph"], file)
            case "int":
                return _typed(value, int)
            case "float":
                return float(value)  # infinities and NaN are written as text
            case "scalar_type":
                return _DTYPES[value]
            case "complex":
                return complex(float(value["real"]), float(value["imag"]))
            case "tensors" | "ints" | "floats" | "sym_ints" | "sym_floats" | "sym_bools" | "optional_tensors":
                return [argument({tag[:-1]: item}) for item in value]
            case "string_to_argument":  # a list of several kinds, from `live`
                return [*map(argument, value.values())]
            case "custom_obj":
                raise LoadError(f"{value['name']!r} is an object of the class {value['class_fqn']}, which is pickled")
        return value

    def node(entry: dict[str, Any]) -> Node:
        outputs = [argument(output) for output in entry["outputs"]]
        results = [x for output in outputs for x in (output if isinstance(output, list) else [output])]
        results = [x if isinstance(x, Name) else None for x in results]
        op, overload = entry["target"].removeprefix("torch.ops."), ""
        if op.startswith("aten."):
            _, op, overload = op.split(".")
        layers = _layers(entry["metadata"].get("nn_module_stack", ""))
        name = next((x.name for x in results if x), op)
        arguments = [(_typed(item["name"], str), argument(item["arg"])) for item in entry["inputs"]]
        place = Place(file, node=f"{layers[-1][0]}/{name}" if layers and layers[-1][0] else name)
        stack = _typed(entry["metadata"].get("stack_trace", ""), str)
        return Node(op, overload, arguments, results, place, layers, stack, _is_detached(op, entry["metadata"]))

    return Graph([*map(argument, graph["inputs"])], [*map(node, graph["nodes"])], [*map(argument, graph["outputs"])])


def _leaves(tree: dict[str, Any]) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf of nested tuples, lists and dicts."""
    if tree["type"] is None:
        return [()]
    children, keys = tree["children_spec"], tree["context"]
    if isinstance(keys, str) and keys.startswith("["):
        keys = json.loads(keys)
    if not isinstance(keys, list) or len(keys) != len(children) or not all(type(key) in (str, int) for key in keys):
        keys = range(len(children))
    return [(key, *path) for key, child in zip(keys, children, strict=True) for path in _leaves(child)]


def _input_paths(call: dict[str, Any]) -> list[tuple[Any, ...]]:
    names = call.get("forward_arg_names") or []
    return [
        (key if by_name or key >= len(names) else names[key], *rest)
        for by_name, key, *rest in _leaves(json.loads(call["in_spec"])[1])
    ]


def _output_names(call: dict[str, Any]) -> list[str]:
    """A dict's keys, with dots between those of nested ones; and out0, out1, ... for the rest."""
    paths = _leaves(json.loads(call["out_spec"])[1])
    names = [".".join(map(str, p)) if p and isinstance(p[0], str) else f"out{i}" for i, p in enumerate(paths)]
    return names if len(set(names)) == len(names) else [f"out{i}" for i in range(len(paths))]


def _spec(union: dict[str, Any], names: Iterator[str]) -> Spec:
    kind, fields = _only(union)
    if kind in ("user_input", "constant_input", "user_output", "loss_output"):
        return Spec(kind, next(names, ""))
    name = next((value for key, value in fields.items() if key.endswith("_name")), "")
    return Spec(kind, _typed(name, str), fields.get("persistent", True))


def read_document(data: bytes, what: str, place: Place) -> Document:
    with parsing(what, place):
        root = json.loads(data)
        if (version := root["schema_version"]["major"]) != SCHEMA:
            raise LoadError(f"the export has schema version {version!r}, and pir reads {SCHEMA} (PyTorch {OLDEST} on)")
        module = root["graph_module"]
        graph, signature = _graph(module["graph"], place.file), module["signature"]
        call = module["module_call_graph"][0]["signature"]
        paths, output_names = _input_paths(call), iter(_output_names(call))
        input_names = (path[0] if len(path) == 1 and isinstance(path[0], str) else "" for path in paths)
        inputs = [_spec(spec, input_names) for spec in signature["input_specs"]]
        outputs = [_spec(spec, output_names) for spec in signature["output_specs"]]
        if (len(inputs), len(outputs)) != (len(graph.inputs), len(graph.outputs)):
            raise ValueError("the signature does not fit the graph")
        ranges: dict[str, Any] = {
            key: tuple(None if ends[end] is None else _typed(ends[end], int) for end in ("min_val", "max_val"))
            for key, ends in root["range_constraints"].items()
        }
        guards = [_typed(guard, str) for guard in root.get("guards_code", [])]
        return Document(graph, inputs, outputs, ranges, guards, paths)
