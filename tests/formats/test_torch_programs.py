"""What an imported PyTorch program computes: control flow, sizes, writes, state and gradients."""

import copy

import numpy as np
import pytest
from support import assert_matches, checked, run
from torch_support import array, as_module, assert_agrees, assert_gradients_agree, export, feed, randn, torch

import pir
from pir.errors import InputError, LoadError, RunError
from pir.formats.torch.rules import RULES

nn, F, aten = torch.nn, torch.nn.functional, torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def imported(function, *inputs, dynamic=False):
    return pir.from_torch(export(function, *inputs, dynamic=dynamic))


def test_core_aten_has_rules():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = []
    for op, _, overload in (name.partition(".") for name in names):
        if torch.Tag.core in getattr(getattr(torch.ops.aten, op), overload or "default").tags:
            core.append((op.removesuffix("_"), overload or "default"))
    assert len(core) > 150
    assert [op for op, overload in core if op not in RULES and f"{op}.{overload}" not in RULES] == []


# Control flow


def shrinking(x):
    def step(trips, y):
        return trips + 1, torch.cond(y.max() > 4, lambda y: y / 2, lambda y: y.tanh() * x.cos(), (y,))

    trips, y = torch.while_loop(lambda trips, y: y.abs().max() > 0.5, step, (torch.tensor(0), x.clone()))
    return y, trips


def shrinking_in_python(x):
    y, trips = x, torch.tensor(0)
    while y.abs().max() > 0.5:
        y, trips = y / 2 if y.max() > 4 else y.tanh() * x.cos(), trips + 1
    return y, trips


def test_a_branch_in_a_loop_with_its_gradient():
    program = imported(shrinking, randn(3), dynamic=True)
    for x in torch.tensor([20.0, -3, 7, 1]), torch.tensor([0.1, 0.2]):
        assert_agrees(program, shrinking_in_python, x, level=2)
        assert_gradients_agree(program, shrinking_in_python, x)


def test_a_loop_counts_with_a_python_number():
    def function(x):
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2 + i), (0, x))

    assert_matches(run(imported(function, randn(1)), {"xs_0": [1]}, 0), [np.int64(3), np.float32([12])])


def test_scan_and_map():
    from torch._higher_order_ops import map, scan

    def function(x, start):
        last, rows = scan(lambda total, row: (total * 0.5 + row, total * row), start, x)
        return map(lambda row, last: (row * last).sum(), rows, last), last

    def in_python(x, total):
        rows = []
        for row in x:
            rows.append(total * row)
            total = total * 0.5 + row
        return (torch.stack(rows) * total).sum(1), total

    program = imported(function, randn(4, 3), randn(3), dynamic=True)
    assert_agrees(program, in_python, randn(6, 2), randn(2))
    assert_gradients_agree(program, in_python, randn(6, 2), randn(2))


def test_a_loop_writes_to_a_tensor_that_it_captures():
    def function(x, cache):
        def step(i, y):
            cache.index_copy_(0, i[None], y[None])
            return i + 1, y + cache.sum(0)

        return torch.while_loop(lambda i, y: i < 3, step, (torch.tensor(0), x))[1]

    with torch.no_grad():
        program = imported(function, torch.ones(1), torch.zeros(4, 1))
    cache = np.zeros((4, 1), "float32")
    y, new = run(program, {"xs_0": np.ones(1, "float32"), "xs_1": cache})
    assert [port.name for port in program.outputs] == ["out0", "new_xs_1"]
    assert (y.tolist(), new[:, 0].tolist(), cache.any()) == ([13], [1, 2, 5, 0], False)


# Sizes


def test_sizes_that_depend_on_data():
    def function(x, count):
        n = count.item()
        torch._check(n >= 1, lambda: "too few")
        kept = x[x > 0]
        return kept.repeat(2), torch.arange(n) * kept.shape[0], x.nonzero(), x.shape[0] // 2, x.select(0, n)

    program = imported(function, randn(4, 3), torch.tensor(2), dynamic=True)
    assert_agrees(program, function, randn(5, 4), torch.tensor(3), level=2)
    with pytest.raises(RunError, match="assertion failed"):
        run(program, feed(program, [randn(5, 4), torch.tensor(0)]))


class Sum(nn.Module):
    def forward(self, x, y):
        return x.sum() + y.sum()


def test_a_run_is_held_to_the_sizes_that_the_export_allows():
    n = torch.export.Dim("n", min=3, max=6)
    exported = torch.export.export(Sum(), (randn(4), randn(9)), dynamic_shapes=[{0: n}, {0: 2 * n + 1}])
    exe = checked(pir.from_torch(exported), 0)
    assert exe.run({"x": [1] * 5, "y": [1] * 11})[0] == 16
    for x, y, message in (2, 5, "below 3"), (7, 15, "above 6"), (5, 12, "axis 0 of input 'y'"):
        with pytest.raises(RunError, match=message):
            exe.run({"x": [1] * x, "y": [1] * y})


@pytest.mark.parametrize("strict", [False, True])
def test_a_branch_that_python_took_on_a_size_is_checked(strict):
    exported = export(lambda x: x + 1 if x.shape[0] % 3 else x - 1, randn(4), dynamic=True, strict=strict)
    exe = checked(program := pir.from_torch(exported), 0)
    name = program.inputs[0].name
    assert exe.run({name: [0] * 5})[0].tolist() == [1] * 5
    with pytest.raises(RunError, match="the export assumes"):
        exe.run({name: [0] * 6})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.squeeze(), "squeeze would drop it"),
        (lambda x: x.squeeze(0), "squeeze would drop it"),
        (lambda x: F.batch_norm(x, None, None, training=True), "more than one value"),
    ],
)
def test_an_op_that_treats_size_1_apart_refuses_it(function, message):
    shapes = (({0: torch.export.Dim("n")},),)
    program = pir.from_torch(torch.export.export(as_module(function), (randn(4, 3),), dynamic_shapes=shapes))
    assert_agrees(program, function, randn(2, 3))
    with pytest.raises(RunError, match=message):
        run(program, feed(program, [randn(1, 3)]), 0)


def test_a_negative_token_is_refused():
    program = imported(nn.Embedding(4, 2), torch.tensor([1, 2]))
    with pytest.raises(RunError, match="an index is negative"):
        run(program, {"input": [1, -1]}, 0)


# Writes


def through_views(x):
    y = x * 1
    row, column, flat = y[1], y.t()[2], y.view(-1)
    row.mul_(2)
    column[1:] += row[:2]
    y.diagonal().fill_(7)
    flat[::5].neg_()
    y[:, 2:].copy_(y.chunk(2, 1)[0] * 3)
    y.t().reshape(-1).zero_()  # a copy
    y.t().contiguous().zero_()
    y.double().zero_()
    y.float().unsqueeze(0)[0, 0].add_(1)  # no copy
    y[y > 6] = -1
    y.as_strided((2,), (3,), 1).sub_(5)
    return y * y, row + 0, column + 0, flat.sum()


def past_autograd(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-1, 1)
        scale = y.abs().sum()
    y.detach()[0].mul_(3)
    return y * scale + x.detach() * x + (x.round() - x).detach()


def through_hidden_views(x):
    y = x * 1
    torch.einsum("ii->i", y[:, :3]).add_(1)
    torch.einsum("...j->j...", y)[0].mul_(2)
    torch.einsum("ij", y)[1, 2].mul_(3)
    torch.einsum("ij->i", y).zero_()  # a sum
    torch.atleast_3d(y[0], y[1])[1].sub_(2)
    torch.broadcast_tensors(y[2], y[:1])[0].mul_(5)
    torch.meshgrid(y[0], y[1, :1], indexing="xy")[0].neg_()
    torch.cartesian_prod(y[1]).add_(4)
    y.sum_to_size(3, 4)[1].mul_(2)
    torch.positive(y)[0].add_(7)
    torch.conj_physical(y)[2].add_(1)
    grids, wide = torch.meshgrid(y[0], y[:, 0], indexing="ij"), torch.broadcast_tensors(y[0], y)[0]
    y.mul_(2)
    return y * y, grids[0] + grids[1], wide + 0


def complex_slices(x):
    spectrum = torch.fft.rfft(x)
    kept = torch.zeros(3, 3, dtype=torch.complex64)
    kept[:, :2] = spectrum[:, :2] * torch.polar(x[:, :2].abs(), x[:, 2:])
    return torch.fft.irfft(kept), spectrum


@pytest.mark.parametrize("function", [through_views, through_hidden_views, past_autograd, complex_slices])
def test_writes(function):
    program = imported(function, x := randn(3, 4))
    assert_agrees(program, function, x, level=1)
    assert_gradients_agree(program, function, x)


def test_writes_after_decomposing():
    program = pir.from_torch(export(through_views, x := randn(3, 4)).run_decompositions())
    assert_agrees(program, through_views, x)


def into_other_dtypes(small, wide, fine):
    def out(dtype):
        return torch.zeros(2, dtype=dtype)

    return (
        torch.mul(small, small, out=out(torch.float32)),
        torch.add(small, 100, out=out(torch.int64)),
        torch.div(small, 7, out=out(torch.float64)),
        torch.div(small, 7, rounding_mode="floor", out=out(torch.float64)),
        torch.add(fine.float(), 1e-9, out=out(torch.float64)),
        torch.add(fine.bfloat16(), 0.001, out=out(torch.float32)),
        torch.sub(fine, 1, out=out(torch.float32)),
        torch.cumsum(small, 0, out=out(torch.int64)),
        torch.lt(small, wide, out=out(torch.float32)),
        small.clone().remainder_(wide),
        torch.ones(2).sub_(fine),
    )


def test_a_write_computes_in_its_operands_dtype():
    inputs = (
        torch.tensor([120, 80]).char(),
        torch.tensor([300, 263]),
        torch.tensor([1 + 2**-30, 1], dtype=torch.float64),
    )
    program = imported(into_other_dtypes, *inputs)
    for got, want in zip(run(program, feed(program, inputs), 0), into_other_dtypes(*inputs), strict=True):
        np.testing.assert_array_equal(got, array(want), strict=True)


class Halved(nn.Module):
    def __init__(self, view):
        super().__init__()
        whole = torch.zeros(2, 2)
        self.register_buffer("whole", whole)
        self.register_buffer("keys", whole[:, 0])
        self.register_buffer("other", view(whole))

    def forward(self, x):
        return self.keys.add_(x) + self.other.sum()


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_a_changed_buffer_shares_memory_with_no_other(tmp_path):
    exported = export(Halved(lambda whole: whole[1]), randn(2))
    torch.export.save(exported, tmp_path / "model.pt2")
    for load in (lambda: pir.from_torch(exported)), (lambda: pir.load(tmp_path / "model.pt2")):
        with pytest.raises(LoadError, match="changes 'keys', which shares memory with"):
            load()
    interleaved = Halved(lambda whole: whole[:, 1])
    del interleaved.whole
    assert_agrees(imported(interleaved, randn(2)), Halved(lambda whole: whole[:, 1]), randn(2))


class Remembering(nn.Module):
    """Its tensors are in a list, where an export does not find their names."""

    def __init__(self, form):
        super().__init__()
        self.register_buffer("named", torch.zeros(2, 3))
        self.form, self.held = form, [torch.zeros(2, 3), self.named, torch.ones(3)]

    def forward(self, x):
        total = torch.tensor([[0.0] * 3] * 2) if self.form == "written out" else self.held[self.form == "a buffer"]
        total[1].add_(x * self.held[2])
        return total + self.named


@pytest.mark.parametrize("form", ["its own", "a buffer", "written out"])
def test_a_changed_tensor_that_is_no_attribute_is_state(form, tmp_path):
    exported = export(Remembering(form), randn(3))
    torch.export.save(exported, tmp_path / "model.pt2")
    saved = torch.export.load(tmp_path / "model.pt2").module()  # a file does not tie such a tensor to a buffer
    for program, model in (pir.from_torch(exported), Remembering(form)), (pir.load(tmp_path / "model.pt2"), saved):
        exe = checked(program, 0)
        for _ in range(3):
            assert_matches(exe.run({"x": array(randn(3))}), [array(model(randn(3)))])
    assert len(pir.from_torch(exported).weights) == 1 + (form == "its own")


# Several exports


class Part(nn.Module):
    def __init__(self, shared, shift):
        super().__init__()
        self.shared, self.shift = shared, shift

    def forward(self, x):
        return self.shared(x + self.shift)


def chained(first, second):
    return pir.jit(lambda x: second(x=first(x=x)[0])[0]).program(array(randn(3, 2)))


def test_exports_of_one_module_share_its_weights():
    shared, x = nn.Linear(2, 2, bias=False), randn(3, 2)
    first, second = Part(shared, 0), Part(shared, 1)
    program = chained(encoder := imported(first, x), imported(second, x))
    assert list(program.weights) == ["shared.weight"]
    second(first(x)).sum().backward()
    assert_matches(run(pir.grad(program, encoder.weights), {"x": array(x)}, 0), [array(shared.weight.grad)])
    assert len(chained(encoder, imported(copy.deepcopy(second), x)).weights) == 2
    nn.init.ones_(shared.weight)
    assert len(chained(encoder, imported(second, x)).weights) == 2


def test_equal_weights_from_two_files_lose_their_ambiguous_name(tmp_path):
    shared = nn.Linear(2, 2, bias=False)
    for name, layer in ("a", shared), ("b", shared), ("c", nn.Linear(2, 2, bias=False)):
        torch.export.save(export(Part(layer, 1), randn(3, 2)), tmp_path / f"{name}.pt2")
    a, b, c = (pir.load(tmp_path / f"{name}.pt2") for name in "abc")
    assert list(chained(a, b).weights) == ["shared.weight_1", "shared.weight_2"]
    assert list(chained(a, c).weights) == ["shared.weight", "shared.weight_1"]
    assert list(chained(a, a).weights) == ["shared.weight"]


def test_a_buffer_that_one_export_changes_and_another_reads():
    norm, x = nn.BatchNorm1d(2), randn(3, 2)
    writer, reader = imported(Part(norm, 0), x), imported(Part(norm, 1).eval(), x)
    with pytest.raises(InputError, match="share the tensor 'shared.*one changes it"):
        chained(writer, reader)
    b = pir.Builder()
    program = b.build(*reader(x=writer(x=b.input("x", "float32", [3, 2]))[0]))
    y = norm.train()(x)
    assert_matches(run(program, {"x": array(x)}, 0), [array(norm.eval()(y + 1))])


def test_dropout_in_a_jit_function_and_its_gradient():
    model = imported(nn.Dropout(0.5), torch.ones(500))

    def total(x):
        return (model(input=x)[0] + 4 * model(input=x)[0]).sum()

    step = pir.jit(lambda x: pir.value_and_grad(total, "x")(x))
    (value, gradient), (_, other) = (step(np.ones(500, "float32")) for _ in range(2))
    assert set(gradient) == {0, 2, 8, 10} and value == gradient.sum() and (gradient != other).any()


# State and layers


@pytest.mark.parametrize("decomposed", [False, True])
def test_batch_norm_in_training_moves_its_buffers(decomposed):
    model = nn.BatchNorm1d(3, momentum=0.3)
    exported = export(copy.deepcopy(model), randn(4, 3, 2))
    program = pir.from_torch(exported.run_decompositions() if decomposed else exported)
    exe = checked(program, threads=1)
    for x in randn(4, 3, 2), randn(4, 3, 2) * 2 + 1:
        assert_matches(exe.run({"input": array(x)}), [array(model(x))])
    for name, buffer in model.named_buffers():
        assert_matches(exe.weights[name], array(buffer))
    assert_gradients_agree(program, model, x)


def test_dropout_draws_anew_in_each_op_trip_and_run():
    from torch._higher_order_ops import map

    program = imported(lambda x: (F.dropout(x, 0.25), map(lambda row: F.dropout(row, 0.25), x)), torch.ones(2, 2000))
    exe, inputs = (
        checked(pir.value_and_grad(program, "xs_0", other_outputs=True), 0),
        feed(program, [torch.ones(2, 2000)]),
    )
    (total, gradient, rows), again = exe.run(inputs), exe.run(inputs)
    assert_matches(total, gradient.sum())  # the backward pass has the same mask
    masks = [*gradient, *rows, *again[1]]
    assert len({mask.tobytes() for mask in masks}) == 6
    for mask in masks:
        assert set(mask) == {0, np.float32(4 / 3)} and 0.68 < (mask > 0).mean() < 0.82


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True, proj_size=2),
        lambda: nn.GRU(3, 4),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
        lambda: nn.TransformerEncoderLayer(3, 1, 4),
    ],
    ids=["lstm", "gru", "rnn", "transformer"],
)
def test_layers(make):
    torch.manual_seed(0)
    program = imported(model := make().eval(), x := randn(2, 2, 3))
    assert_agrees(program, model, x)
    assert_gradients_agree(program, model, x)


def test_bfloat16_is_rounded_after_each_op():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.RMSNorm(8)).bfloat16()
    program = imported(model, x := randn(3, 4).bfloat16())
    assert program.weights["0.weight"].dtype.name == "bfloat16"
    assert_agrees(program, model, x, level=2)
    assert_agrees(imported(lambda x: (x + 256 - 256, x == 0.1), x), lambda x: (x + 256 - 256, x == 0.1), x)


def test_from_torch_copies_the_weights_and_takes_only_exports():
    program = imported(model := nn.Linear(2, 2), randn(2))
    before = array(model.weight)
    nn.init.zeros_(model.weight)
    assert_matches(program.weights["weight"], before)
    with pytest.raises(InputError, match="not a Linear"):
        pir.from_torch(model)


def test_an_export_of_an_older_pytorch_is_refused():
    exported = export(torch.exp, randn(2))
    del exported._guards_code
    with pytest.raises(LoadError, match="older than 2.9"):
        pir.from_torch(exported)


def _norms_backward(g, x, w):
    _, mean, inverse = aten.native_layer_norm(x, [4], w, w, 1e-5)
    _, means, inverses = aten.native_group_norm(x, w, w, 2, 4, 4, 2, 1e-5)
    return (
        aten.native_layer_norm_backward(g, x, [4], mean, inverse, w, w, [True] * 3),
        aten.native_group_norm_backward(g, x, means, inverses, w, 2, 4, 4, 2, [True] * 3),
    )


def _windows_backward(g, x, w):
    return (
        aten.convolution_backward(g, x, w, [4], [2, 1], [1, 0], [1, 2], False, [0, 0], 2, [True] * 3),
        aten.convolution_backward(x, g, w, [4], [2, 1], [1, 0], [1, 2], True, [1, 0], 2, [True] * 3),
        aten.avg_pool2d_backward(g, x, [3, 3], [2, 1], [1, 0], False, False, None),
        aten._adaptive_avg_pool2d_backward(g, x),
        aten.embedding_dense_backward(g[0, 0], torch.tensor([1, 2, 2]), 5, 1, True),
    )


def _others(x, y):
    return (
        F.fold(x, (4, 5), 2, padding=1, stride=2),
        F.affine_grid(x[:, :2, :3], (2, 1, 3, 4), False),
        torch.atan2(y, y + 1, out=torch.empty(2, 3)),
        torch.lstm_cell(y, (y[:, :2], y[:, 1:]), x[0, :, :3], x[1, :, :2]),
        torch._weight_norm(x, y[:, :1, None], 0),
    )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (_norms_backward, [(2, 4, 4), (2, 4, 4), (4,)]),
        (_windows_backward, [(2, 4, 3, 3), (2, 4, 6, 5), (4, 2, 3, 2)]),
        (_others, [(2, 8, 9), (2, 3)]),
    ],
)
def test_ops_that_pytorch_has_no_samples_of(function, shapes):
    inputs = [randn(*shape).add(i).sin() for i, shape in enumerate(shapes)]
    assert_agrees(imported(function, *inputs), function, *inputs)
