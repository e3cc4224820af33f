"""`pir.load_weights`, on files that the `gguf` and `safetensors` packages write."""

import json
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import pir
from pir.errors import LoadError

gguf = pytest.importorskip("gguf")

TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL"]
PLAIN = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def random_blocks(name, rows=6, inputs=512):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return np.random.default_rng(0).integers(0, 256, (rows, inputs // block * size), np.uint8)


def write_gguf(path, tensors, **options):
    """A tensor whose name is a type's has that type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    writer.add_rope_freq_base(0.5)
    writer.add_add_bos_token(True)
    writer.add_token_list(["a", "é", ""])
    writer.add_token_types([1, 3, 1])
    for name, array in tensors.items():
        writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType.__members__.get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", TYPES)
def test_a_block_type_decodes_as_the_gguf_package_does_and_keeps_its_size(name, tmp_path):
    blocks = random_blocks(name)
    q = pir.load_weights(write_gguf(tmp_path / "m.gguf", {name: blocks}))[name]
    with np.errstate(all="ignore"):
        wanted = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
    assert (q.shape, q.dtype, q.nbytes) == ((6, 512), np.float32, blocks.nbytes)
    np.testing.assert_array_equal(np.asarray(q), wanted)
    np.testing.assert_array_equal(q[np.array([[5, 0], [-2, 5]])], wanted[[[5, 0], [-2, 5]]])


def test_plain_tensors_are_read_only_and_the_metadata_is_python_s_own(tmp_path):
    tensors = {"a": PLAIN, "b": PLAIN.astype(np.float16), "c": PLAIN.astype(np.int32)}
    weights = pir.load_weights(write_gguf(tmp_path / "m.gguf", tensors))
    assert list(weights) == ["a", "b", "c"]
    for name, wanted in tensors.items():
        np.testing.assert_array_equal(weights[name], wanted, strict=True)
        assert not weights[name].flags.writeable
    assert json.loads(json.dumps(weights.metadata)) == {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.rope.freq_base": 0.5,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.tokens": ["a", "é", ""],
        "tokenizer.ggml.token_type": [1, 3, 1],
    }
    with pytest.raises(KeyError, match="no weight named 'd'"):
        weights["d"]


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_loading_copies_no_tensor(suffix, tmp_path):
    path, tensors = tmp_path / f"m{suffix}", {"a": np.ones((1024, 1024), np.float32)}
    write_gguf(path, tensors) if suffix == ".gguf" else save_file(tensors, path)
    pir.load_weights(path)
    tracemalloc.start()
    weights = pir.load_weights(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights["a"].nbytes // 20


def test_a_split_gguf_model_loads_from_any_part_or_its_folder(tmp_path):
    write_gguf(tmp_path / "m.gguf", {name: PLAIN + i for i, name in enumerate("abcde")}, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for path in (*parts, tmp_path):
        weights = pir.load_weights(path)
        assert [weights[name][0, 0, 0] for name in weights] == [0, 1, 2, 3, 4]
        assert weights.metadata["llama.block_count"] == 2
    parts[1].unlink()
    with pytest.raises(LoadError, match="m-00002-of-00003.gguf.*part 2 of 3 is missing"):
        pir.load_weights(parts[0])


def test_sharded_safetensors_load_with_or_without_their_index(tmp_path):
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for name, shard in shards.items():
        save_file({name: PLAIN.astype(ml_dtypes.bfloat16)}, tmp_path / shard, {"format": "pt"})
    assert list(pir.load_weights(tmp_path)) == ["a", "b"]
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    for weights in (pir.load_weights(tmp_path), pir.load_weights(index)):
        np.testing.assert_array_equal(weights["b"], PLAIN.astype(ml_dtypes.bfloat16), strict=True)
        assert weights.metadata == {"format": "pt"}
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(LoadError, match="not a file in its folder"):
        pir.load_weights(index)


def test_another_type_is_refused_by_name_or_skipped(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"a": PLAIN, "Q3_K": random_blocks("Q3_K")})
    with pytest.raises(LoadError, match="has type Q3_K, which pir does not support"):
        pir.load_weights(path)
    assert list(pir.load_weights(path, skip_unsupported=True)) == ["a"]


def test_a_folder_must_have_one_model(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\x03\x04")
    with pytest.raises(LoadError, match="only pytorch_model.bin: a pickle"):
        pir.load_weights(tmp_path)
    for name in ("q4.gguf", "q8.gguf"):
        write_gguf(tmp_path / name, {"a": PLAIN})
    with pytest.raises(LoadError, match="several models.*q4.gguf, q8.gguf"):
        pir.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS"),
        (b"GGUF" + struct.pack(">I", 3) + bytes(16), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 62) + bytes(9), "key 1 of 1 runs past the end"),
        (b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 999, "nested more than"),
    ],
)
def test_a_file_that_is_not_weights_is_named_for_what_it_is(contents, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(contents)
    with pytest.raises(LoadError, match=f"m.gguf.*{message}"):
        pir.load_weights(tmp_path / "m.gguf")


@pytest.fixture(params=[".gguf", ".safetensors"])
def small_file(request, tmp_path):
    path = tmp_path / f"m{request.param}"
    if request.param == ".gguf":
        return write_gguf(path, {"Q4_0": random_blocks("Q4_0", 2, 32), "a": PLAIN})
    save_file({"a": PLAIN, "b": PLAIN.astype(np.int8)}, path)
    return path


def test_a_file_cut_anywhere_is_refused(small_file):
    whole = small_file.read_bytes()
    for length in range(len(whole)):
        (cut := small_file.with_stem(f"cut{length}")).write_bytes(whole[:length])
        with pytest.raises(LoadError, match=cut.name):
            pir.load_weights(cut)


def test_a_changed_byte_gives_a_load_error_or_tensors_that_can_be_read(small_file):
    whole, rng, refused = small_file.read_bytes(), np.random.default_rng(0), 0
    for index in range(len(whole)):
        changed = whole[:index] + bytes([rng.integers(256)]) + whole[index + 1 :]
        (path := small_file.with_stem(f"changed{index}")).write_bytes(changed)
        try:
            assert all(np.asarray(x).shape == x.shape for x in pir.load_weights(path).values())
        except LoadError:
            refused += 1
    assert 0 < refused < len(whole)
