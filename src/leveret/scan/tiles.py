"""Products of a tile of 32 queries with a few code rows at once, at the processor's peak rate.

Without VNNI, x86 reaches that rate only by summing products in 16 bits. A *coarse* code has a step
so large that those sums cannot overflow within a run of 32 coordinates. It keeps about 5 bits.
"""

from typing import Any

from numpy import float32, int32

from leveret.kernels.jit import inline
from leveret.kernels.memory import allocate, round_up
from leveret.kernels.simd import (
    HAS_SHORT_SUMS,
    LANES,
    Floats,
    Ints,
    Struct,
    convert,
    dot4_run,
    fabs,
    finish_run,
    iota,
    load,
    load_broadcast,
    load_many,
    maximum,
    reduce_sum,
    slice_span,
    splat,
    store,
    view_as,
    where,
)
from leveret.kernels.simd.target import has_feature
from leveret.scan.candidates import TILE_QUERIES
from leveret.store.int8_codes import STEP, Codes, get_header, quantize_with_step

TILE_REGISTERS = TILE_QUERIES // LANES
# So that a tile's sums stay in registers.
TILE_ROWS = (4 if HAS_SHORT_SUMS else 8) if has_feature("avx512bw") else 2
_RUN_WORDS = 8  # every width is a whole number of runs
_MAX_RUN_SUM = float32(119.9)  # rounding 16 levels adds up to 8, and `dot4_run` allows 128
_SIGN_BITS = 0x80808080


class QueryTiles(Struct):
    """Query codes with one query in each lane."""

    words: Ints  # [tile][word][lane], as signed bytes
    bias: Ints
    factor: Floats  # −2 × STEP

    @staticmethod
    def allocate(count: int, width: int) -> "QueryTiles":
        lanes = round_up(count, TILE_QUERIES)
        words = allocate(lanes * width // 4, int32)
        return QueryTiles(words, allocate(lanes, int32), allocate(lanes, float32))


@inline
def quantize_coarsely(point: Floats, codes: Codes, row: int) -> None:
    """Do `quantize_point` with the least step at which the code is a valid query of a tile."""
    max_sum, is_low_half = float32(1e-28), iota() & 2 == 0
    for i in range(0, codes.width, 4 * _RUN_WORDS):
        first, second = load(point, i), load(point, i + LANES)
        sums, magnitudes = first + second, fabs(first) + fabs(second)
        # Σ|x| + |Σx| is twice the larger of the positive and the negative total.
        low, high = where(is_low_half, sums, 0), where(is_low_half, splat(float32, 0), sums)
        low_total = reduce_sum(where(is_low_half, magnitudes, 0))
        high_total = reduce_sum(magnitudes) - low_total
        max_sum = maximum(max_sum, low_total + abs(reduce_sum(low)))
        max_sum = maximum(max_sum, high_total + abs(reduce_sum(high)))
    quantize_with_step(point, max_sum / (_MAX_RUN_SUM + _MAX_RUN_SUM), codes, row)


@inline
def set_tile_query(tiles: QueryTiles, slot: int, codes: Codes, row: int) -> None:
    """Copy a code to the lane of `slot`. If HAS_SHORT_SUMS, it must be coarse."""
    word_count, lane = codes.width >> 2, slot & TILE_QUERIES - 1
    words = view_as(slice_span(codes.data, row * codes.stride, codes.width), int32)
    start = (slot - lane) * word_count + lane
    for word in range(word_count):
        tiles.words[start + word * TILE_QUERIES] = words[word] ^ _SIGN_BITS
    tiles.factor[slot] = float32(-2) * get_header(codes, row)[STEP]


@inline
def finish_tile(tiles: QueryTiles, first_slot: int, width: int) -> None:
    """Compute the biases of the tile at `first_slot`, once its queries are set."""
    word_count, sums = width >> 2, load_many(tiles.bias, first_slot, TILE_REGISTERS) * 0
    for word in range(word_count):
        queries = load_many(
            tiles.words, first_slot * word_count + word * TILE_QUERIES, TILE_REGISTERS
        )
        sums += finish_run(dot4_run(sums * 0, _SIGN_BITS, queries))
    store(tiles.bias, first_slot, sums)


@inline
def load_header_field(codes: Codes, row: int, field: int) -> Any:
    """Return a header field of TILE_ROWS codes from `row`, in the layout of `multiply_tile`."""
    index, floats = (row * codes.stride + codes.width >> 2) + field, view_as(codes.data, float32)
    return load_broadcast(floats, index, codes.stride >> 2, TILE_ROWS, TILE_REGISTERS)


@inline
def multiply_tile(tiles: QueryTiles, first_slot: int, codes: Codes, row: int) -> Any:
    """Return −2⟨q, x⟩ for TILE_ROWS codes from `row` and the tile at `first_slot`: [row][query]."""
    word_count, offset, stride = codes.width >> 2, row * codes.stride, codes.stride
    zeros = load_broadcast(codes.data, offset, 0, TILE_ROWS, TILE_REGISTERS) * 0
    sums = zeros - load_many(tiles.bias, first_slot, TILE_REGISTERS)
    for run in range(0, word_count, _RUN_WORDS):
        run_sums = zeros if HAS_SHORT_SUMS else sums
        for i in range(_RUN_WORDS):
            word = run + i
            rows = load_broadcast(codes.data, offset + 4 * word, stride, TILE_ROWS, TILE_REGISTERS)
            start = first_slot * word_count + word * TILE_QUERIES
            run_sums = dot4_run(run_sums, rows, load_many(tiles.words, start, TILE_REGISTERS))
        sums = sums + finish_run(run_sums) if HAS_SHORT_SUMS else run_sums
    products = convert(sums, float32) * load_header_field(codes, row, STEP)
    return products * load_many(tiles.factor, first_slot, TILE_REGISTERS)
