"""The records of C as a host: those in a library's header, its own, and the tables that describe its program."""

from __future__ import annotations

from ctypes import Structure, c_char, c_double, c_int32, c_int64, c_uint8, c_uint16, c_void_p, sizeof
from enum import IntEnum
from typing import NamedTuple

from pir.base.dtypes import TABLE
from pir.executor.abi import Host, Program
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import

# In the header


class Status(IntEnum):
    OK = 0
    DONE = 1
    LOAD_ERROR = 2
    INPUT_ERROR = 3
    RUN_ERROR = 4
    MEMORY_ERROR = 5
    TIMEOUT_ERROR = 6
    CANCELLED = 7
    LEAK_ERROR = 8


class Member(NamedTuple):
    name: str
    kind: type
    declaration: str
    """In C, with `{}` for the name."""
    meaning: str


OPTIONS = (
    Member("size", c_int64, "size_t {}", "The size of this struct."),
    Member("threads", c_int32, "int {}", "The most that one run uses."),
    Member("memory_limit", c_int64, "size_t {}", "In bytes, for each runner. (size_t)-1 is no limit."),
    Member("timeout", c_double, "double {}", "In seconds, for each run or stream."),
    Member("weights", c_void_p, "const char *{}", "The path of the weights' file, in UTF-8 on Windows."),
    Member("check_leaks", c_int32, "int {}", "Whether a run fails if a buffer outlives it."),
    Member("allocate", c_void_p, "void *(*{})(size_t)", "In place of malloc. Give both of these, or neither."),
    Member("free", c_void_p, "void (*{})(void *)", "In place of free."),
)


class OpenOptions(Structure):
    _fields_ = [(member.name, member.kind) for member in OPTIONS]


class DLTensor(Structure):
    """DLPack's, with its device and its dtype spelled out."""

    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_int64),
    ]


DL_CPU = 1
DL_CODES = {row.name.rstrip("0123456789"): row.dlpack for row in sorted(TABLE.values(), key=lambda row: row.dlpack)}
"""DLPack's code for each kind of dtype, by the start of its name in NumPy."""


# The library's own


class Text(Structure):
    """A C string that is being written. What does not fit is left off."""

    _fields_ = [("data", c_void_p), ("length", c_int64), ("room", c_int64)]


class Model(Structure):
    _fields_ = [
        ("references", c_int64),  # the caller's, and one for each runner
        ("threads", c_int64),
        ("limit", c_int64),
        ("nanoseconds", c_int64),
        ("checks_leaks", c_int64),
        ("weights", c_void_p),
        ("host", Host),
        ("program", Program),
        ("literals", c_void_p * 0),
    ]


class Phase(IntEnum):
    IDLE = 0
    STREAMING = 1
    ENDED = 2
    """A stream has finished, and its outputs are held."""


class Runner(Structure):
    """What its pointers lead to follows it, in the same allocation."""

    _fields_ = [
        ("model", c_void_p),
        ("context", c_void_p),
        ("phase", c_int64),
        ("blocks", c_void_p),  # the headers of the blocks to which the runner has a reference
        ("held", c_int64),  # how many there are
        ("lent", c_int64),  # the first so many are earlier outputs, which this run has as inputs
        ("states", c_void_p),
        ("shapes", c_void_p),  # the sizes and the strides that the caller is shown
        ("message", Text),
    ]


class State(Structure):
    """The value of an assigned weight, outside the pool. Both are null until a run has assigned it."""

    _fields_ = [("allocation", c_void_p), ("data", c_void_p)]


# The description of the program. It has no addresses: a table or a text is given by its distance from the start.

HOLE = 0xFF
"""In a template, this byte stands for a number. The next says which, from 1. No UTF-8 text has it."""
FILE = 0xFE
"""And this one for `Description.file`."""
WEIGHTS_MAGIC = b"\x89PIRW\r\n\x1a"
WEIGHTS_SUFFIX = ".weights"


class WeightsHead(Structure):
    """The start of the weights' file."""

    _fields_ = [("magic", c_uint8 * len(WEIGHTS_MAGIC)), ("digest", c_uint8 * 16)]


class Description(Structure):
    _fields_ = [
        ("program", Program),  # its `ports` and `sends` are distances
        ("signature", c_int64),
        ("streams", c_int64),
        ("inputs", c_int64),  # these three count what the caller sees
        ("outputs", c_int64),
        ("item_parts", c_int64),
        ("tensors", c_int64),  # a `TensorRow` for each `PortRow`
        ("changing", c_int64),  # a `WeightRow` for each weight that enters as an input
        ("literals", c_int64),  # where in the weights each is
        ("literal_count", c_int64),
        ("sites", c_int64),  # a `SiteRow` for each, after one for no site
        ("origins", c_int64),  # a template for each
        ("file", c_int64),  # the path that most places have
        ("features", c_int64),
        ("feature_count", c_int64),
        ("shape_words", c_int64),
        ("message_bytes", c_int64),
        ("threads", c_int64),  # the defaults; 0 is the cores that the process may use
        ("limit", c_int64),
        ("checks_leaks", c_int64),
        ("weights_bytes", c_int64),  # of their file; 0 if they are in the library
        ("weights_name", c_int64),
        ("metadata", c_int64),  # where in the weights it is
        ("files", c_int64),
        ("file_count", c_int64),
        ("weights_head", WeightsHead),
    ]


class TensorRow(Structure):
    _fields_ = [
        ("code", c_int64),
        ("shape", c_int64),  # its first word in `Runner.shapes`
        ("name", c_int64),  # quoted; for an output that is written in place, its input's
        ("takes", c_int64),  # the shape of an input or of a part of a reply, as text
        ("clashes", c_int64),  # for each axis of an input, a template for two sizes of its name; or 0
    ]


class WeightRow(Structure):
    _fields_ = [("start", c_int64), ("sizes", c_int64), ("state", c_int64)]  # the number of its `State`, or -1


class FileRow(Structure):
    _fields_ = [("name", c_int64), ("start", c_int64), ("size", c_int64)]  # it lies among the weights


class SiteRow(Structure):
    """The templates that surround an error's message, and the template and the `Status` of the site's own check."""

    _fields_ = [("before", c_int32), ("after", c_int32), ("template", c_int32), ("status", c_int32)]


class FeatureRow(Structure):
    _fields_ = [(name, c_int64) for name in ("name", "leaf", "subleaf", "register", "bit", "saved_state")]


PATH_BYTES = 4096


class Failure(Structure):
    """Why a thread's last call without a runner has failed."""

    _fields_ = [("thread", c_int64), ("text", Text), ("room", c_char * (PATH_BYTES + 256))]


description = Import("pir_c_description", (), PTR)
embedded_weights = Import("pir_c_embedded_weights", (), PTR)


def described(f: Function) -> Fields:
    return description(f).record(Description)


def found_at(f: Function, distance: Int) -> Val:
    return description(f).at(distance, 1)


def row_of(table: Val, layout: type[Structure], number: Int) -> Fields:
    return table.at(number * sizeof(layout), 1).record(layout)


def described_row(f: Function, table: str, layout: type[Structure], number: Int) -> Fields:
    return row_of(found_at(f, getattr(described(f), table)), layout, number)
