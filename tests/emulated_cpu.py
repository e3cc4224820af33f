"""A pytest plugin that runs the kernels for AVX-512 or VNNI on a CPU that has only AVX2.

    PYTHONPATH=tests pytest -p emulated_cpu --emulate avx512vnni tests/executor/cpu

pir generates its code for the wider CPU. LLVM then splits the vectors, and plain IR stands in for each instruction that has
no narrower form. That checks pir's code, and not LLVM's for the real instructions. Other processes see the real CPU.
"""

import os
import re

from pir.executor.compile.cpu.llvm import objects
from pir.executor.runtime.cpu import host

AVX512 = {"avx512f", "avx512cd", "avx512dq", "avx512vl", "avx512bw"}
CPUS = {"avxvnni": {"avxvnni"}, "avx512": AVX512, "avx512vnni": AVX512 | {"avx512vnni", "avx512vbmi"}}
ON_HALVES = {"pmaddubs": "pmadd.ub.sw", "pmaddw": "pmadd.wd", "pshuf": "pshuf.b"}


def lanes_of(vector):
    count, element = re.fullmatch(r"<(\d+) x (\w+)>", vector).groups()
    return int(count), element


def picked(vector, value, lanes, second="poison"):
    indices = ", ".join(f"i32 {lane}" for lane in lanes)
    return f"shufflevector {vector} {value}, {vector} {second}, <{len(lanes)} x i32> <{indices}>"


def dot_products(result, operands):
    count = 4 * lanes_of(result)[0]
    narrow, wide = f"<{count} x i8>", f"<{count} x i32>"
    for i, widen in (1, "zext"), (2, "sext"):
        yield f"%bytes{i} = bitcast {operands[i]} %x{i} to {narrow}"
        yield f"%wide{i} = {widen} {narrow} %bytes{i} to {wide}"
    yield f"%products = mul {wide} %wide1, %wide2"
    total = "%x0"
    for i in range(4):
        yield f"%part{i} = {picked(wide, '%products', range(i, count, 4))}"
        yield f"%total{i} = add {result} {total}, %part{i}"
        total = f"%total{i}"
    yield f"ret {result} {total}"


def on_halves(name, result, operands):
    (count, element), (width, kind) = lanes_of(result), lanes_of(operands[0])
    half, part = f"<{count // 2} x {element}>", f"<{width // 2} x {kind}>"
    for h in range(2):
        for i in range(2):
            yield f"%x{i}.{h} = {picked(operands[i], f'%x{i}', range(h * width // 2, (h + 1) * width // 2))}"
        yield f"%half{h} = call {half} @llvm.x86.avx2.{name}({part} %x0.{h}, {part} %x1.{h})"
    yield f"%whole = {picked(half, '%half0', range(count), '%half1')}"
    yield f"ret {result} %whole"


def permutation(result):
    made = "poison"
    for i in range(16):
        yield f"%index{i} = extractelement {result} %x1, i32 {i}"
        yield f"%word{i} = extractelement {result} %x0, i32 %index{i}"
        yield f"%made{i} = insertelement {result} {made}, i32 %word{i}, i32 {i}"
        made = f"%made{i}"
    yield f"ret {result} {made}"


def compression(result):
    yield f"%memory = alloca {result}"
    yield f"store {result} %x1, ptr %memory"
    suffix = "v16f32" if "float" in result else "v16i32"
    yield f"call void @llvm.masked.compressstore.{suffix}({result} %x0, ptr %memory, <16 x i1> %x2)"
    yield f"%packed = load {result}, ptr %memory"
    yield f"ret {result} %packed"


def definition(declaration):
    result, name, operands = declaration[1], declaration[2], declaration[3].split(", ")
    match name.split(".")[0]:
        case "vpdpbusd":
            lines = dot_products(result, operands)
        case "permvar":
            lines = permutation(result)
        case "mask":
            lines = compression(result)
        case instruction:
            lines = on_halves(ON_HALVES[instruction], result, operands)
    parameters = ", ".join(f"{operand} %x{i}" for i, operand in enumerate(operands))
    return "\n".join([f"define internal {result} @emulated.{name}({parameters}) {{", *lines, "}"])


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=CPUS, default="avx512vnni")


def pytest_configure(config):
    added, real_features, really_compiled = CPUS[config.getoption("emulate")], host._x86_features, objects._compiled
    wider = set().union(*CPUS.values())

    def narrowed(job):
        if not any(f"+{name}" in job.features for name in added):
            return job
        text = re.sub(r"declare (<[^>]+>) @llvm\.x86\.avx512\.([\w.]+)\((.*)\)", definition, job.text)
        text = re.sub(r'call <[^>]+> asm sideeffect "", "=v,0"\((.*)\)', r"freeze \1", text)
        features = ",".join(name for name in job.features.split(",") if name[1:] not in wider)
        return job._replace(text=text.replace("@llvm.x86.avx512.", "@emulated."), features=features)

    def compiled(jobs):
        narrow = {job: narrowed(job) for job in jobs}
        codes = dict(really_compiled(list(dict.fromkeys(narrow.values()))))
        return [(job, codes[narrow[job]]) for job in jobs]

    os.environ["PIR_CACHE_DIR"] = str(config.cache.mkdir("emulated"))  # a real CPU must not find this code
    host._x86_features = lambda system: real_features(system) - wider | added
    host.is_early_zen = lambda: False
    host.host.cache_clear()
    objects._compiled = compiled
