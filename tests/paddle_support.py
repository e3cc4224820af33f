"""Writes small Paddle exports by hand, so that the importer can be tested without Paddle."""

import json
import math
import struct

import numpy as np

ELEMENTS = {"bool": ("bool", 0), "int32": ("i32", 2), "int64": ("i64", 3), "float16": ("f16", 4)}
ELEMENTS |= {"float32": ("f32", 5), "float64": ("f64", 6), "uint8": ("ui8", 20), "bfloat16": ("bf16", 22)}
VECTOR = {"#": "0.t_vec", "D": []}


def tensor(shape, dtype="float32", kind="0.t_dtensor"):
    return {"#": kind, "D": [{"#": f"0.t_{ELEMENTS[str(dtype)][0]}"}, list(shape), "NCHW", [], 0]}


def array(shape, dtype="float32"):
    return tensor(shape, dtype, "1.t_dense_tensor_array")


def attribute(value):
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return {"#": "0.a_array", "D": [attribute(item) for item in value]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"#": "0.a_f64", "VD": "NaN" if math.isnan(value) else "INF" if value > 0 else "-INF"}
    return {"#": {bool: "0.a_bool", int: "0.a_i64", float: "0.a_f64", str: "0.a_str"}[type(value)], "D": value}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def record(values):
    description = b"\x08" + varint(ELEMENTS[str(values.dtype)][1]) + b"".join(b"\x10" + varint(n) for n in values.shape)
    return struct.pack("<IQIi", 0, 0, 0, len(description)) + description + values.tobytes()


class Export:
    """Values are ids."""

    def __init__(self):
        self.ops, self.weights, self.feeds, self.count, self.columns = [], {}, {}, 0, 0

    def fresh(self):
        self.count += 1
        return self.count

    def op(self, code, /, *operands, gives=None, regions=None, **attributes):
        """`gives` is the declared type of the result, or a list of them for a list of results."""
        types = gives if isinstance(gives, list) else [gives or tensor([])]
        results = [{"%": self.fresh(), "TT": type_} for type_ in types]
        listed = [{"N": key, "AT": attribute(value)} for key, value in attributes.items()]
        op = {"#": code if "." in code else f"1.{code}", "I": [{"%": n} for n in operands], "O": results, "A": listed}
        self.ops.append(op | ({"regions": regions} if regions else {}))
        return [result["%"] for result in results] if isinstance(gives, list) else results[0]["%"]

    def input(self, name, values, shape=None):
        self.feeds[name] = values = np.asarray(values)
        return self.op("data", gives=tensor(values.shape if shape is None else shape, values.dtype), name=name)

    def weight(self, name, values, persistable=True):
        if persistable:
            self.weights[name] = values
        result = {"%": self.fresh(), "TT": tensor(values.shape, values.dtype)}
        self.ops.append({"#": "p", "A": [0, 1, 1, name], "O": result, "OA": [int(persistable), 0, 1]})
        return result["%"]

    def full(self, value, shape=(1,), dtype="float32", declared=None):
        gives = tensor(shape if declared is None else declared, dtype)
        return self.op("full", gives=gives, shape=list(shape), value=float(value), dtype=dtype)

    def ints(self, *values):
        return self.op("full_int_array", gives=tensor([len(values)], "int64"), value=list(values), dtype="int64")

    def region(self, types, build):
        outer, self.ops = self.ops, []
        arguments = [-self.fresh() for _ in types]
        self.op("2.yield", *build(*arguments), gives=[])
        block = {"args": [{"#": n, "TT": t} for n, t in zip(arguments, types, strict=True)], "ops": self.ops}
        self.ops = outer
        return {"blocks": [block]}

    def if_(self, condition, types, then, otherwise):
        return self.op("if", condition, gives=types, regions=[self.region([], then), self.region([], otherwise)])

    def while_(self, condition, initial, types, body):
        return self.op("while", condition, *initial, gives=types, regions=[self.region(types, body)])

    def fetch(self, *values):
        for value in values:
            self.op("fetch", value, name=f"out{self.columns}", col=self.columns)
            self.columns += 1

    def document(self, version=4):
        program = {"regions": [{"blocks": [{"args": [], "ops": self.ops}]}]}
        return {"base_code": {"magic": "pir", "trainable": True, "version": version}, "program": program}

    def save(self, folder, name="model", version=4):
        (folder / f"{name}.json").write_text(json.dumps(self.document(version)))
        if self.weights:
            records = (record(self.weights[key]) for key in sorted(self.weights))
            (folder / f"{name}.pdiparams").write_bytes(b"".join(records))
        return folder / f"{name}.json"
