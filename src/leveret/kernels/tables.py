"""Fast scan: the products of a query with 16 rows at once, from 4-bit codes and lookup tables.

A block of 16 rows is
    16 × int32   offset in the high half and scale in the low half, both bfloat16
    a cache line for each 4 bytes of code, in which byte 16j + e is byte j of row e

and a row's estimate is offset + scale × Σ table[n][nibble n]. Each line of code has a line of
tables for its low nibbles and then one for its high nibbles.
"""

from typing import Any

import numpy as np
from numpy import float32, int32

from leveret.kernels.jit import inline
from leveret.kernels.memory import CACHE_LINE
from leveret.kernels.simd import (
    LANES,
    Bytes,
    FloatLanes,
    Floats,
    IntLanes,
    Ints,
    convert,
    deinterleave,
    dot4,
    extract_diagonal_bits,
    extract_odd_bytes,
    fabs,
    fma,
    from_bits,
    load,
    load_many,
    lookup,
    lookup_unpacked,
    lookup_wide,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    splat,
    store,
    store_low_bytes,
    sum_columns,
    to_bits,
    transpose_bytes,
)
from leveret.kernels.simd.target import has_feature

BLOCK_ROWS = LANES
# Whether one lookup can index a whole line of tables.
HAS_WIDE_LOOKUP = has_feature("avx512vbmi") and has_feature("avx512vnni")
# Unpacked blocks that share each load of a table, and whose sums stay in registers.
GROUP_BLOCKS = 4 if has_feature("avx512bw") else 2
ROUNDING_BIAS = float32(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits
_ZERO_POINT, _MAX_ENTRY = 64, 63  # entries have 7 bits, so that the sum of two fits a byte
RUN_BYTES = 64 * CACHE_LINE  # of code, before a 16-bit sum could overflow
_TABLE_STARTS = 0x30201000 * HAS_WIDE_LOOKUP  # in a line, for each byte of a transposed word
# Element 16j + n is +1 if bit j of the nibble n is set, and otherwise −1.
NIBBLE_SIGNS = np.array([(n >> j & 1) * 2 - 1 for j in range(4) for n in range(16)], float32)


@inline
def _store_entries(table: Bytes, nibble: int, units: FloatLanes) -> None:
    line, high, group = nibble >> 3, nibble & 1, nibble >> 1 & 3
    entries = to_bits(units + (ROUNDING_BIAS + float32(_ZERO_POINT)))
    store_low_bytes(table, (2 * line + high) * CACHE_LINE + 16 * group, entries)


@inline
def write_sign_table(point: Floats, nibble_signs: Floats, table: Bytes) -> float32:
    """Tabulate ⟨point, u⟩ for each nibble of signs u, and return the quantisation step.

    `point` must be followed by three more elements, which are no larger.
    """
    dim = len(table) >> 2
    max_abs = splat(float32, 1e-30)
    for i in range(0, dim, LANES):
        sums = fabs(load(point, i)) + fabs(load(point, i + 1))
        sums += fabs(load(point, i + 2)) + fabs(load(point, i + 3))
        max_abs = maximum(sums, max_abs)
    step = reduce_max(max_abs) / float32(_MAX_ENTRY)
    first, second = load(nibble_signs, 0) * (1 / step), load(nibble_signs, 16) * (1 / step)
    third, fourth = load(nibble_signs, 32) * (1 / step), load(nibble_signs, 48) * (1 / step)
    for i in range(0, dim, 4):
        sums = fma(first, point[i], second * point[i + 1])
        sums = fma(third, point[i + 2], fma(fourth, point[i + 3], sums))
        _store_entries(table, i >> 2, sums)
    return step


@inline
def write_table(products: Floats, table: Bytes) -> float32:
    """Quantise 16 `products` for each nibble into `table`, and return the quantisation step."""
    max_abs = splat(float32, 1e-30)
    for i in range(0, len(table), LANES):
        max_abs = maximum(max_abs, fabs(load(products, i)))
    step = reduce_max(max_abs) / float32(_MAX_ENTRY)
    for i in range(0, len(table), LANES):
        _store_entries(table, i >> 4, load(products, i) * (1 / step))
    return step


@inline
def get_byte_offset(byte: int, lane: int) -> int:
    """Return the offset in a block of byte `byte` of the code of row `lane`."""
    return CACHE_LINE + BLOCK_ROWS * byte + lane


@inline
def to_bfloat_bits(value: float32) -> int:
    """Return the bits of the nearest float32 whose low half is zero."""
    return to_bits(value) + 0x8000 & 0xFFFF0000


@inline
def load_block_scales(block: Bytes) -> Any:
    return from_bits(load(block, 0) << 16)


@inline
def load_row_bits(block: Bytes, lane: int, start: int) -> Any:
    """Return 64 bits of the code of row `lane`, from bit `start` on, as bytes that are 0 or 1."""
    repeated = lookup(load_many(block, CACHE_LINE + 2 * start, 2), lane * 0x01010101)
    return extract_diagonal_bits(deinterleave(repeated, 0))


@inline
def _sum_narrow(block: Bytes, table: Bytes, blocks: Bytes, next_offset: int) -> Any:
    """Sum each row's table entries with 16-byte lookups and 16-bit accumulators."""
    code_bytes, sums = len(block) - CACHE_LINE, splat(int32, 0)
    for run in range(0, code_bytes, RUN_BYTES):
        packed = odd = splat(int32, 0)
        for i in range(run, minimum(run + RUN_BYTES, code_bytes), CACHE_LINE):
            prefetch(blocks, next_offset + CACHE_LINE + i)
            codes = load(block, CACHE_LINE + i)
            low, high = load(table, 2 * i), load(table, 2 * i + CACHE_LINE)
            entries = lookup(low, codes) + lookup(high, codes >> 4)
            packed, odd = packed + entries, odd + extract_odd_bytes(entries)
        sums += sum_columns(packed - (odd << 8), odd)
    return sums


@inline
def _to_wide_indices(words: IntLanes) -> Any:
    """Turn the low nibble of byte j of each word into an index into table j of a line."""
    return words & 0x0F0F0F0F | _TABLE_STARTS


@inline
def _sum_wide(block: Bytes, table: Bytes, blocks: Bytes, next_offset: int) -> Any:
    """Sum as `_sum_narrow` does, with a row in each word so that `dot4` adds its four bytes."""
    sums = other_sums = splat(int32, 0)
    for i in range(0, len(block) - CACHE_LINE, CACHE_LINE):
        prefetch(blocks, next_offset + CACHE_LINE + i)
        words = transpose_bytes(load(block, CACHE_LINE + i))
        low = lookup_wide(load(table, 2 * i), _to_wide_indices(words))
        high = lookup_wide(load(table, 2 * i + CACHE_LINE), _to_wide_indices(words >> 4))
        # Two accumulators alternate, to hide the latency of `dot4`.
        sums, other_sums = other_sums, dot4(sums, low + high, 0x01010101)
    return sums + other_sums


_sum_entries = _sum_wide if HAS_WIDE_LOOKUP else _sum_narrow


@inline
def estimate_block(
    block: Bytes, sums: IntLanes, base: float32, step: float32, weight: float32
) -> Any:
    """Return base + weight × offset + scale × product for each row, from its table `sums`."""
    products = convert(sums - 2 * _ZERO_POINT * 4 * (len(block) // CACHE_LINE - 1), float32) * step
    offsets = fma(from_bits(load(block, 0) & 0xFFFF0000), weight, base)
    return fma(products, load_block_scales(block), offsets)


@inline
def sum_block(block: Bytes, table: Bytes, blocks: Bytes, next_offset: int) -> Any:
    """Return the sum of each row's table entries.

    It prefetches the block at `blocks[next_offset]` one line at a time: a burst of prefetches fills
    the processor's few miss buffers, and stalls computation until they drain.
    """
    prefetch(blocks, next_offset)
    return _sum_entries(block, table, blocks, next_offset)


@inline
def unpack_blocks(blocks: Bytes, block_bytes: int, unpacked: Bytes, next_offset: int) -> None:
    """Precompute the lookup indices, which all queries share.

    `unpacked` is [group][line][nibble][block]. An equal number of blocks is prefetched from
    `blocks[next_offset]` on.
    """
    code_bytes = block_bytes - CACHE_LINE
    for block in range(len(blocks) // block_bytes):
        source = block * block_bytes
        start = (block & -GROUP_BLOCKS) * 2 * code_bytes + (block & GROUP_BLOCKS - 1) * CACHE_LINE
        prefetch(blocks, next_offset + source)
        for i in range(0, code_bytes, CACHE_LINE):
            prefetch(blocks, next_offset + source + CACHE_LINE + i)
            words, target = load(blocks, source + CACHE_LINE + i), start + 2 * GROUP_BLOCKS * i
            words = transpose_bytes(words) if HAS_WIDE_LOOKUP else words
            low, high = words & 0x0F0F0F0F | _TABLE_STARTS, words >> 4 & 0x0F0F0F0F | _TABLE_STARTS
            store(unpacked, target, low)
            store(unpacked, target + GROUP_BLOCKS * CACHE_LINE, high)


@inline
def _sum_unpacked_wide(unpacked: Bytes, table: Bytes, count: int, sums: Ints) -> None:
    """Write the sums of `count` unpacked blocks, rounded up to a whole group."""
    for first in range(0, count, GROUP_BLOCKS):
        group_sums, start = load_many(unpacked, 0, GROUP_BLOCKS) * 0, first * len(table)
        for i in range(0, len(table), 2 * CACHE_LINE):
            offset = start + GROUP_BLOCKS * i
            low = lookup_wide(load(table, i), load_many(unpacked, offset, GROUP_BLOCKS))
            high_indices = load_many(unpacked, offset + GROUP_BLOCKS * CACHE_LINE, GROUP_BLOCKS)
            high = lookup_wide(load(table, i + CACHE_LINE), high_indices)
            group_sums = dot4(group_sums, low + high, 0x01010101)
        store(sums, first * BLOCK_ROWS, group_sums)


@inline
def _sum_unpacked_narrow(unpacked: Bytes, table: Bytes, count: int, sums: Ints) -> None:
    """Do the same with 16-byte lookups, for blocks with up to RUN_BYTES of code."""
    for first in range(0, count, GROUP_BLOCKS):
        packed = odd = load_many(unpacked, 0, GROUP_BLOCKS) * 0
        for i in range(0, len(table), 2 * CACHE_LINE):
            offset = first * len(table) + GROUP_BLOCKS * i
            low = lookup_unpacked(load(table, i), load_many(unpacked, offset, GROUP_BLOCKS))
            high_indices = load_many(unpacked, offset + GROUP_BLOCKS * CACHE_LINE, GROUP_BLOCKS)
            entries = low + lookup_unpacked(load(table, i + CACHE_LINE), high_indices)
            packed, odd = packed + entries, odd + extract_odd_bytes(entries)
        store(sums, first * BLOCK_ROWS, sum_columns(packed - (odd << 8), odd))


sum_unpacked = _sum_unpacked_wide if HAS_WIDE_LOOKUP else _sum_unpacked_narrow
