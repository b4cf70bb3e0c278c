"""The coordinates in which edges are encoded.

If a few principal axes hold nearly all the variance, points are projected onto a random rotation
of those axes, which shortens every edge code. Otherwise the projection is the identity.

The matrix holds uint8 weights, offset by 128, as [group of 64 outputs][4 inputs][output][input].
"""

import numpy as np
from numpy import float32, int32, uint8

from leveret.kernels.jit import inline, kernel
from leveret.kernels.memory import CACHE_LINE, allocate, round_up
from leveret.kernels.simd import (
    LANES,
    Bytes,
    Floats,
    Struct,
    convert,
    dot4_int7,
    load,
    load_broadcast,
    load_many,
    load_signed,
    reduce_sum,
    slice_span,
    splat,
    store,
    view_as,
)
from leveret.kernels.threads import run_parallel
from leveret.store.int8_codes import (
    NORM_SQ,
    ROW_TERM,
    STEP,
    Codes,
    get_header,
    quantize_point,
    write_query_code,
)

_REGISTERS = 4  # independent sums, which hide the latency of a product
_GROUP_COORDINATES = _REGISTERS * LANES
_SAMPLE_ROWS = 4096  # eight for each of the most axes; fewer would overstate their variance
_SIGN_BITS = 0x80808080
_MIN_BITS, _MAX_BITS = 128, 512  # fewer make estimates noisy, and more make projecting slow
_MAX_MATRIX_BYTES = 1 << 20  # every query reads the matrix, so it has to stay in cache
_MIN_EXPLAINED_VARIANCE = 0.92  # the rest becomes error in every estimate
_MAX_WIDTH_FRACTION = 0.7  # a smaller saving would not repay projecting each query


class Projection(Struct):
    """A linear map to `bits` coordinates. An empty `matrix` is the identity."""

    bits: int
    step: float32  # the value of one level of a weight
    matrix: Bytes

    @staticmethod
    def create_identity(width: int) -> "Projection":
        return Projection(width, float32(1), np.zeros(0, uint8))

    @staticmethod
    def fit(codes: Codes, rng: np.random.Generator) -> "Projection":
        axes = _find_principal_axes(codes, rng)
        if axes is None:
            return Projection.create_identity(codes.width)
        bits = len(axes)
        weights = np.linalg.qr(rng.standard_normal((bits, bits)))[0] @ axes
        step = np.abs(weights).max() / 127
        levels = (np.rint(weights / step) + 128).astype(uint8)
        groups = levels.reshape(-1, _GROUP_COORDINATES, codes.width // 4, 4)
        matrix = allocate(levels.size, uint8)
        matrix[:] = groups.swapaxes(1, 2).ravel()
        return Projection(bits, float32(step), matrix)

    def project(self, codes: Codes, threads: int, on_disk: bool = False) -> Codes:
        """Return each row's projection, with the `NORM_SQ` and `ROW_TERM` of the original."""
        if not len(self.matrix):
            return codes
        out = Codes.allocate(len(codes), self.bits, on_disk)

        def project_chunk(start: int, stop: int) -> None:
            query_code = allocate(round_up(codes.width, CACHE_LINE), uint8)
            _project_rows(self, codes, out, start, stop, query_code, self.allocate_scratch())

        chunk_size = min(4096, len(codes) // threads + 256)
        run_parallel(project_chunk, len(codes), chunk_size, threads, "Projecting")
        return out

    def allocate_scratch(self) -> Floats:
        """Return a buffer for a projected point, a register of zeros and a 7-bit query code."""
        return allocate(self.bits + len(self.matrix) // self.bits // 4 + 2 * LANES, float32)

    def is_compatible(self, width: int) -> bool:
        if not len(self.matrix):
            return self.bits == width
        return self.bits % _GROUP_COORDINATES == 0 and len(self.matrix) == self.bits * width


def _find_principal_axes(codes: Codes, rng: np.random.Generator) -> Floats | None:
    """Return the fewest axes that explain enough variance, by subspace iteration, or None."""
    width = codes.width
    max_bits = min(int(_MAX_WIDTH_FRACTION * width), _MAX_BITS, _MAX_MATRIX_BYTES // width)
    if max_bits < _MIN_BITS or len(codes) < _SAMPLE_ROWS:
        return None
    points = codes.decode(rng.choice(len(codes), _SAMPLE_ROWS, replace=False))
    points /= np.linalg.norm(points, axis=1, keepdims=True) + float32(1e-30)
    basis = rng.standard_normal((width, max_bits + 16), float32)
    for _ in range(2):
        basis = np.linalg.qr(points.T @ (points @ basis))[0]
    reduced = points @ basis
    variances, axes = np.linalg.eigh(reduced.T @ reduced)
    explained_variance = np.cumsum(variances[::-1]) / _SAMPLE_ROWS
    for bits in range(_MIN_BITS, max_bits + 1, _GROUP_COORDINATES):
        if explained_variance[bits - 1] >= _MIN_EXPLAINED_VARIANCE:
            return (basis @ axes[:, -bits:]).T
    return None


@inline
def write_projection(projection: Projection, query_code: Bytes, step: float32, out: Floats) -> None:
    """Project the point `query_code` × `step` into `out`, which is from `allocate_scratch`.

    The int8 values are halved first: seven bits suffice, and their products are quicker.
    """
    bits, matrix = projection.bits, projection.matrix
    if not len(matrix):
        for i in range(0, bits, LANES):
            store(out, i, load_signed(query_code, i) * step)
        return
    width = len(matrix) // bits
    halves = view_as(slice_span(out, bits + LANES, len(query_code) >> 2), uint8)
    biases = splat(int32, 0)
    for i in range(0, len(query_code), CACHE_LINE):
        unsigned_halves = (load(query_code, i) ^ _SIGN_BITS) >> 1 & 0x7F7F7F7F
        store(halves, i, unsigned_halves + 0x40404040 ^ _SIGN_BITS)
        biases = dot4_int7(biases, _SIGN_BITS, load(halves, i))
    for first in range(0, bits, _GROUP_COORDINATES):
        sums = load_many(matrix, 0, _REGISTERS) * 0 - reduce_sum(biases)
        for i in range(0, width, 4):
            weights = load_many(matrix, first * width + i * _GROUP_COORDINATES, _REGISTERS)
            sums = dot4_int7(sums, weights, load_broadcast(halves, i, 0, 1, 1))
        store(out, first, convert(sums, float32) * (2 * step * projection.step))


@kernel
def _project_rows(
    projection: Projection,
    codes: Codes,
    out: Codes,
    start: int,
    stop: int,
    query_code: Bytes,
    point: Floats,
) -> None:
    for row in range(start, stop):
        write_query_code(codes, row, query_code)
        write_projection(projection, query_code, get_header(codes, row)[STEP], point)
        quantize_point(point, out, row)
        header, original = get_header(out, row), get_header(codes, row)
        header[NORM_SQ], header[ROW_TERM] = original[NORM_SQ], original[ROW_TERM]
