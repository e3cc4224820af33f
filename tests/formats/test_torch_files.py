"""Reading .pt2 archives: names, tied weights, the commands, and what is refused."""

import json
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from commands import pir_opt, pir_run
from support import ROOT, assert_matches, run
from torch_support import array, export, randn, torch

import pir
from pir.dialects.constant import WeightOp
from pir.dialects.control import walk
from pir.errors import LoadError, UnsupportedError

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")
MODEL, CONFIG = "models/model.json", "data/weights/model_weights_config.json"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 4), nn.Linear(4, 20, bias=False)
        self.head.weight = self.embed.weight
        self.first, self.twin = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4), requires_grad=False)
        self.turned = nn.Parameter(randn(6, 4)[2:].t())
        self.register_buffer("shift", randn(4).bfloat16())
        self.register_buffer("unsaved", torch.randn(2, dtype=torch.complex64), persistent=False)

    def forward(self, Tokens, fixed, *, gain):
        x = (self.embed(Tokens) * self.first + self.twin + self.shift) @ self.turned
        x = x * torch.view_as_real(self.unsaved).flatten() * torch.tensor([1.0, 2, 3, 4])
        return {"logits": self.head(x) * gain * fixed, "nothing": None, "more": [x]}


INPUTS = {"Tokens": np.array([3, 1, 19]), "gain": np.float32(0.5)}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model()


@pytest.fixture(scope="module")
def exported(model):
    shapes = {"Tokens": [torch.export.Dim("length", max=9)], "fixed": None, "gain": None}
    return torch.export.export(model, (torch.tensor([1, 2]), 2), {"gain": torch.tensor(1.0)}, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def path(exported, tmp_path_factory):
    torch.export.save(exported, saved := tmp_path_factory.mktemp("export") / "model.pt2")
    return saved


def eager(model):
    return model(torch.tensor(INPUTS["Tokens"]), 2, gain=torch.tensor(0.5))


def rewritten(path, target, changes):
    """A copy of the archive, in which each function of `changes` rewrites an entry, or drops it by giving None."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if (data := changes.get(name.partition("/")[2], bytes)(old.read(name))) is not None:
                new.writestr(name, data)
    return target


def roles(program):
    ops = [op for op in walk(program._op.body) if isinstance(op, WeightOp) and not op.anonymous]
    return {op.key: (op.role, *op.aliases) for op in ops}


def test_names_and_ties(model, exported, path, tmp_path):
    program = pir.load(path)
    assert [port.name for port in program.inputs + program.outputs] == ["Tokens", "gain", "logits", "more.0"]
    assert roles(program) == {
        "embed.weight": ("", "head.weight"),
        "first": ("",),
        "twin": ("frozen",),
        "turned": ("",),
        "shift": ("buffer",),
        "unsaved": ("constant",),
    }
    program.save(tmp_path / "model.pir")
    assert pir_opt(path, "--generic", "-o", tmp_path / "model.mlir").status == 0
    others = [pir.from_torch(exported), pickle.loads(pickle.dumps(program))]
    for other in [*others, pir.load(tmp_path / "model.pir"), pir.load(tmp_path / "model.mlir")]:
        assert roles(other) == roles(program)
        assert_matches(run(other, INPUTS, 0)[0], array(eager(model)["logits"]))
    names = ["embed.weight", "first", "turned"]
    expected = torch.autograd.grad(eager(model)["logits"].sum(), [model.get_parameter(name) for name in names])
    assert_matches(run(pir.grad(program, wrt=names), INPUTS, 0), [*map(array, expected)])


def test_it_loads_without_pytorch_and_without_the_pickles(model, path, tmp_path):
    bare = rewritten(path, tmp_path / "bare.pt2", {"data/sample_inputs/model.pt": lambda data: b"no pickle"})
    code = "import sys; sys.modules['torch'] = None; from pir.cli.run import main; sys.exit(main(sys.argv[1:]))"
    arguments = [bare, "--input", "Tokens=3,1,19", "--input", "gain=0.5", "-O0", "--output", tmp_path / "out.npz"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, cwd=ROOT)
    assert_matches(np.load(tmp_path / "out.npz")["out0"], array(eager(model)["logits"]))


def test_it_compiles_to_a_file(model, path, tmp_path):
    from pir.cli.compile import main

    assert main([str(path), "-o", str(tmp_path / "model.pirc"), "--threads", "1"]) == 0
    assert_matches(pir.load_executable(tmp_path / "model.pirc").run(INPUTS)[0], array(eager(model)["logits"]))


def test_one_message_lists_every_missing_op(tmp_path):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.digamma(), lambda x: torch.special.airy_ai(x), (x,)), x.i0()

    torch.export.save(export(function, randn(2)), tmp_path / "odd.pt2")
    with pytest.raises(UnsupportedError, match="aten.digamma, aten.i0, aten.special_airy_ai") as caught:
        pir.load(tmp_path / "odd.pt2")
    assert [port.shape for port in caught.value.inputs] == [(2,)]
    result = pir_run(tmp_path / "odd.pt2")
    assert result.status == 1 and "aten.digamma" in result.err


def replacing(old, new):
    def change(data):
        assert old.encode() in data
        return data.replace(old.encode(), new.encode(), 1)

    return change


@pytest.mark.parametrize(
    ("entry", "change", "message"),
    [
        (CONFIG, replacing('"use_pickle": false', '"use_pickle": true'), r"pickled: '.*' \(data/weights/weight_"),
        (CONFIG, lambda data: data[:50], f"{CONFIG}' is damaged"),
        (CONFIG, replacing('"storage_offset": {"as_int": 0}', '"storage_offset": {"as_int": 999}'), "too few for"),
        (CONFIG, replacing('"dtype": 7', '"dtype": 29'), "no float8 tensors"),
        ("data/weights/weight_0", lambda data: data[:-1], "'data/weights/weight_0' has .* bytes, too few"),
        ("data/weights/weight_0", lambda data: b"", "'data/weights/weight_0' has 0 bytes"),
        ("data/weights/weight_1", lambda data: None, "no entry 'data/weights/weight_1'"),
        (MODEL, lambda data: None, "no entry 'models/model.json'"),
        (MODEL, lambda data: b"[" * 100_000, f"{MODEL}' is damaged"),
        (MODEL, replacing('"major": 8', '"major": 9'), "schema version 9"),
        (MODEL, replacing('"name": "indices"', '"name": "indices"}, {"name": "x"'), "'arg' is missing"),
        (MODEL, replacing("aten.matmul.default", "aten.relu.default"), "aten.relu with other"),
        ("byteorder", lambda data: b"big", "little-endian"),
    ],
)
def test_refusals_name_the_cause(path, tmp_path, entry, change, message):
    with pytest.raises(LoadError, match=f"bad.pt2: .*{message}"):
        pir.load(rewritten(path, tmp_path / "bad.pt2", {entry: change}))


def test_damaged_bytes_and_other_kinds_of_file(model, path, tmp_path):
    data, bad = path.read_bytes(), tmp_path / "bad.pt2"
    at = data.index(array(model.embed.weight).tobytes())
    for content, message in [
        (data[: len(data) // 2], "damaged or cut short"),
        (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], r"'data/weights/weight_\d' is damaged"),
    ]:
        bad.write_bytes(content)
        with pytest.raises(LoadError, match=message):
            pir.load(bad)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    with pytest.raises(LoadError, match="a pickle .* torch.export.save"):
        pir.load(tmp_path / "state.pt")


def test_text_in_the_archive_is_not_evaluated(path, tmp_path):
    call = f"open({str(tmp_path / 'made')!r}, 'w')"

    def change(data):
        return json.dumps(json.loads(data.replace(b"Symbol(", f"{call} or Symbol(".encode())) | {"guards_code": [call]})

    assert run(pir.load(rewritten(path, tmp_path / "odd.pt2", {MODEL: change})), INPUTS, 0)[0].shape == (3, 20)
    assert not (tmp_path / "made").exists()


def test_json_of_any_form_loads_or_is_refused(path, tmp_path):
    def places(tree):
        for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
            yield tree, key
            yield from places(tree[key])

    def change(data):
        tree = json.loads(data)
        owner, key = rng.choice(list(places(tree)))
        owner[key] = rng.choice([None, -1, 0, 3, 2**70, 1.5, "x", "", [], {}, [1], True, {"as_int": 5}])
        return json.dumps(tree)

    rng, refused = random.Random(0), 0
    for entry in [MODEL] * 60 + [CONFIG] * 20:
        try:
            pir.load(rewritten(path, tmp_path / "bad.pt2", {entry: change}))
        except pir.PirError:
            refused += 1
    assert refused > 30
