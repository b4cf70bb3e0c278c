"""The nodes of a lean graph. Each has a 1-bit and a 4-bit code of its row's point.

`signs` has whole cache lines for each node, which its neighbours gather. A line holds 48 bytes of
sign bits: byte 16g + j is byte 4j + g of them, so that a transposition gives a fast-scan block.
The last word of each 16 bytes is free, and in a node's first line those four are its header:

    FACTORS   the offset and the scale of the 1-bit estimate, as in `kernels.tables`
    SCALE     the value of one level of the 4-bit code
    NORM_SQ   the squared norm of the point
    ROW       the row number

`records` has `degree` int32 neighbour ids for each node, and then `width` / 2 bytes. Byte i holds
coordinate i in its low half, and coordinate i + `width` / 2 in its high half, as level + 7.5.
Both codes are scaled as in RaBitQ, so that the product of a point with its own code is exact.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy import float32, int32, uint8
from numpy.typing import NDArray

from leveret.kernels.jit import inline, kernel
from leveret.kernels.memory import CACHE_LINE, allocate, copy_array
from leveret.kernels.simd import (
    LANES,
    TRANSPOSED_LINES,
    Bytes,
    Floats,
    Ints,
    Struct,
    fabs,
    fma,
    load,
    load_unsigned,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    slice_span,
    splat,
    store,
    store_low_bytes,
    to_bitmask,
    to_bits,
    view_as,
)
from leveret.kernels.tables import BLOCK_ROWS, ROUNDING_BIAS, to_bfloat_bits
from leveret.methods.graph.adjacency import Adjacency, prefetch_node
from leveret.store import int8_codes
from leveret.store.int8_codes import Codes, get_header, prefetch_code
from leveret.store.rotation import WIDTH_MULTIPLE

FACTORS, SCALE, NORM_SQ, ROW = range(3, LANES, 4)  # word indices
LINE_BITS = 32 * TRANSPOSED_LINES
ZERO_POINT = float32(7.5)
# The standard error of a distance is about this many levels: that of rounding a normal variable.
ERROR_LEVELS = float32(0.32)
_LEVEL_DEVIATIONS = float32(0.3352)  # the best uniform step for 16 levels of a normal variable
_PREFETCH_DISTANCE = 4  # nodes


def get_node_sizes(width: int, degree: int) -> tuple[int, int]:
    """Return the bytes of a node's signs and of its record."""
    return -(-width // LINE_BITS) * CACHE_LINE, 4 * degree + width // 2


class Nodes(Struct):
    """`records` ends in a cache line of padding, so that a whole register can be loaded."""

    width: int
    degree: int
    sign_bytes: int
    record_bytes: int
    signs: Bytes
    records: Bytes

    @staticmethod
    def allocate(count: int, width: int, degree: int) -> "Nodes":
        sign_bytes, record_bytes = get_node_sizes(width, degree)
        sizes = count * sign_bytes, count * record_bytes + CACHE_LINE
        # Spare address space, so that the first inserts need no copy.
        arrays = (allocate(size, uint8, size // 2) for size in sizes)
        return Nodes(width, degree, sign_bytes, record_bytes, *arrays)

    def __len__(self) -> int:
        return len(self.signs) // self.sign_bytes

    @cached_property
    def adjacency(self) -> Adjacency:
        sizes = self.degree // BLOCK_ROWS, CACHE_LINE, self.record_bytes
        return Adjacency(len(self), *sizes, self.records)

    @property
    def sign_matrix(self) -> Bytes:
        return self.signs.reshape(-1, self.sign_bytes)

    @property
    def record_matrix(self) -> Bytes:
        return self.records[:-CACHE_LINE].reshape(-1, self.record_bytes)

    @property
    def rows(self) -> Ints:
        """A writable view of each node's row number."""
        return self.sign_matrix.view(int32)[:, ROW]

    def encode(self, first_node: int, codes: Codes, indices: Ints, is_squared: bool) -> None:
        """Write `codes[indices]` to the nodes from `first_node`, with no edges and no ROW."""
        _encode_nodes(self, first_node, codes, indices, is_squared, np.empty(self.width, float32))

    def decode(self, nodes: NDArray[np.integer], is_squared: bool, margin: float = 1) -> Codes:
        """Return `nodes` as 8-bit codes, whose RADIUS is `margin` standard errors of a distance."""
        codes = Codes.allocate(len(nodes), self.width)
        _decode_nodes(self, self.adjacency, nodes.astype(int32), is_squared, float32(margin), codes)
        return codes

    def drop_dangling_edges(self) -> "Nodes":
        """Return a copy in which each edge to a node beyond `len(self)` is unused."""
        signs, records = (copy_array(array, len(array)) for array in (self.signs, self.records))
        copy = replace(self, signs=signs, records=records)
        records[-CACHE_LINE:] = 0
        nodes, blocks, lanes = np.nonzero(copy.adjacency.targets >= len(self))
        copy.adjacency.targets[nodes, blocks, lanes] = nodes
        return copy

    def is_valid(self) -> bool:
        return (
            min(self.width, self.degree) > 0
            and self.width % WIDTH_MULTIPLE == self.degree % BLOCK_ROWS == 0
            and (self.sign_bytes, self.record_bytes) == get_node_sizes(self.width, self.degree)
            and len(self.signs) == len(self) * self.sign_bytes
            and len(self.records) == len(self) * self.record_bytes + CACHE_LINE
        )


@inline
def get_node_header(nodes: Nodes, node: int) -> Floats:
    return view_as(slice_span(nodes.signs, node * nodes.sign_bytes, CACHE_LINE), float32)


@inline
def get_levels(nodes: Nodes, node: int) -> Bytes:
    """Return a node's 4-bit code, and the cache line that follows it."""
    start = node * nodes.record_bytes + 4 * nodes.degree
    return slice_span(nodes.records, start, (nodes.width >> 1) + CACHE_LINE)


@inline
def _write_signs(point: Floats, signs: Bytes) -> float32:
    """Write the sign bits of `point`, and return its product with them."""
    magnitudes = splat(float32, 0)
    for i in range(0, len(signs), CACHE_LINE):
        store(signs, i, splat(int32, 0))
    for i in range(0, len(point), LANES):
        bits, byte = ~to_bitmask(load(point, i) < 0), i % LINE_BITS >> 3
        index = i // LINE_BITS * CACHE_LINE + 16 * (byte & 3) + (byte >> 2)
        signs[index], signs[index + 16] = bits, bits >> 8
        magnitudes += fabs(load(point, i))
    return reduce_sum(magnitudes)


@inline
def _write_levels(point: Floats, norm_sq: float32, levels: Bytes) -> float32:
    """Write the 4-bit code of `point`, and return its product with the levels."""
    step, half = _LEVEL_DEVIATIONS * math.sqrt(norm_sq / float32(len(point))), len(point) >> 1
    inverse_step, products = float32(1) / maximum(step, 1e-30), splat(float32, 0)
    for i in range(0, half, LANES):
        packed = splat(int32, 0)
        for part in range(2):
            values = load(point, i + part * half)
            clipped = minimum(maximum(fma(values, inverse_step, ZERO_POINT), 0), 15)
            shifted = clipped + ROUNDING_BIAS
            packed += (to_bits(shifted) & 15) << 4 * part
            products = fma(shifted - ROUNDING_BIAS - ZERO_POINT, values, products)
        store_low_bytes(levels, i, packed)
    return reduce_sum(products)


@kernel
def _encode_nodes(
    nodes: Nodes, first_node: int, codes: Codes, indices: Ints, is_squared: int, point: Floats
) -> None:
    for i in range(len(indices)):
        prefetch_code(codes, indices[minimum(i + _PREFETCH_DISTANCE, len(indices) - 1)])
        node, source, squares = first_node + i, get_header(codes, indices[i]), splat(float32, 0)
        for j in range(0, nodes.width, LANES):
            values = load_unsigned(codes.data, indices[i] * codes.stride + j) - 128
            store(point, j, values * source[int8_codes.STEP])
            squares = fma(load(point, j), load(point, j), squares)
        for j in range(0, 4 * nodes.degree, CACHE_LINE):
            store(nodes.records, node * nodes.record_bytes + j, splat(int32, node))
        norm_sq, signs = (
            reduce_sum(squares),
            slice_span(nodes.signs, node * nodes.sign_bytes, nodes.sign_bytes),
        )
        sign_scale = float32(-2) * norm_sq / maximum(_write_signs(point, signs), 1e-30)
        product = _write_levels(point, norm_sq, get_levels(nodes, node))
        header, offset = get_node_header(nodes, node), source[int8_codes.NORM_SQ] * is_squared
        header[SCALE], header[NORM_SQ] = (
            norm_sq / maximum(product, 1e-30),
            source[int8_codes.NORM_SQ],
        )
        factors = to_bfloat_bits(float32(offset)) | to_bfloat_bits(sign_scale) >> 16
        view_as(header, int32)[FACTORS] = factors


@kernel
def _decode_nodes(
    nodes: Nodes, adjacency: Adjacency, indices: Ints, is_squared: int, margin: float32, out: Codes
) -> None:
    half = nodes.width >> 1
    for i in range(len(indices)):
        next_node = indices[minimum(i + _PREFETCH_DISTANCE, len(indices) - 1)]
        prefetch_node(adjacency, next_node)
        prefetch(nodes.signs, next_node * nodes.sign_bytes)
        levels = get_levels(nodes, indices[i])
        for part in range(2):  # what a store writes past its part is overwritten next
            for j in range(0, half, CACHE_LINE):
                doubled = (load(levels, j) >> 4 * part & 0x0F0F0F0F) << 1
                store(out.data, i * out.stride + part * half + j, doubled + 0x71717171)
        source, header = get_node_header(nodes, indices[i]), get_header(out, i)
        min_radius = int8_codes.MIN_RADIUS_RATIO * math.sqrt(source[NORM_SQ])
        radius = maximum(margin * ERROR_LEVELS * source[SCALE], min_radius)
        header[int8_codes.STEP], header[int8_codes.NORM_SQ] = source[SCALE] / 2, source[NORM_SQ]
        header[int8_codes.RADIUS] = radius
        header[int8_codes.ROW_TERM] = source[NORM_SQ] - radius * radius if is_squared else 0
