"""Gather one cache line from each of 16 rows, and transpose their bytes for a fast scan.

Every step stays within 16-byte groups, where x86 (unpack) and NEON (zip) have one instruction.
"""

from typing import Any

from llvmlite import ir
from numba import types

from leveret.kernels.simd.emit import I8, I32, I64, primitive, shuffle
from leveret.kernels.simd.spans import Span, get_pointer
from leveret.kernels.simd.target import has_feature
from leveret.kernels.simd.vectors import LANES

TRANSPOSED_LINES = 12  # so the last word of each 16-byte group is free for other data
# A whole line at a time would need more registers than AVX2 or NEON has.
_CHUNK_BYTES = 64 if has_feature("avx512bw") else 32 if has_feature("avx2") else 16


def _emit_zip(builder: Any, left: Any, right: Any, size: int, half: int) -> Any:
    """Interleave elements of `size` bytes from one `half` of each 16-byte group."""
    indices = [
        source + group + 8 * half + element + byte
        for group in range(0, _CHUNK_BYTES, 16)
        for element in range(0, 8, size)
        for source in (0, _CHUNK_BYTES)
        for byte in range(size)
    ]
    return shuffle(builder, left, right, indices)


def _emit_columns(builder: Any, registers: list[Any], size: int) -> list[Any]:
    if len(registers) == 1:
        return registers
    pairs = list(zip(registers[::2], registers[1::2], strict=True))
    halves = ([_emit_zip(builder, *pair, size, half) for pair in pairs] for half in (0, 1))
    return [column for half in halves for column in _emit_columns(builder, half, 2 * size)]


@primitive
def gather_transposed(typing: Any, source: Span, rows: Span, stride: Any, target: Span) -> Any:
    """Set `target[64j + 16g + e]` to `source[rows[e] × stride + 16g + j]`, for j below 12."""
    chunk_type = ir.VectorType(I8, _CHUNK_BYTES)

    def emit(context: Any, builder: Any, data: Any, indices: Any, pitch: Any, out: Any) -> None:
        pointers = (get_pointer(context, builder, rows, indices, I64(e), I32) for e in range(LANES))
        starts = [builder.mul(builder.sext(builder.load(p), I64), pitch) for p in pointers]
        for offset in range(0, 64, _CHUNK_BYTES):
            offsets = (builder.add(start, I64(offset)) for start in starts)
            chunks = (get_pointer(context, builder, source, data, i, chunk_type) for i in offsets)
            columns = _emit_columns(builder, [builder.load(p, align=1) for p in chunks], 1)
            for j, column in enumerate(columns[:TRANSPOSED_LINES]):
                pointer = get_pointer(
                    context, builder, target, out, I64(64 * j + offset), chunk_type
                )
                builder.store(column, pointer, align=1)

    return types.void, emit
