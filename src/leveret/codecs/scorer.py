"""The inner product of a query with a code's levels, computed without decoding the code.

The query is first converted to *weights*, whose layout depends on the kind of codebook:
    TABLES          its product with every centroid, padded with zeros to 8 subspaces at a time
    BYTES, FLOAT16  one float per coordinate, then a constant
    PLANES          per 64 coordinates, 64 high and 64 low int8 digits; then the digits' scale and
                    a constant. With a `matrix`, the same again for the plane of projected signs.
"""

from numpy import float32, int32, uint8

from leveret.codecs.codebook import FLOAT16, GAIN_BYTES, PLANES, TABLES, Codebook, merge_planes
from leveret.kernels.jit import inline
from leveret.kernels.memory import CACHE_LINE, round_up
from leveret.kernels.simd import (
    LANES,
    Bytes,
    Floats,
    IntLanes,
    convert,
    dot4,
    dot4_int7,
    fabs,
    fma,
    load,
    load_bits,
    load_float16,
    load_many,
    load_unsigned,
    maximum,
    reduce_max,
    reduce_sum,
    slice_span,
    splat,
    store,
    store_low_bytes,
    to_bits,
    view_as,
)
from leveret.kernels.tables import ROUNDING_BIAS, get_byte_offset, load_row_bits
from leveret.store.rotation import unrotate

_RADIX = float32(254)  # so that a remainder within ±0.5 becomes a low digit within ±127


def count_weights(codebook: Codebook) -> int:
    if codebook.kind == TABLES:
        return round_up(len(codebook.starts) - 1, 8) << codebook.bits
    if codebook.kind == PLANES:
        count = round_up(codebook.width, CACHE_LINE) // 2 + LANES
        return 2 * count if len(codebook.matrix) else count
    return codebook.width + LANES


@inline
def _multiply(matrix: Floats, point: Floats, width: int, out: Floats) -> None:
    for row in range(width):
        sums = load_many(point, 0, 2) * 0
        for i in range(0, width, 2 * LANES):
            sums = fma(load_many(matrix, row * width + i, 2), load_many(point, i, 2), sums)
        out[row] = reduce_sum(sums)


@inline
def _quantize_weights(point: Floats, low: float32, step: float32, weights: Floats) -> None:
    """Write the weights of `point` for code bytes that decode to `low` + `step` × byte."""
    peaks, sums = splat(float32, 1e-30), splat(float32, 0)
    for i in range(0, len(point), LANES):
        peaks = maximum(peaks, fabs(load(point, i)))
    scale, digits = reduce_max(peaks) / float32(127), view_as(weights, uint8)
    for i in range(0, len(point), LANES):
        scaled, offset = load(point, i) * (float32(1) / scale), i + (i & -CACHE_LINE)
        high_digit = scaled + ROUNDING_BIAS
        low_digit = fma(scaled - (high_digit - ROUNDING_BIAS), _RADIX, ROUNDING_BIAS)
        store_low_bytes(digits, offset, to_bits(high_digit))
        store_low_bytes(digits, offset + CACHE_LINE, to_bits(low_digit))
        sums += fma(high_digit - ROUNDING_BIAS, _RADIX, low_digit - ROUNDING_BIAS)
    scale /= _RADIX
    weights[len(weights) - 2] = scale * step
    weights[len(weights) - 1] = scale * low * reduce_sum(sums)


@inline
def write_weights(codebook: Codebook, query: Floats, weights: Floats, scratch: Floats) -> None:
    """Write the `count_weights` weights of `query`. `scratch` has 2 × `width` elements."""
    width, point = codebook.width, query
    if len(codebook.signs):
        for i in range(0, width, LANES):
            store(scratch, i, load(query, i))
        unrotate(codebook.signs, scratch, width)
        point = scratch
    projected = slice_span(scratch, width, width)
    if codebook.kind == TABLES:
        if len(codebook.matrix):
            _multiply(codebook.matrix, point, width, projected)
            point = projected
        bits, starts = codebook.bits, codebook.starts
        for subspace in range(len(starts) - 1):
            for centroid in range(0, 1 << bits, LANES):
                sums = splat(float32, 0)
                for i in range(starts[subspace], starts[subspace + 1]):
                    sums = fma(load(codebook.centroids, (i << bits) + centroid), point[i], sums)
                store(weights, (subspace << bits) + centroid, sums)
        return
    if codebook.kind == PLANES:
        size = len(weights) >> (len(codebook.matrix) > 0)
        low, step = codebook.low[0], codebook.step[0]
        _quantize_weights(slice_span(point, 0, width), low, step, slice_span(weights, 0, size))
        if len(codebook.matrix):
            _multiply(codebook.matrix, point, width, projected)
            _quantize_weights(projected, float32(-1), float32(2), slice_span(weights, size, size))
        return
    constant = splat(float32, 0)
    for i in range(0, width, LANES):
        store(weights, i, load(point, i) * load(codebook.step, i))
        constant = fma(load(point, i), load(codebook.low, i), constant)
    weights[width] = reduce_sum(constant)


@inline
def _combine_sums(weights: Floats, highs: IntLanes, lows: IntLanes) -> float32:
    total = reduce_sum(fma(convert(highs, float32), _RADIX, convert(lows, float32)))
    return total * weights[len(weights) - 2] + weights[len(weights) - 1]


@inline
def _dot_planes(
    codebook: Codebook, weights: Floats, block: Bytes, lane: int, suffix: Bytes
) -> float32:
    digits, highs, lows = view_as(weights, uint8), splat(int32, 0), splat(int32, 0)
    for offset in range(0, codebook.width if codebook.bits else 0, CACHE_LINE):
        values = merge_planes(codebook, load_row_bits(block, lane, offset), suffix, offset)
        high_digits, low_digits = load(digits, 2 * offset), load(digits, 2 * offset + CACHE_LINE)
        if codebook.bits == 8 or len(codebook.remap):
            highs, lows = dot4(highs, values, high_digits), dot4(lows, values, low_digits)
        else:
            highs, lows = dot4_int7(highs, values, high_digits), dot4_int7(lows, values, low_digits)
    if not len(codebook.matrix):
        return _combine_sums(weights, highs, lows)
    half = len(weights) >> 1
    product = _combine_sums(slice_span(weights, 0, half), highs, lows)
    projected = slice_span(weights, half, half)
    digits, highs, lows = view_as(projected, uint8), splat(int32, 0), splat(int32, 0)
    for offset in range(0, codebook.width, CACHE_LINE):
        values = load_bits(suffix, (codebook.bits - 1) * codebook.fast_scan_prefix + (offset >> 3))
        highs = dot4_int7(highs, values, load(digits, 2 * offset))
        lows = dot4_int7(lows, values, load(digits, 2 * offset + CACHE_LINE))
    gain_offset = codebook.code_bytes - codebook.fast_scan_prefix - GAIN_BYTES
    gain = view_as(slice_span(suffix, gain_offset, GAIN_BYTES), float32)[0]
    return product + gain * _combine_sums(projected, highs, lows)


@inline
def _sum_table_entries(
    codebook: Codebook, weights: Floats, block: Bytes, lane: int, suffix: Bytes
) -> float32:
    """Return the sum of each subspace's weight for its centroid. Padding subspaces add zero."""
    a = b = c = d = float32(0)
    if codebook.bits == 4:
        for i in range(0, codebook.code_bytes, 2):
            first, second = block[get_byte_offset(i, lane)], block[get_byte_offset(i + 1, lane)]
            table = i << 5  # two tables of 16 weights per byte
            a += weights[table + (first & 15)]
            b += weights[table + 16 + (first >> 4)]
            c += weights[table + 32 + (second & 15)]
            d += weights[table + 48 + (second >> 4)]
    else:
        for i in range(0, codebook.code_bytes, 4):
            table = i << 8  # one table of 256 weights per byte
            a += weights[table + suffix[i]]
            b += weights[table + 256 + suffix[i + 1]]
            c += weights[table + 512 + suffix[i + 2]]
            d += weights[table + 768 + suffix[i + 3]]
    return (a + b) + (c + d)


@inline
def dot_levels(
    codebook: Codebook, weights: Floats, block: Bytes, lane: int, suffix: Bytes
) -> float32:
    """Return ⟨query, u⟩ for the code whose fast-scan prefix is `lane` of `block`.

    One cache line must be readable after `block` and after `suffix`.
    """
    if codebook.kind == PLANES:
        return _dot_planes(codebook, weights, block, lane, suffix)
    if codebook.kind == TABLES:
        return _sum_table_entries(codebook, weights, block, lane, suffix)
    even = odd = splat(float32, 0)
    for i in range(0, codebook.width, LANES):
        is_float16 = codebook.kind == FLOAT16
        levels = load_float16(suffix, 2 * i) if is_float16 else load_unsigned(suffix, i)
        even, odd = odd, fma(levels, load(weights, i), even)
    return reduce_sum(even + odd) + weights[codebook.width]
