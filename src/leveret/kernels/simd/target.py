"""The instruction set that Numba compiles for.

NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select a target with fewer features than the host.
"""

import platform
from functools import cache

from numba.core import codegen, config

_AVX2 = "avx2 fma f16c bmi bmi2 lzcnt popcnt"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# One target for each lowering.
_X86_TARGETS = [f"{_AVX512} avx512vnni avx512vbmi", f"{_AVX512} avx512vnni", _AVX512]
_X86_TARGETS += [f"{_AVX2} avxvnni", _AVX2]
_ARM_TARGETS = ["neon dotprod", "neon"]
_LOWERING_FEATURES = "avx2", "f16c", "avx512bw", "avx512vnni", "avx512vbmi", "neon", "dotprod"


@cache
def has_feature(feature: str) -> bool:
    """Return True if the target has an LLVM feature, such as "avx2"."""
    override = config.CPU_FEATURES
    features = codegen.get_host_cpu_features() if override is None else override
    return f"+{feature}" in features.split(",")


def get_instruction_set() -> str:
    """Return the name of the lowering in use."""
    if has_feature("avx512bw"):
        return "avx512-vnni" if has_feature("avx512vnni") else "avx512"
    if has_feature("avx2"):
        return "avx2-vnni" if has_feature("avxvnni") else "avx2"
    if has_feature("neon"):
        return "neon-dotprod" if has_feature("dotprod") else "neon"
    return "plain"


def list_portable_targets() -> list[tuple[str, str]]:
    """Return the NUMBA_CPU_NAME and NUMBA_CPU_FEATURES of each lowering for this architecture."""
    machine = platform.machine().lower()
    name, targets = ("x86-64", _X86_TARGETS) if machine in ("x86_64", "amd64") else ("generic", [])
    targets = _ARM_TARGETS if machine in ("aarch64", "arm64") else targets
    return [(name, ",".join(f"+{feature}" for feature in target.split())) for target in targets]


@cache
def find_portable_target() -> tuple[str, str] | None:
    """Return the portable target whose kernels this one can run, and mix with its own."""
    # Kernels share constants and layouts that depend on these features.
    relevant = [*_LOWERING_FEATURES, *["avxvnni"] * (not has_feature("avx512bw"))]
    required = set(filter(has_feature, relevant))
    for name, text in list_portable_targets():
        features = set(text.replace("+", "").split(","))
        if required <= features and all(map(has_feature, features)):
            return name, text
    return None
