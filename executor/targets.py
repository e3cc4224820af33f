"""The systems and the CPUs that code is generated for."""

from __future__ import annotations

from typing import NamedTuple

EAX, EBX, ECX = 0, 1, 2
"""Three of the four words that x86's CPUID instruction gives."""
SAVES_AVX, SAVES_AVX512 = 0x06, 0xE6
"""The bits that XGETBV shows where the system saves those registers."""


class Feature(NamedTuple):
    """An instruction set beyond the base of its architecture, and the bit that tells whether a CPU has it."""

    machine: str
    bit: int
    leaf: int = 0
    register: int = 0
    saved_state: int = 0
    needs: tuple[str, ...] = ()
    subleaf: int = 0
    """CPUID gives zeros for a subleaf of leaf 7 that the CPU does not have."""


FEATURES = {
    "sse3": Feature("x86_64", 0, 1, ECX),
    "ssse3": Feature("x86_64", 9, 1, ECX, needs=("sse3",)),
    "sse4.1": Feature("x86_64", 19, 1, ECX, needs=("ssse3",)),
    "sse4.2": Feature("x86_64", 20, 1, ECX, needs=("sse4.1",)),
    "popcnt": Feature("x86_64", 23, 1, ECX),
    "bmi": Feature("x86_64", 3, 7, EBX),
    "bmi2": Feature("x86_64", 8, 7, EBX),
    "lzcnt": Feature("x86_64", 5, 0x80000001, ECX),
    "avx": Feature("x86_64", 28, 1, ECX, SAVES_AVX, ("sse4.2",)),
    "f16c": Feature("x86_64", 29, 1, ECX, SAVES_AVX, ("avx",)),
    "fma": Feature("x86_64", 12, 1, ECX, SAVES_AVX, ("avx",)),
    "avx2": Feature("x86_64", 5, 7, EBX, SAVES_AVX, ("avx",)),
    "avxvnni": Feature("x86_64", 4, 7, EAX, SAVES_AVX, ("avx2",), subleaf=1),
    "avx512f": Feature("x86_64", 16, 7, EBX, SAVES_AVX512, ("avx2", "f16c", "fma")),
    "avx512cd": Feature("x86_64", 28, 7, EBX, SAVES_AVX512, ("avx512f",)),
    "avx512dq": Feature("x86_64", 17, 7, EBX, SAVES_AVX512, ("avx512f",)),
    "avx512vl": Feature("x86_64", 31, 7, EBX, SAVES_AVX512, ("avx512f",)),
    "avx512bw": Feature("x86_64", 30, 7, EBX, SAVES_AVX512, ("avx512f",)),
    "avx512vbmi": Feature("x86_64", 1, 7, ECX, SAVES_AVX512, ("avx512bw",)),
    "avx512vnni": Feature("x86_64", 11, 7, ECX, SAVES_AVX512, ("avx512f",)),
    "dotprod": Feature("aarch64", 20),  # of Linux's AT_HWCAP. Every Mac with an Arm CPU has it.
}
"""All that code may use, by LLVM's names. Each comes after those that it needs."""
AT_HWCAP = 16

XGETBV = bytes.fromhex("31c9 0f01d0 c3")
"""x86 code for `uint32 xgetbv(void)`. It may be called if bit `HAS_XGETBV` of ECX is set in leaf 1."""
HAS_XGETBV = 27


def cpuid_code(system: str) -> bytes:
    """x86 code for `void cpuid(uint32 words[4])`, which reads the leaf from the first word and the subleaf from the third.

    It is given as bytes because it must run without LLVM, and LLVM has an assembler only for the machine that it is on.
    """
    pointer_to_r8 = "4989c8" if system == "windows" else "4989f8"
    load, store = "418b00 418b4808", "418900 41895804 41894808 4189500c"
    return bytes.fromhex(f"{pointer_to_r8} 53 {load} 0fa2 {store} 5b c3")


_TRIPLES = {
    ("linux", "x86_64"): ("x86_64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"),
    ("linux", "aarch64"): ("aarch64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"),
    ("windows", "x86_64"): ("x86_64-pc-windows-msvc-elf", "x86_64-w64-windows-gnu"),
    ("macos", "x86_64"): ("x86_64-unknown-none-elf", "x86_64-apple-macosx11.0"),
    ("macos", "aarch64"): ("aarch64-unknown-none-elf", "arm64-apple-macosx11.0"),
}
"""LLVM's names for each platform: for pir's own loader, which reads ELF everywhere, and for the system's linker."""
PLATFORMS = tuple(_TRIPLES)


class CpuTarget(NamedTuple):
    """All that machine code assumes."""

    system: str
    machine: str
    features: frozenset[str] = frozenset()

    def triple(self, for_linker: bool) -> str:
        return _TRIPLES[self.system, self.machine][for_linker]

    @property
    def llvm_features(self) -> str:
        names = sorted(self.features)
        if (self.system, self.machine) == ("macos", "aarch64"):
            names.append("reserve-x18")  # the system may change that register at any time
        return ",".join(f"+{name}" for name in names)

    @property
    def baseline(self) -> CpuTarget:
        """The same, for any CPU of the architecture. The runtime is compiled for it."""
        return self._replace(features=frozenset())

    @property
    def is_x86(self) -> bool:
        return self.machine == "x86_64"

    @property
    def vector_bytes(self) -> int:
        if "avx512f" in self.features:
            return 64
        return 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or not self.is_x86

    def shortfall(self, here: CpuTarget) -> str:
        """Why code that was made for this target cannot run `here`; "" if it can."""
        if self.baseline != here.baseline:
            return "it was compiled for another kind of system"
        if missing := self.features - here.features:
            return f"this CPU lacks {', '.join(sorted(missing))}"
        return ""
