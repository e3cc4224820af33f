"""What language models bring from PyTorch: repeated heads, weights in bytes, and mixtures of experts."""

import numpy as np
import pytest
from support import assert_matches, checked
from torch_support import array, as_module, assert_agrees, assert_gradients_agree, export, feed, randn, torch

import pir

F = torch.nn.functional
ROWS, TERMS, GROUP = 256, 512, 32


class Bytes(torch.nn.Module):
    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        self.function, generator = function, torch.Generator().manual_seed(0)
        self.register_buffer("w", torch.randint(-128, 128, (ROWS, TERMS), dtype=torch.int8, generator=generator))
        self.register_buffer(
            "zeros", torch.randint(-9, 9, (ROWS, TERMS // GROUP, 1), dtype=torch.int8, generator=generator)
        )
        self.register_buffer("scales", (torch.rand(ROWS, TERMS // GROUP, 1, generator=generator) / 999).to(dtype))
        self.register_buffer("scale", (torch.rand(ROWS, generator=generator) / 999).to(dtype))

    def forward(self, x):
        return self.function(self, x)

    def in_groups(self):
        groups = self.w.view(ROWS, -1, GROUP).to(self.scales.dtype)
        return ((groups - self.zeros) * self.scales).view(ROWS, TERMS)


LAYERS = {
    "scaled after": lambda m, x: F.linear(x, m.w.to(x.dtype)) * m.scale,
    "scaled before": lambda m, x: F.linear(x, m.w * m.scale[:, None]),
    "one scale": lambda m, x: x @ (0.001 * m.w.to(x.dtype)).t(),
    "on the left": lambda m, x: ((m.w * m.scale[:, None]) @ x.T).T,
    "scaled terms": lambda m, x: x[:, :ROWS] @ (m.w * m.scale[:, None]),
    "packed": lambda m, x: torch._weight_int8pack_mm(x, m.w, m.scale),
    "groups": lambda m, x: F.linear(x, m.in_groups(), m.scale),
    "flat groups": lambda m, x: F.linear(x, (m.w.view(-1, GROUP) * m.scales.view(-1, 1)).view(ROWS, TERMS)),
    "groups of rows": lambda m, x: x[:, :ROWS] @ (m.w.view(-1, GROUP, TERMS) * m.scales.view(8, 1, -1)).view(ROWS, -1),
    "lookup": lambda m, x: F.embedding((x[:, :2] > 0).long() * 7, m.in_groups()),
    "lookup, scaled after": lambda m, x: (
        F.embedding(ids := (x[:, :2] > 0).long(), m.w.to(x.dtype)) * m.scale[ids, None]
    ),
    "integers": lambda m, x: torch._int_mm((x * 20).to(torch.int8), m.w.t()),
}


def assert_stays_in_bytes(model, x, **close):
    program = pir.from_torch(export(model, x))
    exe = checked(program, threads=1)
    assert_matches([y.astype("float32") for y in exe.run(feed(program, [x]))], [array(model(x).float())], **close)
    stats = exe.memory_stats()
    assert stats.peak_bytes < ROWS * TERMS / 4 and stats.weight_bytes < 1.25 * ROWS * TERMS


@pytest.mark.parametrize("layer", LAYERS)
def test_int8_weights_stay_in_bytes(layer):
    assert_stays_in_bytes(Bytes(LAYERS[layer]), randn(2, TERMS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", ["scaled after", "scaled before", "groups", "lookup, scaled after"])
def test_int8_weights_of_a_bfloat16_model_stay_in_bytes(layer):
    """PyTorch rounds each decoded weight to 8 bits, and pir does not."""
    assert_stays_in_bytes(Bytes(LAYERS[layer], torch.bfloat16), randn(2, TERMS).bfloat16(), rtol=2**-7, atol=0.02)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["rows", "groups", "intx"])
def test_torchaos_weights_stay_in_bytes(form):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "rows": ao.Int8WeightOnlyConfig(),
        "groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(GROUP)),
        "intx": ao.IntxWeightOnlyConfig(mapping_type=ao.MappingType.ASYMMETRIC),
    }
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(TERMS, ROWS)), randn(2, TERMS)
    ao.quantize_(model, configs[form])
    assert_stays_in_bytes(model, x, rtol=1e-4, atol=1e-4)


def test_repeated_heads_are_read_once():
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(1, 2, 3, x.shape[2], 16).reshape(1, 6, x.shape[2], 16) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    program = pir.from_torch(export(attend, randn(1, 6, 2, 16), randn(1, 2, 5, 16), randn(1, 2, 5, 16), dynamic=True))
    exe, inputs = checked(program, threads=1), [randn(1, 6, 2, 16), randn(1, 2, 3000, 16), -randn(1, 2, 3000, 16)]
    assert_matches(exe.run(feed(program, inputs)), [array(attend(*inputs))])
    assert exe.memory_stats().peak_bytes < inputs[1].nbytes / 4


@pytest.mark.parametrize("form", ["sinks", "float16", "merged with the batch"])
def test_repeated_heads_are_read_once_where_attention_stays_spelled_out(form):
    def attend(q, k, v):
        k, v = (x.repeat_interleave(3, dim=1) for x in (k, v))
        if form == "merged with the batch":
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        scores = q @ k.mT / 8
        if form == "float16":
            return scores.softmax(-1, dtype=torch.float32).half() @ v
        return torch.cat([scores, q[..., :1]], -1).softmax(-1)[..., :-1] @ v

    def inputs(queries, keys):
        tensors = randn(2, 6, queries, 64), randn(2, 2, keys, 64), -randn(2, 2, keys, 64)
        return [x.half() if form == "float16" else x for x in tensors]

    lengths = [{2: torch.export.Dim.AUTO}] * 3
    program = pir.from_torch(
        torch.export.export(as_module(attend), tuple(inputs(3, 5)), dynamic_shapes=[tuple(lengths)])
    )
    exe, close = checked(program, threads=1), 2e-3 if form == "float16" else 1e-5
    for tensors in inputs(4, 7), inputs(1, 2000):
        assert_matches(exe.run(feed(program, tensors)), [array(attend(*tensors))], rtol=close, atol=close)
    assert exe.memory_stats().peak_bytes < tensors[1].nbytes / 2
    if form == "sinks":
        assert_gradients_agree(program, attend, *inputs(2, 3), level=1)


def test_a_grouped_product_and_its_gradients():
    def grouped(x, stack, ends):
        return F.grouped_mm(x.bfloat16(), stack.bfloat16().mT, offs=ends).float()

    inputs = (randn(7, 8) * 2).round(), (randn(4, 16, 8) * 2).round(), torch.tensor([2, 2, 6, 7], dtype=torch.int32)
    program = pir.from_torch(export(grouped, *inputs))
    assert_agrees(program, grouped, *inputs)
    assert_gradients_agree(program, lambda x, stack, _: stack[[0, 0, 2, 2, 2, 2, 3]] @ x[..., None], *inputs)
    with pytest.raises(pir.PirError, match="in rising order"):
        assert_agrees(program, lambda *_: inputs[0], *inputs[:2], inputs[2].flip(0))


@pytest.mark.parametrize("limits", [(0, 0), (-1, 1), (0, 4), (2, 2)])
def test_a_histogram(limits):
    def count(x):
        return torch.histc(x, 5, *limits)

    program = pir.from_torch(export(count, randn(40), dynamic=True))
    for x in randn(40), torch.arange(-2.0, 7), torch.ones(3):
        assert_agrees(program, count, x)


MIXTURES = {
    "Mixtral": {"num_local_experts": 8},
    "Qwen2Moe": {"num_experts": 8, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 16},
    "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 256, "norm_topk_prob": True},
    "GptOss": {"num_local_experts": 8, "head_dim": 32},
}


def mixture(name, implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.1}
    config = getattr(transformers, f"{name}Config")(**sizes, **MIXTURES[name], use_cache=False)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "implementation", "level"),
    [
        ("Mixtral", "grouped_mm", 2),
        ("Qwen3Moe", "batched_mm", 2),
        ("Qwen2Moe", "grouped_mm", 0),
        ("GptOss", "batched_mm", 2),
    ],
)
def test_transformers_mixtures_copy_no_expert(name, implementation, level):
    model = mixture(name, implementation)
    with torch.no_grad():
        exported = torch.export.export(model, (torch.arange(5)[None],), dynamic_shapes=[{1: torch.export.Dim.AUTO}])
        exe = checked(pir.from_torch(exported), level, threads=1)
        for ids in torch.tensor([[7, 3]]), torch.arange(30)[None]:
            assert_matches(exe.run({"input_ids": ids.numpy()}), [array(model(ids).logits)], rtol=1e-4, atol=1e-4)
            if ids.numel() == 2:
                assert exe.memory_stats().peak_bytes < 128 * 256 * 4
    assert exe.memory_stats().weight_bytes < 1.05 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize("ids", [[3, -1, 0, 3], [[1], [2]], [2], []])
def test_chosen_matrices_broadcast_as_before(ids):
    ids, stack, x = np.int64(ids), array(randn(5, 64, 80)), array(randn(4 if ids else 1, 2, 64))
    b = pir.Builder()
    chosen = b.constant(stack)[b.input("ids", "int64", [None] * ids.ndim)]
    exe = checked(b.build(b.input("x", "float32", [None, 2, 64]) @ chosen), 1, threads=1)
    assert_matches(exe.run({"ids": ids, "x": x}), [x @ stack[ids]], rtol=1e-4, atol=1e-4)
    with pytest.raises(pir.PirError, match="out of range"):
        exe.run({"ids": np.full([1] * ids.ndim, 5), "x": x})


class Experts(torch.nn.Module):
    def __init__(self, function, dtype):
        super().__init__()
        self.function, generator = function, torch.Generator().manual_seed(0)
        self.register_buffer("codes", torch.randint(-128, 128, (4, ROWS, TERMS), dtype=torch.int8, generator=generator))
        self.register_buffer("scales", (torch.rand(4, ROWS, generator=generator) / 999).to(dtype))
        self.register_buffer("w", self.codes * self.scales[..., None])

    def forward(self, x, ids):
        return self.function(self, x, ids)


def each_token(x, matrices):
    return torch.einsum("ti,taoi->tao", x, matrices)


EXPERTS = {
    "side by side": lambda m, x, ids: each_token(x, m.w[ids]),
    "on the left": lambda m, x, ids: torch.einsum("taoi,ti->tao", m.w[ids], x),
    "summed": lambda m, x, ids: torch.einsum("tao,taoi->ti", x.view(-1, 2, ROWS), m.w[ids]),
    "choices first": lambda m, x, ids: torch.einsum("ti,atoi->tao", x, m.w[ids.T]),
    "one token": lambda m, x, ids: torch.einsum("i,aoi->ao", x[0], m.w[ids[0]]),
    "all tokens": lambda m, x, ids: torch.einsum("ti,aoi->tao", x, m.w[ids[0]]),
    "unsqueezed": lambda m, x, ids: x[:, None, None] @ m.w[ids[:, 0]][:, None].mT,
    "cast first": lambda m, x, ids: each_token(x, m.codes.to(x.dtype)[ids]) * m.scales[ids],
    "decoded first": lambda m, x, ids: each_token(x, (m.codes * m.scales[..., None])[ids]),
    "decoded after": lambda m, x, ids: each_token(x, m.codes[ids].to(x.dtype) * m.scales[ids].unsqueeze(-1)),
}


@pytest.mark.parametrize(
    ("form", "dtype"), [*((form, "float32") for form in EXPERTS), ("cast first", "bfloat16"), ("summed", "bfloat16")]
)
def test_gathered_experts_are_neither_copied_nor_widened(form, dtype):
    model, tokens = Experts(EXPERTS[form], getattr(torch, dtype)), torch.export.Dim("tokens", min=1)
    x, ids = randn(5, TERMS).to(model.w.dtype), torch.tensor([[3, 1], [0, 3], [2, 2], [-1, 0], [1, 2]])
    exe = checked(pir.from_torch(torch.export.export(model, (x, ids), dynamic_shapes=[{0: tokens}] * 2)), threads=1)
    for count in 5, 1:
        (y,) = exe.run({"x": x[:count], "ids": ids[:count]})
        close = {"rtol": 1e-4, "atol": 1e-4} if dtype == "float32" else {"rtol": 2**-6, "atol": 1e-3}
        assert_matches([y.astype("float32")], [array(model(x[:count], ids[:count]).float())], **close)
    assert exe.memory_stats().peak_bytes < ROWS * TERMS / 4
    with pytest.raises(pir.PirError, match="out of range"):
        exe.run({"x": x, "ids": ids + 1})


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("equation", ["bti,btaoi->btao", "bti,btaio->abto", "btia,btaio->bto", "tbi,btaoi->ao"])
def test_gathered_matrices_under_any_equation(equation, is_static):
    sizes, rng = {"b": 2, "t": 3, "a": 4, "i": 64, "o": 64}, np.random.default_rng(0)
    names, b = equation.partition(",")[0], pir.Builder()
    x, stack = (rng.normal(size=shape).astype(np.float32) for shape in ([sizes[n] for n in names], (5, 64, 64)))
    ids = rng.integers(5, size=(2, 3, 4))

    def shape(labels):
        return [n if n in "bt" and not is_static else sizes[n] for n in labels]

    chosen = b.constant(stack)[b.input("ids", "int64", shape("bta"))]
    exe = checked(b.build(np.einsum(equation, b.input("x", "float32", shape(names)), chosen)), 1, threads=1)
    assert_matches(exe.run({"ids": ids, "x": x}), [np.einsum(equation, x, stack[ids])], rtol=1e-4, atol=1e-4)


def test_experts_that_meet_repeated_rows_are_not_copied():
    experts = randn(8, 256, 128)

    def apply(x, choices):
        return torch.bmm(experts[choices.reshape(-1)], x.repeat_interleave(2, 0)[..., None])

    x, choices = randn(3, 128), torch.tensor([[0, 5], [5, 7], [2, 0]])
    program = pir.from_torch(export(apply, x, choices))
    assert_agrees(program, apply, x, choices)
    exe = checked(program, 2, threads=1)
    exe.run(feed(program, [x, choices]))
    assert exe.memory_stats().peak_bytes < experts[0].nbytes
