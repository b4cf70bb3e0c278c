"""Brute-force scan of 8-bit codes into the candidate lists of a batch of queries."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from numpy import float32

from leveret.kernels.jit import inline, kernel
from leveret.kernels.memory import CACHE_LINE, allocate, round_up
from leveret.kernels.simd import (
    HAS_SHORT_SUMS,
    LANES,
    Bytes,
    Floats,
    Ints,
    Struct,
    find_first_set,
    fma,
    load,
    load_many,
    load_signed,
    minimum,
    prefetch,
    reduce_sum,
    splat,
    store,
    to_bitmask,
    where,
)
from leveret.kernels.threads import iter_ranges
from leveret.scan.candidates import (
    TILE_QUERIES,
    CandidateLists,
    estimate_from_product,
    get_query_code,
    offer_estimate,
)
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
from leveret.store.int8_codes import (
    MIN_RADIUS_RATIO,
    NORM_SQ,
    RADIUS,
    ROW_TERM,
    STEP,
    Codes,
    dot_code,
    get_header,
    prefetch_code,
    quantize_point,
)
from leveret.store.rows import ALL_ROWS, Rows

_MIN_TILED_QUERIES = 4  # a tile costs as much for fewer queries as for TILE_QUERIES
_MIN_TILED_ROWS = 32  # fewer do not repay preparing the tiles
_BLOCK_BYTES = 1 << 17  # of codes, which stay in the L2 cache while every query tile reads them
_PREFETCH_BYTES = 12_288  # far enough ahead to hide memory latency, and within the L1 cache
_GATHERED_BYTES = 1 << 20  # of codes copied or encoded at a time, so that they stay in cache
_PRODUCTS_PER_CALL = 1 << 32  # keeps a kernel call short, since Ctrl-C is handled between calls


class CodeScan(Struct):
    """The arguments of a scan. Code i belongs to row `first_row + get_selected_row(row_map, i)`."""

    candidate_lists: CandidateLists
    query_count: int
    codes: Codes
    row_map: Ints
    first_row: int
    excluded: Bytes


def scan_codes(lists: CandidateLists, codes: Codes, rows: Ints, excluded: Bytes) -> None:
    """Scan `codes`, which are those of `rows`."""
    _scan_contiguous(CodeScan(lists, len(lists.lengths), codes, rows, 0, excluded))


def bind_code_scan(lists: CandidateLists, rows: Rows, first_row: int | None) -> Callable[[], None]:
    """Return a call that scans the codes from `first_row` or, for None, of the selected rows."""
    codes, row_map, selected = rows.codes, ALL_ROWS, ALL_ROWS
    if first_row is not None:
        codes = codes.slice_rows(first_row - rows.first_coded_row, len(codes))
    elif rows.gathered_codes is not None:
        codes, row_map = rows.gathered_codes, rows.selected_rows
    else:
        selected = rows.selected_rows
    query_count, row_count = len(lists.lengths), len(selected) or len(codes)
    scan = CodeScan(lists, query_count, codes, row_map, first_row or 0, rows.tombstones)
    is_one_call = row_count * TILE_QUERIES * codes.width <= _PRODUCTS_PER_CALL
    if query_count < _MIN_TILED_QUERIES and is_one_call:
        return _scan_per_query.bind(scan, selected, 0, row_count)
    if len(selected):
        return partial(_scan_selected, scan, selected)
    return partial(_scan_contiguous, scan)


def scan_vectors(lists: CandidateLists, rows: Rows) -> None:
    """Scan the selected rows when they have no stored codes, by encoding one chunk at a time."""
    transform, vectors, selected = rows.transform, rows.vectors, rows.selected_rows
    query_count, chunk_rows = len(lists.lengths), _GATHERED_BYTES // transform.width + 1
    for start, stop in iter_ranges(0, len(selected) or len(vectors), chunk_rows):
        row_map, first_row = selected[start:stop], 0 if len(selected) else start
        chunk = vectors.select(row_map) if len(row_map) else vectors.slice_rows(start, stop)
        codes = Codes.allocate(0, transform.width).extend(transform, chunk, 1)
        _scan_contiguous(CodeScan(lists, query_count, codes, row_map, first_row, rows.tombstones))


def _scan_selected(scan: CodeScan, selected: Ints) -> None:
    """Scan the `selected` codes: in place for a few queries, or else gathered into chunks."""
    if scan.query_count < _MIN_TILED_QUERIES:
        chunk_rows = _PRODUCTS_PER_CALL // (TILE_QUERIES * scan.codes.width) + 1
        for start, stop in iter_ranges(0, len(selected), chunk_rows):
            _scan_per_query(scan, selected, start, stop)
    else:
        for start, stop in iter_ranges(0, len(selected), _GATHERED_BYTES // scan.codes.width + 1):
            chunk = selected[start:stop]
            _scan_contiguous(replace(scan, codes=scan.codes.select(chunk), row_map=chunk))


def _scan_contiguous(scan: CodeScan) -> None:
    count, width = scan.query_count, scan.codes.width
    chunk_rows = round_up(_PRODUCTS_PER_CALL // (max(count, TILE_QUERIES) * width) + 1, TILE_ROWS)
    for start, stop in iter_ranges(0, len(scan.codes), chunk_rows):
        if count >= _MIN_TILED_QUERIES and stop - start >= _MIN_TILED_ROWS:
            _scan_tiles(scan, _TileFilter.create(count, width), start, stop)
        else:
            _scan_per_query(scan, ALL_ROWS, start, stop)


@inline
def get_selected_row(selected_rows: Ints, i: int) -> int:
    """Return `selected_rows[i]` with `i` clamped to the last index, or `i` if it is empty."""
    return int(selected_rows[minimum(i, len(selected_rows) - 1)]) if len(selected_rows) else i


@inline
def _offer_code(scan: CodeScan, slot: int, code: int, product: float32) -> None:
    lists, header = scan.candidate_lists, get_header(scan.codes, code)
    row = scan.first_row + get_selected_row(scan.row_map, code)
    estimate = estimate_from_product(lists, slot, header, product)
    offer_estimate(lists, slot, row, estimate, header[RADIUS], scan.excluded)


@kernel
def _scan_per_query(scan: CodeScan, selected_rows: Ints, start: int, stop: int) -> None:
    lists, codes = scan.candidate_lists, scan.codes
    prefetch_distance = _PREFETCH_BYTES // codes.stride + 1
    for slot in range(scan.query_count):
        query_code = get_query_code(lists, slot)
        bias, factor = lists.bias[slot], lists.factor[slot]
        for i in range(start, stop):
            prefetch_code(codes, get_selected_row(selected_rows, i + prefetch_distance))
            code = get_selected_row(selected_rows, i)
            header, product = get_header(codes, code), dot_code(codes, code, query_code, bias)
            threshold = lists.limit[slot] + lists.slope[slot] * header[RADIUS]
            if header[ROW_TERM] + factor * header[STEP] * product <= threshold:
                _offer_code(scan, slot, code, product)


class _TileFilter(Struct):
    """The cutoff test of `CandidateLists`, widened by the error of each query's tile code."""

    tiles: QueryTiles
    base: Floats
    errors: Floats
    limit: Floats
    slope: Floats
    point: Floats  # this and the rest are scratch
    code: Codes
    failures: Floats  # [row][query]

    @staticmethod
    def create(count: int, width: int) -> "_TileFilter":
        lanes = round_up(count, TILE_QUERIES)
        base, errors, limit, slope = allocate(4 * lanes, float32).reshape(4, -1)
        limit[:] = math.nan  # so that unused lanes never pass
        terms = base, errors, limit, slope
        scratch = allocate(width, float32), Codes.allocate(1, width)
        failures = allocate(TILE_ROWS * TILE_QUERIES, float32)
        return _TileFilter(QueryTiles.allocate(count, width), *terms, *scratch, failures)


@inline
def _update_threshold(test: _TileFilter, lists: CandidateLists, slot: int) -> None:
    if lists.is_squared:
        bound = lists.cutoff[slot] + lists.query_error[slot] + test.errors[slot]
        test.limit[slot], test.slope[slot] = bound * bound - test.base[slot], bound + bound
    else:  # ‖x̂‖ ≤ RADIUS / MIN_RADIUS_RATIO
        gain = float32(2) * test.errors[slot] / MIN_RADIUS_RATIO
        test.limit[slot], test.slope[slot] = lists.limit[slot], lists.slope[slot] + gain


@inline
def _set_queries(test: _TileFilter, lists: CandidateLists, count: int) -> None:
    point, code = test.point, test.code
    for slot in range(count):
        step, squares = float32(-0.5) * lists.factor[slot], splat(float32, 0)
        for i in range(0, code.width, LANES):
            coordinates = load_signed(get_query_code(lists, slot), i) * step
            store(point, i, coordinates)
            squares = fma(coordinates, coordinates, squares)
        if HAS_SHORT_SUMS:
            quantize_coarsely(point, code, 0)
        else:
            quantize_point(point, code, 0)
        set_tile_query(test.tiles, slot, code, 0)
        header = get_header(code, 0)
        test.base[slot] = lists.base[slot] - reduce_sum(squares) + header[NORM_SQ]
        test.errors[slot] = header[RADIUS]
        _update_threshold(test, lists, slot)
    for first_slot in range(0, count, TILE_QUERIES):
        finish_tile(test.tiles, first_slot, code.width)


@inline
def _test_tile(test: _TileFilter, first_slot: int, codes: Codes, row: int) -> bool:
    """Return True if any of TILE_ROWS codes from `row` passes for a query of a tile.

    In that case `failures` is 0 for the pairs that pass, and infinity for the others.
    """
    estimates = multiply_tile(test.tiles, first_slot, codes, row)
    estimates += load_header_field(codes, row, ROW_TERM)
    slopes = load_many(test.slope, first_slot, TILE_REGISTERS)
    limits = load_many(test.limit, first_slot, TILE_REGISTERS)
    passes = estimates <= fma(load_header_field(codes, row, RADIUS), slopes, limits)
    if not to_bitmask(passes):
        return False
    store(test.failures, 0, where(passes, splat(float32, 0), math.inf))
    return True


@kernel
def _scan_tiles(scan: CodeScan, test: _TileFilter, start: int, stop: int) -> None:
    """Compute a blocked int8 matrix product, and rescore the pairs that may be within a cutoff."""
    lists, codes = scan.candidate_lists, scan.codes
    _set_queries(test, lists, scan.query_count)
    block_rows = (_BLOCK_BYTES // (codes.stride * TILE_ROWS) + 1) * TILE_ROWS
    tile_count = len(test.limit) // TILE_QUERIES
    prefetch_lines = TILE_ROWS * codes.stride // (CACHE_LINE * tile_count) + 1
    for block_start in range(start, stop, block_rows):
        prefetch_offset = (block_start + block_rows) * codes.stride
        for first_slot in range(0, scan.query_count, TILE_QUERIES):
            for new_row in range(block_start, minimum(block_start + block_rows, stop), TILE_ROWS):
                for _ in range(prefetch_lines):  # the next block loads while this one is multiplied
                    prefetch(codes.data, prefetch_offset)
                    prefetch_offset += CACHE_LINE
                row = minimum(new_row, stop - TILE_ROWS)  # the last tile overlaps the one before
                if not _test_tile(test, first_slot, codes, row):
                    continue
                for i in range(new_row - row, TILE_ROWS):
                    offset = i * TILE_QUERIES
                    mask = to_bitmask(load(test.failures, offset) < math.inf)
                    mask |= to_bitmask(load(test.failures, offset + LANES) < math.inf) << LANES
                    while mask:
                        slot, mask = first_slot + find_first_set(mask), mask & mask - 1
                        query_code = get_query_code(lists, slot)
                        product = dot_code(codes, row + i, query_code, lists.bias[slot])
                        _offer_code(scan, slot, row + i, product)
                        _update_threshold(test, lists, slot)
