"""pir.load on files as people really have them."""

import codecs
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import run

import pir
from pir.dialects.printer import print_module
from pir.dialects.program import Module
from pir.dialects.types import DTYPES
from pir.weights.storage import read_weights, write_weights

TEXT = """// Größe
pir.program version 1 (%größe: tensor<f32>) {
  %y = pir.add %größe, 1.0  // one more
  pir.return %y as "mehr €"
}
"""
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "two boms": codecs.BOM_UTF8 + TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace("  ", "\t").encode(),
    "no-break spaces": TEXT.replace("  ", "\xa0").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "dos end mark": TEXT.encode() + b"\x1a",
    "cp1252": TEXT.encode("cp1252"),
    **{
        f"{encoding}{' bom' * len(mark)}": (mark + TEXT.replace("\n", "\r\n")).encode(encoding)
        for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        for mark in ("", "\ufeff")
    },
}


def message(path):
    with pytest.raises(pir.PirError) as caught:
        pir.load(path)
    return str(caught.value)


@pytest.mark.parametrize("how", SAVED)
def test_text_as_people_save_it(how, tmp_path):
    (tmp_path / "clean.pir").write_bytes(TEXT.encode())
    (tmp_path / "Mein Modell ü.PIR").write_bytes(SAVED[how])
    clean, saved = pir.load(tmp_path / "clean.pir"), pir.load(str(tmp_path / "Mein Modell ü.PIR"))
    assert print_module(Module.view(saved)) == print_module(Module.view(clean))
    assert saved._op.end.place.line == 4 and run(saved, {"größe": 1}, level=0) == [2]


@pytest.mark.parametrize("suffix", [".pir", ".onnx", ".json"])
def test_files_that_are_not_programs(suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    assert message(path) == f"{path}: no such file"
    path.touch()
    assert "the file is empty" in message(path)
    assert f"did you mean 'model{suffix}'?" in message(tmp_path / f"modle{suffix}")
    path.write_bytes(LFS)
    assert "Git LFS pointer" in message(path)
    path.unlink()
    path.mkdir()
    assert "folder" in message(path)


@pytest.mark.parametrize(
    ("name", "data"),
    [("m.pirc", b"x"), ("m.PIRC", b""), *((f"m{s}", b"\x89PIRC\r\n") for s in (".pir", ".onnx", ".json", ""))],
)
def test_a_compiled_file_is_refused(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert "holds machine code" in message(tmp_path / name) and "pir.load_executable" in message(tmp_path / name)


def test_other_kinds(tmp_path):
    for name, words in {"m.txt": "unknown suffix '.txt'", "m": "no suffix", "m.pdiparams": "weights alone"}.items():
        (tmp_path / name).write_bytes(b"x")
        assert words in message(tmp_path / name)
    (tmp_path / "m.pir").write_bytes(b"\x08\x07\x12\x00\xff\x01")
    assert "a binary file" in message(tmp_path / "m.pir")
    assert "m.pir'?" in message(tmp_path)
    for source in (None, b"m.pir", "", "a\0b", TEXT, "x" * 5000):
        assert "file" in message(source)


@pytest.fixture
def weighted(tmp_path):
    text = 'pir.program version 1 () {\n  %w = pir.weight {key = "w"} : tensor<500x500xf32>\n  pir.return %w\n}'
    (tmp_path / "m.pir").write_text(text)
    return tmp_path / "m.pir", tmp_path / "m.safetensors"


def test_weights_that_do_not_fit(weighted):
    program, weights = weighted
    assert f"{weights} is missing" in message(program)
    save_file({"v": np.ones(1)}, weights)
    assert "it has no weight 'w'" in message(program)
    save_file({"w": np.ones((500, 500))}, weights)
    assert "is a tensor<500x500xf64>, not a tensor<500x500xf32>" in message(program)
    save_file({"w": np.ones(1, ml_dtypes.float8_e4m3fn)}, weights)
    assert "has dtype F8_E4M3" in message(program)
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "truncated" in message(program)
    weights.write_bytes(LFS)
    assert "Git LFS pointer" in message(program)


def test_weights_are_held_once(weighted):
    program, weights = weighted
    array = np.ones((500, 500), np.float32)
    save_file({"w": array, "unused": array}, weights)
    pir.load(program)
    tracemalloc.start()
    try:
        pir.compile(pir.load(program), opt_level=0)
        assert array.nbytes <= tracemalloc.get_traced_memory()[1] < 1.2 * array.nbytes
    finally:
        tracemalloc.stop()


def test_weights_round_trip(tmp_path):
    rng, weights = np.random.default_rng(0), {}
    for name, dtype in DTYPES.items():
        data = rng.integers(0, 2 if name == "i1" else 256, (4, 48), np.uint8).view(dtype)
        weights |= {name: data, f"{name}/转置": data.T, f"{name} 0-d": data[0, 0, ...], f"{name}.empty": data[:0]}
    write_weights(tmp_path / "w.safetensors", weights)

    def facts(arrays):
        return {key: (array.dtype, array.shape, array.tobytes()) for key, array in arrays.items()}

    assert facts(read_weights(tmp_path / "w.safetensors")) == facts(weights)
    with pytest.raises(pir.PirError, match="cannot hold a weight named"):
        write_weights(tmp_path / "w.safetensors", {"__metadata__": np.ones(1)})


def test_fuzzed_weights_raise_only_our_errors(tmp_path):
    path, rng, refused = tmp_path / "w.safetensors", random.Random(0), 0
    write_weights(path, {"a": np.ones((2, 3), "f"), "b": np.ones(0, bool), "c": np.array(7)})
    good = path.read_bytes()
    for _ in range(600):
        data = bytearray(good)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.choice(b'0123456789-,"[]{}FIU \0\xff')
        path.write_bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        try:
            read_weights(path)
        except pir.PirError:
            refused += 1
    assert 300 < refused < 600


def save_scaling(path, factor, **options):
    """An ONNX model that multiplies by `factor`."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> f (float[1] x) => (float[100] y) { y = Mul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(100, factor, "float32"), "w"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)


def factor_of(path):
    return run(pir.load(path), {"x": np.ones(1, "float32")}, level=0)[0][0]


@pytest.mark.parametrize(
    "names",
    [
        ["model.onnx"],
        ["model.onnx", "model_q4.onnx", "onnx/model.onnx"],
        ["onnx/model.onnx", "onnx/model_fp16.onnx"],
        ["voice.ONNX"],
        ["onnx/model_q4.onnx"],
    ],
)
def test_a_hub_folder_gives_its_main_model(names, tmp_path):
    for number, name in enumerate(names):
        save_scaling(tmp_path / name, number + 2, format="protobuf")
    (tmp_path / "config.json").write_text("{}")
    assert factor_of(tmp_path) == 2
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    assert factor_of(tmp_path) == 2


def test_a_snapshot_in_the_hub_cache_is_made_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    save_scaling(blobs / "model.onnx", 3, save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    (snapshot / "onnx").mkdir(parents=True)
    for name, blob in {"model.onnx": "1f", "model.onnx_data": "2e"}.items():
        (blobs / name).rename(blobs / blob)
        (snapshot / "onnx" / name).symlink_to(f"../../../blobs/{blob}")
    assert factor_of(snapshot) == 3
    assert f"did you mean {str(snapshot / 'onnx' / 'model.onnx')!r}" in message(tmp_path)
    (blobs / "1f").unlink()
    assert "model.onnx" in message(snapshot)


def test_a_folder_of_several_models_names_them(tmp_path):
    for name in ("onnx/encoder_model.onnx", "onnx/decoder_model.onnx"):
        save_scaling(tmp_path / name, 1)
    assert "name one of them: 'onnx/decoder_model.onnx', 'onnx/encoder_model.onnx'" in message(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "model-Q4_K_M.gguf"])
def test_weights_alone_point_to_load_weights(name, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "no program in it" in message(tmp_path)
    (tmp_path / name).write_bytes(b"x")
    assert name in message(tmp_path) and "pir.load_weights" in message(tmp_path)
    (tmp_path / "blob").write_bytes(b"GGUF\3\0\0\0")
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    for file in (name, "blob", "model.safetensors.index.json"):
        assert "pir.load_weights" in message(tmp_path / file)
