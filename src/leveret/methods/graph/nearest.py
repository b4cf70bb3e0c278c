"""The nearest few of a small set of rows, for each row of another, by one dense product.

Both sets are recoded as coarse offsets from a center among them, so a tight cluster keeps its
resolution. Each lane selects for one query with minima and maxima, and no branch is mispredicted.
"""

import math

import numpy as np
from numpy import float32, int32
from numpy.typing import NDArray

from leveret.kernels.jit import kernel
from leveret.kernels.memory import allocate
from leveret.kernels.simd import (
    LANES,
    Floats,
    Ints,
    Struct,
    fma,
    from_bits,
    load,
    load_many,
    load_unsigned,
    maximum,
    minimum,
    splat,
    store,
    to_bits,
)
from leveret.scan.candidates import TILE_QUERIES
from leveret.scan.tiles import (
    TILE_REGISTERS,
    TILE_ROWS,
    QueryTiles,
    finish_tile,
    load_header_field,
    multiply_tile,
    quantize_coarsely,
    set_tile_query,
)
from leveret.store.int8_codes import NORM_SQ, ROW_TERM, STEP, Codes, get_header, prefetch_code

MAX_CANDIDATES = 1 << 11  # a key holds a candidate's index in its low bits
_INDEX_MASK = MAX_CANDIDATES - 1
_MAX_SCORE, _KEY_EPSILON = float32(3e38), float32(1e-30)  # a key is finite, and not subnormal
_PREFETCH_DISTANCE = 4  # rows


class NearestFinder(Struct):
    """One thread's scratch for searches among `codes`."""

    codes: Codes
    is_squared: int  # 0 under dot
    center: Floats
    point: Floats
    tiles: QueryTiles
    scores: Floats  # [row][query]
    keys: Floats  # [rank][query]

    @staticmethod
    def create(codes: Codes, is_squared: bool, max_k: int) -> "NearestFinder":
        points = allocate(codes.width, float32), allocate(codes.width, float32)
        scores, keys = (allocate(n * TILE_QUERIES, float32) for n in (TILE_ROWS, max_k))
        tiles = QueryTiles.allocate(TILE_QUERIES, codes.width)
        return NearestFinder(codes, int(is_squared), *points, tiles, scores, keys)

    def center_on(self, rows: Ints) -> None:
        """Move the center to about the mean of `rows`. Under dot, it stays at the origin."""
        if self.is_squared:
            self.center[:] = np.median(self.codes.decode(rows[:: len(rows) // 8 + 1]), axis=0)

    def recode(self, rows: Ints) -> Codes:
        """Return the coarse codes of `rows`."""
        out = Codes.allocate(len(rows), self.codes.width)
        _recode(self, rows, out)
        return out

    def find_nearest(self, queries: Codes, candidates: Codes, k: int) -> Ints:
        """Return the indices of each query's `k` nearest `candidates`, nearest first.

        Both are from `recode`. There must be from `k` to MAX_CANDIDATES candidates.
        """
        nearest = np.empty((len(queries), k), int32)
        count, padding = len(candidates), max(TILE_ROWS - len(candidates), 0)
        if padding:
            candidates = candidates.concat(Codes.allocate(padding, candidates.width))
        _find_nearest(self, queries, len(queries), candidates, count, nearest)
        return nearest

    def find_neighbors(self, codes: Codes, rows: NDArray[np.integer], k: int) -> Ints:
        """Return, for each of `codes[rows]`, the indices in `rows` of up to `k` nearest others."""
        members = codes.select(rows)
        nearest = self.find_nearest(members, members, min(k + 1, len(rows)))
        is_self = nearest == np.arange(len(rows))[:, None]
        return np.where(is_self, nearest[:, -1:], nearest)[:, :-1]


@kernel
def _recode(finder: NearestFinder, rows: Ints, out: Codes) -> None:
    codes, point = finder.codes, finder.point
    for i in range(len(rows)):
        prefetch_code(codes, rows[minimum(i + _PREFETCH_DISTANCE, len(rows) - 1)])
        step = get_header(codes, rows[i])[STEP]
        for j in range(0, codes.width, LANES):
            levels = load_unsigned(codes.data, rows[i] * codes.stride + j) - 128
            store(point, j, fma(levels, step, 0 - load(finder.center, j)))
        quantize_coarsely(point, out, i)
        header = get_header(out, i)
        header[ROW_TERM] = header[NORM_SQ] if finder.is_squared else 0


@kernel
def _find_nearest(
    finder: NearestFinder,
    queries: Codes,
    query_count: int,
    candidates: Codes,
    candidate_count: int,
    nearest: Ints,
) -> None:
    tiles, scores, keys, k = finder.tiles, finder.scores, finder.keys, len(nearest) // query_count
    for first in range(0, query_count, TILE_QUERIES):
        lane_count = minimum(query_count - first, TILE_QUERIES)
        for lane in range(lane_count):
            set_tile_query(tiles, lane, queries, first + lane)
            scores[lane] = get_header(queries, first + lane)[ROW_TERM] + _KEY_EPSILON
        finish_tile(tiles, 0, queries.width)
        bases = load_many(scores, 0, TILE_REGISTERS)
        for i in range(0, k * TILE_QUERIES, LANES):
            store(keys, i, splat(float32, math.inf))
        for new_row in range(0, candidate_count, TILE_ROWS):
            row = maximum(minimum(new_row, candidate_count - TILE_ROWS), 0)  # the last may overlap
            row_terms = load_header_field(candidates, row, ROW_TERM)
            sums = multiply_tile(tiles, 0, candidates, row) + row_terms + bases
            store(scores, 0, maximum(minimum(sums, _MAX_SCORE), -_MAX_SCORE))
            for i in range(new_row - row, minimum(TILE_ROWS, candidate_count - row)):
                bits = to_bits(load_many(scores, i * TILE_QUERIES, TILE_REGISTERS))
                new_keys = from_bits(bits & ~_INDEX_MASK | row + i)
                for offset in range(0, k * TILE_QUERIES, TILE_QUERIES):
                    old_keys = load_many(keys, offset, TILE_REGISTERS)
                    store(keys, offset, minimum(old_keys, new_keys))
                    new_keys = maximum(old_keys, new_keys)
        for lane in range(lane_count):
            for rank in range(k):
                key = keys[rank * TILE_QUERIES + lane]
                nearest[(first + lane) * k + rank] = to_bits(key) & _INDEX_MASK
