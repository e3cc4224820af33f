"""The records through which the generated binding knows Python. Programs and the runtime know none of them."""

from __future__ import annotations

from ctypes import Structure, c_char, c_char_p, c_int32, c_int64, c_void_p, sizeof
from enum import IntEnum

_HEAD_BYTES = object.__basicsize__


class PyObject(Structure):
    """A Python float and a NumPy scalar have their number right after the head."""

    _fields_ = [("counts", c_char * (_HEAD_BYTES - sizeof(c_void_p))), ("type", c_void_p), ("number", c_char * 0)]


class NumPyArray(Structure):
    """Its layout is part of NumPy's stable C interface."""

    _fields_ = [
        ("head", c_char * _HEAD_BYTES),
        ("data", c_void_p),
        ("rank", c_int32),
        ("sizes", c_void_p),
        ("strides", c_void_p),
        ("base", c_void_p),
        ("dtype", c_void_p),
        ("flags", c_int32),
    ]


ROW_MAJOR, ROW_MAJOR_AND_ALIGNED, WRITABLE = 0x1, 0x101, 0x400
"""Flags of a `NumPyArray`."""


class PyMethodDef(Structure):
    _fields_ = [("name", c_char_p), ("function", c_void_p), ("flags", c_int32), ("doc", c_char_p)]


METH_FASTCALL, METH_KEYWORDS = 0x80, 0x02


class Known(Structure):
    """The objects and the functions that the binding needs, and cannot import by name."""

    _fields_ = [
        ("host", c_void_p),
        ("ndarray", c_void_p),
        ("dict", c_void_p),
        ("exception", c_void_p),
        ("int", c_void_p),
        ("float", c_void_p),
        ("bool", c_void_p),
        ("none", c_void_p),
        ("true", c_void_p),
        ("stop_iteration", c_void_p),
        ("address", c_void_p),  # the name of the attribute that has a pool's `Context`
        ("new_array", c_void_p),  # PyArray_NewFromDescr
        ("new_scalar", c_void_p),  # PyArray_Scalar
        ("item", c_void_p),  # numpy.generic.item
        ("set_base", c_void_p),  # PyArray_SetBaseObject
    ]


class PortTypes(Structure):
    """For one `PortRow`: its dtype, and the classes of NumPy's and of Python's numbers that have that dtype."""

    _fields_ = [("dtype", c_void_p), ("scalar", c_void_p), ("number", c_void_p)]


class Binding(Structure):
    """A program, as Python calls it."""

    _fields_ = [
        ("program", c_void_p),
        ("types", c_void_p),
        ("nesters", c_void_p),  # for each `SendRow`, what makes its item of a list of arrays
        ("callback", c_void_p),  # called with the pool and an `Event`
        ("threads", c_int64),
        ("checks_leaks", c_int64),
    ]


class Event(IntEnum):
    POLL = 0
    """Calling Python at all lets it raise KeyboardInterrupt."""
    OVERWRITING = 1
    FAILED = 2
    """The callback raises the error that the context describes."""
    CALL = 3
    """Of a Python function of the program's."""


class Caller(Structure):
    """What `Context.user` points at during a call."""

    _fields_ = [("binding", c_void_p), ("pool", c_void_p), ("thread_state", c_void_p)]


class Get(IntEnum):
    """How a `Check` finds its object."""

    ITSELF = 0
    IN_DICT = 1
    """`owner.get(key, absent)`, where the owner is an exact dict."""
    ITEM = 2
    ATTRIBUTE = 3
    CALL = 4
    """`key(owner)`."""
    VARIABLE = 5
    """The value of a context variable, which has a default."""
    GETTER = 6
    """What the C function at `key` gives for the owner: a borrowed reference, or null for None."""
    MEMBER = 7
    """The entry `key` of the first class in `owner.__mro__` that has one, or `absent`. The owner is a class."""


class Expect(IntEnum):
    """What a `Check` wants of it."""

    ANYTHING = 0
    SAME = 1
    """To be `expected`; or else, if there is a `test`, to make that give True."""
    SAME_AS_FOUND = 2
    TYPE = 3
    LENGTH = 4
    """To have the type `expected`, and the length `number`."""
    FLAGS = 5
    """To have all the flags in `number`. It is one of NumPy's arrays."""


class Form(IntEnum):
    """What is made of an output."""

    ARRAY = 0
    SCALAR = 1
    """NumPy's, of an output of rank 0."""
    NUMBER = 2
    """Python's."""
    NONE = 3
    INPUT = 4
    """With the number of an input added: the very array that the output has been written into."""


class Check(Structure):
    """Finds one object and tests it.

    What has been found is numbered: the tuple of the call's keywords, its arguments, and then the object of each check.
    """

    _fields_ = [
        ("get", c_int64),
        ("owner", c_void_p),
        ("found_owner", c_int64),  # if `owner` is null
        ("key", c_void_p),
        ("expect", c_int64),
        ("expected", c_void_p),
        ("test", c_void_p),
        ("number", c_int64),
        ("input", c_int64),  # the input of the program that it is, or -1
    ]


MOST_FOUND = 512
"""They are kept on the stack."""


class Shortcut(Structure):
    """A program that serves the calls which pass its checks."""

    _fields_ = [
        ("positions", c_int64),  # how many arguments the call has without a keyword, and with one
        ("keywords", c_int64),
        ("checks", c_void_p),
        ("check_count", c_int64),
        ("absent", c_void_p),
        ("binding", c_void_p),
        ("claim", c_void_p),  # gives an idle pool, or raises
        ("put_back", c_void_p),
        ("last_peak", c_void_p),
        ("forms", c_void_p),  # a word for each output, with its `Form`
        ("finish", c_void_p),  # makes the result of the list of outputs; null if that is the only output
    ]


class Shortcuts(Structure):
    _fields_ = [("rows", c_void_p), ("count", c_int64), ("otherwise", c_void_p)]
