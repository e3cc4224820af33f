"""What `run` takes, and what it gives back."""

import itertools
import types
import weakref

import numpy as np
import pytest
from support import assert_matches, checked, to_host

import pir
from pir.errors import InputError


def affine():
    b = pir.Builder()
    x, y = b.input("pixels", "float32", ["n", 3]), b.input("offset", "float32", ["n"])
    return b.build(x * 2 + y[:, None], x @ x.T)


X, Y = np.arange(12, dtype=np.float32).reshape(4, 3), np.float32([1, 2, 3, 4])
EXPECTED = [X * 2 + Y[:, None], X @ X.T]


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


LAYOUTS = [
    read_only,
    unaligned,
    np.asfortranarray,
    np.ndarray.tolist,
    list,
    memoryview,
    OnlyDLPack,
    np.ma.asarray,
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: x[::-1].copy()[::-1],
    lambda x: x.astype(">f4"),
]


def test_every_layout_gives_the_same_result(level, device):
    exe = checked(affine(), level, device)
    for layout in LAYOUTS:
        inputs = {"pixels": layout(X.copy()), "offset": layout(Y.copy())}
        assert_matches(exe.run(types.MappingProxyType(inputs)), EXPECTED)
    ones = np.broadcast_to(np.float32(1), (4, 3))
    assert_matches(exe.run({"pixels": ones, "offset": Y})[0], ones * 2 + Y[:, None])


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_dlpack_needs_no_copy(library):
    asarray = OnlyDLPack if library == "numpy" else pytest.importorskip(library).asarray
    b = pir.Builder()
    exe = checked(b.build(b.input("x", "float32", [None]).sum()))
    x = asarray(np.ones(100_000, np.float32))
    if library == "jax.numpy":  # where there is a GPU, JAX starts there
        x = x.to_device(pytest.importorskip("jax").devices("cpu")[0])
    assert exe.run({"x": x.requires_grad_() if library == "torch" else x}) == [100_000]
    assert exe.memory_stats().peak_bytes < 100_000


def test_scalars():
    b = pir.Builder()
    dtypes = {"f": "float16", "i": "uint8", "b": "bool"}
    exe = checked(b.build(*(b.input(name, dtype) for name, dtype in dtypes.items())), 0)
    assert_matches(exe.run({"f": 3, "i": 255, "b": True}), [np.float16(3), np.uint8(255), np.True_])
    assert all(type(x) is np.ndarray for x in exe.run({"f": np.float16(1), "i": np.uint8(1), "b": np.True_}))
    for name, value in [("f", 1e9), ("f", 1j), ("i", 256), ("i", -1), ("i", 0.5), ("i", np.nan), ("b", 2), ("i", "1")]:
        with pytest.raises(pir.PirError, match=f"input '{name}'"):
            exe.run({"f": 1, "i": 1, "b": 1, name: value})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"pixels": X}, "input 'offset' (float32 [n]) is missing"),
        ({"pixles": X, "offset": Y}, "did you mean 'pixels'?"),
        ({"pixels": X, "offset": Y, 3: 1}, "there is no input 3"),
        ([X, Y], "inputs go by name"),
        (X, "inputs go by name"),
        ({"pixels": X.astype("d"), "offset": Y}, "input 'pixels' has dtype float64"),
        ({"pixels": X.T, "offset": Y}, "input 'pixels' has shape [3, 4], but the program takes [n, 3]"),
        ({"pixels": X[0], "offset": Y}, "input 'pixels' has shape [3]"),
        ({"pixels": X, "offset": Y[:2]}, "dimension 'n' is 2 in input 'offset', but 4 in input 'pixels'"),
        ({"pixels": [[1, 2, 3], [4]], "offset": Y}, "input 'pixels'"),
        ({"pixels": None, "offset": Y}, "input 'pixels'"),
        ({"pixels": X.astype(object), "offset": Y}, "input 'pixels'"),
        ({"pixels": np.asfortranarray(X), "offset": {1}}, "input 'offset'"),
    ],
)
def test_a_bad_input_is_named(inputs, message):
    exe = checked(affine(), 0)
    with pytest.raises(pir.PirError) as caught:
        exe.run(inputs)
    assert message in str(caught.value) and exe.memory_stats().live_bytes == 0
    assert_matches(exe.run({"pixels": X, "offset": Y}), EXPECTED)


@pytest.mark.parametrize("size", [3, 5000])
def test_outputs_are_the_callers_alone(size, level, device):
    b = pir.Builder()
    x, items = b.input("x", "float32", [None]), b.input("items", "float32", [None], is_array=True)
    y, w = x + 1, b.weight("w", np.ones(size, np.float32))
    looped = b.while_(lambda v: v.sum() < 0, lambda v: v + 1, x)
    program = b.build(x, x, y, y, y[::-1], y[1:], w, b.zeros(size), looped, items[0], b.append(items, y))
    exe, given = checked(program, level, device), np.ones(size, np.float32)

    def tensors():
        *plain, sequence = exe.run({"x": given, "items": [given, given]})
        return [*plain, *sequence]

    first = tensors()
    expected = [array.copy() for array in to_host(first)]
    for index, array in enumerate(first):
        array[...] = -index
    second = tensors()
    exe.try_shrink_memory()
    assert_matches(second, expected)
    assert (given == 1).all() and all((array == -index).all() for index, array in enumerate(to_host(first)))
    if device == "cpu":
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([given, *first, *second], 2))


def test_inputs_are_not_kept(level):
    exe, x = checked(affine(), level), X.copy()
    alive = weakref.ref(x)
    exe.run({"pixels": x, "offset": Y})
    del x
    assert alive() is None


def test_a_mask_is_never_dropped():
    b = pir.Builder()
    exe = pir.compile(b.build(b.input("x", "float64", [None, 2]).sum() + b.weight("w", np.ones(2))))
    state, row = pir.State({"s": np.ones(2)}), np.ma.array([1.0, 2.0], mask=[False, True])
    uses = [
        lambda: exe.run({"x": row[None]}),
        lambda: exe.run({"x": [row, row]}),
        lambda: exe.run({"x": [[1.0, np.ma.masked]]}),
        lambda: exe.weights.update({"w": row}),
        lambda: state.update({"s": row}),
        lambda: pir.State({"s": row}),
    ]
    for use in uses:
        with pytest.raises(InputError, match="masked elements"):
            use()
    assert_matches(exe.run({"x": np.ma.array([[1.0, 2.0]])}), [np.array([4.0, 4.0])])
