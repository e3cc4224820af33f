"""Reading ONNX files: stored tensors, external data, limits, and files that are damaged or wrong."""

import os
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_support import imported, model, normal
from support import ROOT, assert_matches, run

import pir
from pir.dialects.types import DTYPES
from pir.errors import UnsupportedError
from pir.formats.onnx import parse_onnx
from pir.formats.onnx.tensors import code_of

PRODUCT = "g(float[1,300] x) => (y) {y = MatMul(x, w)}"


def saved(folder, proto, name="model.onnx"):
    (folder / name).write_bytes(proto if isinstance(proto, bytes) else proto.SerializeToString())
    return folder / name


@pytest.mark.parametrize("rows", [1, 9000])
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES.values() if dtype.kind != "c"], ids=str)
def test_tensors_in_raw_and_typed_fields(dtype, rows):
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    array = np.array([[limits.min, limits.max, 1] if limits else [-1.5, 0, np.inf]] * rows, dtype)
    proto = model("g() => (raw, typed) {}", raw=array)
    proto.graph.initializer.append(helper.make_tensor("typed", code_of(dtype), array.shape, array.ravel()))
    assert not proto.graph.initializer[1].HasField("raw_data")
    assert_matches(run(imported(proto), level=0), [array, array])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    proto = model("g() => (w) {}")
    parts = numpy_helper.from_array(np.float32([7, 8]), "w"), numpy_helper.from_array(np.array(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_matches(run(imported(proto), level=0), [np.float32([[0, 7, 0], [0, 0, 8]])])


MEASURE = """
import gc, re, sys
from pir.formats.onnx import load_onnx
def kibibytes(field):
    with open("/proc/self/status") as file:
        return int(re.search(field + r":\\s*(\\d+)", file.read())[1])
before, weights = kibibytes("VmRSS"), load_onnx(sys.argv[1]).weights
peak, loaded = kibibytes("VmHWM"), kibibytes("VmRSS")
weights.pop("w3"), gc.collect()
print(peak - before, loaded - kibibytes("VmRSS"))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it reads the resident size from /proc")
@pytest.mark.parametrize("external", [False, True])
def test_weights_are_held_once_and_freed_one_by_one(tmp_path, external):
    weights = {f"w{i}": np.full(2 << 20, i, np.float32) for i in range(7)}  # 8 MiB each; a larger file would be mapped
    proto = model(f"g(float[N] x, float[N] z) => (y) {{y = Sum(x, z, {', '.join(weights)})}}", **weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    output = subprocess.run([sys.executable, "-c", MEASURE, tmp_path / "m.onnx"], capture_output=True, check=True)
    peak, freed = (int(number) / 1024 for number in output.stdout.split())
    assert 52 < peak < 88 and freed > 7


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("columns", [3, 800])
def test_weights_are_aligned_and_need_no_file(tmp_path, external, columns):
    weight = normal(300, columns)
    onnx.save(model(PRODUCT, w=weight), tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    program = pir.load(tmp_path / "m.onnx")
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert program.weights["w"].ctypes.data % 64 == 0
    assert_matches(run(program, {"x": normal(1, 300)}, 0), [normal(1, 300) @ weight])


def with_external_data(**entries):
    proto = model(PRODUCT, w=normal(300, 2))
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.extend(onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in entries.items())
    return proto


def test_external_data_at_an_offset_in_a_subfolder(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "w.bin").write_bytes(b"abc" + normal(300, 2).tobytes() + b"def")
    program = pir.load(saved(tmp_path, with_external_data(location="parts/w.bin", offset=3)))
    assert_matches(run(program, {"x": normal(1, 300)}, 0), [normal(1, 300) @ normal(300, 2)])


def test_a_model_and_its_data_may_be_links_into_one_store(tmp_path):
    store, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    store.mkdir(), snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(saved(store, with_external_data(location="w.bin"), "1f"))
    (snapshot / "w.bin").symlink_to(saved(store, normal(300, 2).tobytes(), "2e"))
    assert_matches(pir.compile(pir.load(snapshot / "model.onnx"), opt_level=0).weights["w"], normal(300, 2))


@pytest.mark.parametrize("location", ["../outside.bin", "a/../../outside.bin", "..\\outside.bin", "link", "ABSOLUTE"])
def test_external_data_may_not_leave_the_folder(tmp_path, location):
    outside, folder = saved(tmp_path, normal(300, 2).tobytes(), "outside.bin"), tmp_path / "model"
    folder.mkdir()
    (folder / "link").symlink_to(outside)
    with pytest.raises(pir.PirError, match="tensor 'w': .* leaves the model's folder"):
        pir.load(saved(folder, with_external_data(location=location.replace("ABSOLUTE", str(outside)))))


@pytest.mark.parametrize(
    ("entries", "contents", "message"),
    [
        ({"location": "other.bin"}, b"", "'other.bin': no such file"),
        ({"location": "."}, b"", "not a regular file"),
        ({"location": "x" * 5000}, b"", "cannot read"),
        ({}, b"\0" * 100, "truncated: it has 100 bytes, and 2,400 are needed"),
        ({}, b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2400\n", "Git LFS pointer"),
        ({"length": 12}, b"\0" * 2400, "needs 2,400 bytes, but its external data is 12"),
        ({"offset": "far"}, b"\0" * 2400, "not a number"),
    ],
    ids=["missing", "folder", "long", "short", "pointer", "length", "offset"],
)
def test_bad_external_data(tmp_path, entries, contents, message):
    saved(tmp_path, contents, "w.bin")
    with pytest.raises(pir.PirError, match=message):
        pir.load(saved(tmp_path, with_external_data(**{"location": "w.bin"} | entries)))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "not an ONNX model"),
        (model(PRODUCT, w=normal(300, 2)).SerializeToString()[:1000], "truncated"),
    ],
    ids=["empty", "pointer", "html", "truncated"],
)
def test_files_that_are_no_model(tmp_path, contents, message):
    with pytest.raises(pir.PirError, match=f"model.onnx: .*{message}"):
        pir.load(saved(tmp_path, contents))


def test_one_message_lists_every_missing_op():
    text = """g(bool c, float[N] x) => (float[N] y) {
        a = local.First(x)   b = local.Inner(a)
        y = If(c) <then_branch = t() => (r) {r = Second(b)}, else_branch = e() => (r) {r = local.First(b)}>
    }
    <domain: "local", opset_import: ["": 21]> Inner (a) => (b) {b = Third(a)}
    <domain: "local", opset_import: ["": 21]> Uncalled (a) => (b) {b = Fourth(a)}"""
    with pytest.raises(UnsupportedError, match="not supported: Second, Third, local.First$") as caught:
        imported(model(text))
    assert [(port.name, port.shape) for port in (*caught.value.inputs, *caught.value.outputs)] == [
        ("c", ()),
        ("x", ("N",)),
        ("y", ("N",)),
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(valeu)", "'valeu' is used, but nothing before gives it; did you mean 'value'"),
        ("y = Add(value)", "node 'y': Add: input 2 is missing"),
        ("y = Relu(value, value)", "takes at most 1"),
        ("y, z = Relu(value)", "no output number 2"),
        ("z = Relu(value)", "'y' is used, but nothing"),
        ("y = Softmax<axes=1>(value)", "attribute 'axes' is not supported; did you mean 'axis'"),
        ("y = Softmax<axis=1.0>(value)", "'axis' must be an integer"),
        ("y = Concat(value)", "attribute 'axis' is missing"),
        ("y = Softmax<axis=5>(value)", "axis 5 is out of range for rank 2"),
        ("y = Cast<to=14>(value)", "element type complex64 is not supported"),
        ("y = MatMul(value, value)", r"node 'y': MatMul: .*cannot multiply shapes \[2, 3\] and \[2, 3\]"),
        ("y = SequenceLength(value)", "must be a sequence"),
        ("y, z = Split<axis=1, split=[1, 1]>(value)", "do not add up"),
    ],
)
def test_malformed_nodes(body, message):
    with pytest.raises(pir.PirError, match=message):
        imported(model(f"g(float[2,3] value) => (y) {{{body}}}"))


def field(number, payload):
    """A length-delimited field, written here because protobuf refuses to build deep nests."""
    size, length = len(payload), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def nested_ifs(depth):
    def graph(*nodes, inputs=()):
        return helper.make_graph(nodes, "g", inputs, [helper.make_empty_tensor_value_info("y")]).SerializeToString()

    leaf = inner = graph(helper.make_node("Neg", ["x"], ["y"]))
    for _ in range(depth):
        sides = [
            field(5, field(1, name) + field(6, g)) for name, g in ((b"then_branch", inner), (b"else_branch", leaf))
        ]
        inner = field(1, helper.make_node("If", ["c"], ["y"]).SerializeToString() + b"".join(sides)) + graph()
    inputs = [helper.make_tensor_value_info("c", 9, []), helper.make_tensor_value_info("x", 1, [])]
    inner += onnx.GraphProto(input=inputs).SerializeToString()
    return field(7, inner) + field(8, helper.make_opsetid("", 21).SerializeToString())


def test_nesting_works_up_to_the_limit_and_is_refused_past_it():
    assert_matches(run(parse_onnx(nested_ifs(60)).program(), {"c": True, "x": 2.0}, 0), [np.float32(-2)])
    for depth in (65, 200, 3000):
        with pytest.raises(pir.PirError, match="nested more than 64 deep"):
            parse_onnx(nested_ifs(depth))


def test_a_nest_of_loops_is_not_built_an_exponential_number_of_times():
    body = "r0 = Neg(x)"
    for depth in range(1, 21):
        body = f"""all = Loop(n, "") <body = b(int64 i, bool c) => (c, r{depth - 1}) {{{body}}}>
            r{depth} = ReduceSum<keepdims=0>(all)"""
    program = imported(model(f"g(int64 n, float x) => (r20) {{{body}}}"))
    assert_matches(run(program, {"n": 1, "x": 2.0}, 0), [np.float32(-2)])


def functions(count, body):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    bodies = "".join(f"{header} F{i} (a) => (b) {{{body.format(next=f'local.F{i + 1}')}}}" for i in range(count))
    return model(f"g(float x) => (y) {{y = local.F0(x)}} {bodies} {header} F{count} (a) => (b) {{b = Neg(a)}}")


def test_functions_that_never_end_are_refused():
    with pytest.raises(pir.PirError, match="local.F0 calls itself"):
        imported(functions(1, "b = local.F0(a)"))
    with pytest.raises(pir.PirError, match="nested more than 64 deep"):
        imported(functions(2000, "b = {next}(a)"))
    with pytest.raises(pir.PirError, match="more than 1,000,000 nodes"):
        imported(functions(40, "c = {next}(a)   b = {next}(c)"))


def test_only_function_bodies_need_the_onnx_package(tmp_path):
    plain = saved(tmp_path, model(PRODUCT, w=normal(300, 2)))
    window = saved(tmp_path, model("g(int64 n) => (y) {y = HannWindow(n)}"), "window.onnx")
    script = "import sys, pir\nsys.modules['onnx'] = None\nfor path in sys.argv[1:]: print(repr(pir.load(path)))"
    result = subprocess.run([sys.executable, "-c", script, plain, window], capture_output=True, text=True)
    assert result.stdout == "<pir.Program (x) -> (y)>\n"
    assert "not supported: HannWindow" in result.stderr and 'pip install "onnx' in result.stderr


def test_the_table_of_ops_is_current():
    table = subprocess.run(
        [sys.executable, ROOT / "docs" / "supported_ops.py"], capture_output=True, text=True, check=True
    )
    assert table.stdout == (ROOT / "docs" / "supported-ops.md").read_text(), "run the script that the page names"


FUZZED = """g(float[1,2,H,6] x, int64 n, bool c) => (y, all, top) {
    a = Conv<pads=[1, 1, 1, 1], strides=[1, 2], kernel_shape=[3, 3]>(x, w)
    p = AveragePool<kernel_shape=[2, 2], ceil_mode=1>(a)   r = Resize<mode="linear">(p, "", scales)
    s = Shape(r)   t = Slice(s, zero, two)   u = Concat<axis=0>(t, rest)   f = Reshape(r, u)   e = Pad(f, pads)
    y, all = Loop(n, c, e) <body = b(int64 i, bool go, float[1,2,K] v) => (go, next, part) {
        next = If(c) <then_branch = t() => (r) {r = Softmax<axis=1>(v)}, else_branch = e() => (r) {r = local.Id(v)}>
        part, other = Split<axis=1, num_outputs=2>(next)
    }>
    items = SplitToSequence<axis=1>(y)   first = SequenceAt(items, n)   top, where = TopK(first, two)
}
<domain: "local", opset_import: ["": 21]> Id (a) => (b) {b = Transpose<perm=[0, 1, 2]>(a)}"""


def test_damaged_files_give_only_our_errors():
    constants = {"zero": [0], "two": [2], "rest": [-1], "pads": [0, 0, 1, 0, 0, 1], "scales": np.float32([1, 1, 2, 2])}
    data = model(FUZZED, w=normal(2, 2, 3, 3), **constants).SerializeToString()
    assert len(run(parse_onnx(data).program(), {"x": normal(1, 2, 5, 6), "n": 1, "c": True}, 0)) == 3
    rng, loaded, rounds = random.Random(0), 0, int(os.environ.get("PIR_FUZZ_ROUNDS", 200))
    for _ in range(rounds):
        damaged = bytearray(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)
        for _ in range(rng.choice([1, 1, 2]) if damaged else 0):
            at = rng.randrange(len(damaged))
            damaged[at] = rng.choice([0, 1, 127, 255, damaged[at] ^ 1 << rng.randrange(8), rng.choice(data)])
        try:
            parse_onnx(bytes(damaged))
            loaded += 1
        except pir.PirError as error:
            assert len(str(error)) < 2000
    assert 0 < loaded < rounds


SHUFFLED = """g(bool c, float[N] x) => (y) {
    a = Neg(x)   b = Relu(a)   n = local.Twice(b)
    r = If(c) <
        then_branch = t() => (q) {p = Add(n, a)   q = Mul(p, b)},
        else_branch = e() => (q) {q = If(c) <then_branch = t() => (x) {}, else_branch = e() => (n) {}>}>
    y = Sub(r, x)
}
<domain: "local", opset_import: ["": 21]> Twice (a) => (c) {b = Identity(a)   c = Add(a, b)}"""


@pytest.mark.parametrize("seed", range(8))
def test_nodes_in_any_order(seed):
    proto, rng = model(SHUFFLED), random.Random(seed)
    for owner in (proto.graph.node[3].attribute[0].g, proto.functions[0], proto.graph):
        places = {node.output[0]: rng.random() for node in owner.node}
        owner.node.sort(key=lambda node, places=places: places[node.output[0]])
    for c, expected in ((True, [14, -3]), (False, [6, -3])):
        assert_matches(run(imported(proto), {"c": c, "x": [-2, 3]}, 0), [np.float32(expected)])


def test_a_long_chain_backwards():
    nodes = " ".join(f"v{i + 1} = Identity(v{i})" for i in reversed(range(3000)))
    assert_matches(run(imported(model(f"g(float v0) => (v3000) {{{nodes}}}")), {"v0": 2.0}, 0), [np.float32(2)])


@pytest.mark.parametrize(
    ("body", "cycle"),
    [
        ("y = Neg(y)", "'y', which needs 'y'"),
        ("y = Neg(a)   a = Add(x, b)   b = Neg(a)", "'a', which needs 'b', which needs 'a'"),
        ("y = If(x) <then_branch = t() => (a) {}, else_branch = e() => (x) {}>   a = Not(y)", "'y', which needs 'a'"),
    ],
)
def test_a_cycle_is_named(body, cycle):
    with pytest.raises(pir.PirError, match=f"the nodes form a cycle: {cycle}"):
        imported(model(f"g(bool x) => (y) {{{body}}}"))


def test_a_message_may_come_in_two_pieces():
    """Protobuf merges them, and tools add nodes or weights to a file by appending a second piece."""
    whole, weight = model("g(float[N] x, float[N] z) => (y) {c = Constant()   y = Sum(x, z, c, w)}"), normal(100)
    tensor = numpy_helper.from_array(weight)
    head = onnx.TensorProto(dims=[100], data_type=1).SerializeToString()
    value = field(1, b"value") + field(5, head) + field(5, field(9, tensor.raw_data))
    constant = whole.graph.node.pop(0).SerializeToString() + field(5, value)
    rest = field(1, constant) + field(5, numpy_helper.from_array(np.float32(1), "w").SerializeToString())
    program = parse_onnx(whole.SerializeToString() + field(7, rest)).program()
    assert_matches(run(program, {"x": weight, "z": weight}, 0), [3 * weight + 1])


@pytest.mark.parametrize("shape", [(300, 2), (300, 0)])
def test_external_data_of_length_0_is_as_long_as_its_tensor(tmp_path, shape):
    proto = with_external_data(location="w.bin", length=0)
    proto.graph.initializer[0].dims[:] = shape
    saved(tmp_path, normal(*shape).tobytes(), "w.bin")
    assert_matches(run(pir.load(saved(tmp_path, proto)), {"x": normal(1, 300)}, 0), [normal(1, 300) @ normal(*shape)])
