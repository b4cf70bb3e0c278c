"""Rows as 8-bit codes, each with a bound on its error.

A row is centred, scaled and rotated to a point, which is rounded to `step × (code − 128)`. Between
points, cosine is Euclidean distance on the unit sphere, and dot is a product with an uncentred
query.

A code row is `width` bytes and then a header of four float32 values:
    STEP       the quantisation step
    NORM_SQ    the squared norm of the rounded point
    RADIUS     an upper bound on the distance from the rounded point to the exact one
    ROW_TERM   NORM_SQ − RADIUS², or 0 under dot: the row's term in a scan's threshold test
"""

import math
from dataclasses import replace

import numpy as np
from numpy import float32, float64
from numpy.typing import NDArray

from leveret.kernels.jit import inline, kernel
from leveret.kernels.memory import CACHE_LINE, allocate, allocate_on_disk, grow_array, round_up
from leveret.kernels.simd import (
    LANES,
    Bytes,
    Doubles,
    Floats,
    Struct,
    convert,
    dot4_code,
    fabs,
    fma,
    load,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_sum,
    slice_span,
    splat,
    store,
    store_low_bytes,
    to_bits,
    view_as,
)
from leveret.kernels.tables import ROUNDING_BIAS
from leveret.kernels.threads import run_parallel
from leveret.metrics import COSINE, DENSE, DOT, Metric
from leveret.store.rotation import WIDTH_MULTIPLE, generate_signs, rotate, unrotate
from leveret.store.vectors import Vectors, load_elements

STEP, NORM_SQ, RADIUS, ROW_TERM = range(4)
HEADER_BYTES = 16
# A radius is at least this fraction of the norm. Bounds under dot rely on that, and together with
# RADIUS_FACTOR it covers every float32 rounding between a row and a scan's threshold test.
MIN_RADIUS_RATIO = float32(0.006)
RADIUS_FACTOR, RADIUS_EPSILON = float32(1.05), float32(1e-15)
MAX_COORDINATE = 1e15  # beyond this, squares could overflow: the row gets an infinite radius
_SAMPLE_ROWS = 4096  # bounds the cost of a fit; a poor center only loosens the error bounds
_OUTLIER_RATIO = 1000  # a norm this far above the 90th percentile would dominate the mean
_CHUNK_ELEMENTS = 1 << 22  # encoded between checks for Ctrl-C


class Transform(Struct):
    """The map from vectors to the points that codes approximate. Width 0 means no codes."""

    metric: int
    power: float  # under MINKOWSKI
    width: int
    scale: float
    center: Doubles
    signs: Bytes

    @staticmethod
    def fit(
        vectors: Vectors, metric: int, rng: np.random.Generator, rounds_center: bool = False
    ) -> "Transform":
        """Fit to a sample. Beside the kept vectors, an exact mean would reveal a deleted one."""
        sample = vectors.matrix[:: len(vectors) // _SAMPLE_ROWS + 1].astype(float64)
        norms = np.linalg.norm(sample, axis=1)
        if metric == COSINE:
            sample /= np.where(norms, norms, 1)[:, None]
        else:
            sample = sample[norms <= _OUTLIER_RATIO * np.sort(norms)[len(norms) * 9 // 10]]
        width = round_up(vectors.dim, WIDTH_MULTIPLE)
        center = allocate(width, float64)
        mean, variances = sample.mean(axis=0), sample.var(axis=0)
        if rounds_center:  # to 1/16 of a standard deviation, which adds under 0.04% of variance
            steps = np.ldexp(1.0, np.frexp(np.sqrt(variances))[1] - 5)
            mean = np.where(variances, np.round(mean / steps) * steps, mean)
        center[: vectors.dim] = mean
        spread = float(np.sqrt(variances.sum()))
        scale = 1 / spread if spread and metric != COSINE else 1.0
        return Transform(metric, 0.0, width, scale, center, generate_signs(width, rng))

    @staticmethod
    def create_identity(metric: Metric) -> "Transform":
        return Transform(metric.kind, metric.power, 0, 1.0, np.zeros(0), np.zeros(0, np.uint8))

    def apply(self, vectors: Vectors, as_query: bool = False) -> tuple["Codes", Floats]:
        """Return the codes of a small batch of vectors, and their points."""
        codes = Codes.allocate(len(vectors), self.width)
        points = np.empty((len(vectors) + 1, self.width), float32)
        encode_rows(self, vectors, codes, 0, len(vectors), as_query, points)
        return codes, points[:-1]

    def invert(self, points: Floats, dim: int, out: Floats | None = None) -> Floats:
        """Return the vectors that map to `points`. Under cosine they have about unit norm."""
        vectors = np.empty((len(points), dim), float32) if out is None else out
        point = np.empty(2 * self.width, float32)
        _invert_points(self, np.ascontiguousarray(points, float32), dim, vectors, point)
        return vectors

    def is_valid(self) -> bool:
        if not self.width:
            return Metric(self.metric, self.power).is_valid()
        return (
            self.metric in DENSE
            and self.width > 0
            and self.width % WIDTH_MULTIPLE == len(self.signs) % self.width == 0
            and len(self.center) == self.width
            and 0 < self.scale < math.inf
        )


class Codes(Struct):
    """Code rows, padded by a cache line so that a whole register can be loaded from the last."""

    width: int
    stride: int
    data: Bytes

    @staticmethod
    def allocate(count: int, width: int, on_disk: bool = False) -> "Codes":
        stride, allocator = width + HEADER_BYTES, allocate_on_disk if on_disk else allocate
        return Codes(width, stride, allocator(count * stride + CACHE_LINE, np.uint8))

    def __len__(self) -> int:
        return (len(self.data) - CACHE_LINE) // self.stride

    @property
    def matrix(self) -> Bytes:
        return self.data[:-CACHE_LINE].reshape(-1, self.stride)

    def slice_rows(self, start: int, stop: int) -> "Codes":
        """Return a view of the rows from `start` to `stop`."""
        return replace(self, data=self.data[start * self.stride : stop * self.stride + CACHE_LINE])

    def concat(self, other: "Codes") -> "Codes":
        joined = Codes.allocate(len(self) + len(other), self.width)
        joined.matrix[: len(self)], joined.matrix[len(self) :] = self.matrix, other.matrix
        return joined

    def select(self, rows: NDArray[np.integer]) -> "Codes":
        selected = Codes.allocate(len(rows), self.width)
        self.matrix.take(rows, axis=0, out=selected.matrix, mode="clip")
        return selected

    @staticmethod
    def from_points(points: Floats) -> "Codes":
        codes = Codes.allocate(*points.shape)
        _quantize_points(np.ascontiguousarray(points, float32), codes)
        return codes

    @property
    def headers(self) -> Floats:
        return self.matrix[:, self.width :].view(float32)

    def decode(self, rows: NDArray[np.integer] | slice = slice(None)) -> Floats:
        """Return the rounded points of `rows`."""
        selected = self.matrix[rows]
        steps = selected[:, self.width :].view(float32)[:, STEP, None]
        return (selected[:, : self.width] - float32(128)) * steps

    def extend(
        self, transform: Transform, vectors: Vectors, threads: int, on_disk: bool = False
    ) -> "Codes":
        """Return these codes, followed by those of `vectors[len(self):]`."""
        first, chunk_size = len(self), _CHUNK_ELEMENTS // self.width
        data = grow_array(self.data, len(vectors) * self.stride + CACHE_LINE, on_disk)
        extended = Codes(self.width, self.stride, data)

        def encode_chunk(start: int, stop: int) -> None:
            scratch = allocate(2 * self.width, float32)
            encode_rows(transform, vectors, extended, first + start, first + stop, False, scratch)

        run_parallel(encode_chunk, len(vectors) - first, chunk_size, threads, "Encoding")
        return extended

    def is_valid(self) -> bool:
        return self.stride == self.width + HEADER_BYTES > 0 and len(self.data) >= CACHE_LINE


@inline
def get_header(codes: Codes, row: int) -> Floats:
    return view_as(slice_span(codes.data, row * codes.stride + codes.width, HEADER_BYTES), float32)


@inline
def prefetch_code(codes: Codes, row: int) -> None:
    start = row * codes.stride
    # The trip count does not depend on the row's alignment, so the loop exit is predicted.
    for i in range(0, codes.stride + CACHE_LINE - HEADER_BYTES, CACHE_LINE):
        prefetch(codes.data, start + minimum(i, codes.stride - 1))


@inline
def write_query_code(codes: Codes, row: int, query_code: Bytes) -> int:
    """Write a code as the signed bytes that `dot_code` takes, and return their bias.

    `query_code` is `width` bytes rounded up to a cache line, and is padded with zeros.
    """
    words = view_as(query_code, np.int32)
    code = slice_span(codes.data, row * codes.stride, len(query_code))
    for i in range(0, len(query_code), CACHE_LINE):
        store(query_code, i, load(code, i) ^ 0x80808080)
    for i in range(codes.width >> 2, len(words)):
        words[i] = 0
    bias = splat(np.int32, 0)
    for i in range(0, len(query_code), CACHE_LINE):
        bias = dot4_code(bias, 0x80808080, load(query_code, i))
    return reduce_sum(bias)


@inline
def dot_code(codes: Codes, row: int, query_code: Bytes, bias: int) -> float32:
    """Return Σ (code − 128) × query_code."""
    code = slice_span(codes.data, row * codes.stride, len(query_code))
    even = odd = splat(np.int32, 0)
    paired = len(query_code) & -2 * CACHE_LINE
    for i in range(0, paired, 2 * CACHE_LINE):
        even = dot4_code(even, load(code, i), load(query_code, i))
        odd = dot4_code(odd, load(code, i + CACHE_LINE), load(query_code, i + CACHE_LINE))
    if paired < len(query_code):
        even = dot4_code(even, load(code, paired), load(query_code, paired))
    return float32(np.int32(reduce_sum(even + odd) - bias))


@inline
def quantize_point(point: Floats, codes: Codes, row: int) -> None:
    """Write the code, STEP, NORM_SQ and RADIUS of `point[:codes.width]`."""
    max_abs = splat(float32, 1e-30)
    for i in range(0, codes.width, LANES):
        max_abs = maximum(max_abs, fabs(load(point, i)))
    quantize_with_step(point, reduce_max(max_abs) / float32(127), codes, row)


@inline
def quantize_with_step(point: Floats, step: float32, codes: Codes, row: int) -> None:
    """Do `quantize_point` with a `step` of at least 1/127 of the largest magnitude."""
    squares = errors = splat(float32, 0)
    for i in range(0, codes.width, LANES):
        shifted = fma(load(point, i), float32(1) / step, ROUNDING_BIAS)
        store_low_bytes(codes.data, row * codes.stride + i, to_bits(shifted) + 128)
        rounded = (shifted - ROUNDING_BIAS) * step
        error = load(point, i) - rounded
        squares, errors = fma(rounded, rounded, squares), fma(error, error, errors)
    header, norm = get_header(codes, row), math.sqrt(reduce_sum(squares))
    header[STEP], header[NORM_SQ] = step, reduce_sum(squares)
    min_radius = maximum(math.sqrt(reduce_sum(errors)), MIN_RADIUS_RATIO * norm)
    radius = RADIUS_FACTOR * min_radius + RADIUS_EPSILON
    header[RADIUS] = radius if norm < MAX_COORDINATE / 2 else math.inf


@kernel
def _quantize_points(points: Floats, codes: Codes) -> None:
    for row in range(len(points) // codes.width):
        quantize_point(slice_span(points, row * codes.width, codes.width), codes, row)


@kernel
def _invert_points(
    transform: Transform, points: Floats, dim: int, vectors: Floats, point: Floats
) -> None:
    for row in range(len(vectors) // dim):
        for i in range(0, transform.width, LANES):
            store(point, i, load(points, row * transform.width + i))
        unrotate(transform.signs, point, transform.width)
        for i in range(dim):
            vectors[row * dim + i] = point[i] * (1 / transform.scale) + transform.center[i]


@kernel
def encode_rows(
    transform: Transform,
    vectors: Vectors,
    codes: Codes,
    start: int,
    stop: int,
    as_query: int,
    points: Floats,
) -> bool:
    """Write the codes of rows `start` to `stop`. Return False if a row is not finite.

    `points` is scratch for two points. If it holds stop − start + 1 points, it receives all.
    """
    width, metric = transform.width, transform.metric
    pitch = width * (len(points) > 2 * width)
    is_direction = as_query and metric == DOT  # only its direction decides the order
    for row in range(start, stop):
        point = slice_span(points, (row - start) * pitch, 2 * width)
        squares = splat(float64, 0)
        for i in range(0, vectors.pitch, LANES):
            elements = load_elements(vectors, row, i)
            store(point, i, elements)
            squares = fma(convert(elements, float64), convert(elements, float64), squares)
        norm_sq = reduce_sum(squares)
        if not norm_sq < math.inf:
            return False
        factor = 1 / math.sqrt(norm_sq) if norm_sq and (is_direction or metric == COSINE) else 1.0
        center_weight, scale = (0.0, 1.0) if is_direction else (1.0, transform.scale)
        store(point, maximum(vectors.pitch, LANES), splat(float32, 0))
        for i in range(0, width, LANES):
            normalized = convert(load(point, i), float64) * factor
            scaled = (normalized - load(transform.center, i) * center_weight) * scale
            clipped = minimum(maximum(scaled, -MAX_COORDINATE), MAX_COORDINATE)
            store(point, i, convert(clipped, float32))
        rotate(transform.signs, point, width)
        quantize_point(point, codes, row)
        header = get_header(codes, row)
        if metric == COSINE and not norm_sq:
            header[NORM_SQ] += 1  # as if on the unit sphere, orthogonal to every vector
        radius = header[RADIUS]
        header[ROW_TERM] = 0 if metric == DOT else header[NORM_SQ] - radius * radius
    return True
