"""Select a node's neighbours from its candidates, as Vamana's RobustPrune does.

Nearest first, candidate c is selected unless a selected neighbour s occludes it:

    alpha × distance(s, c) ≤ distance(node, c)

Each further alpha makes another pass, until the node has all its neighbours.

Under dot, candidates are ordered by their product with the node, and distances are between unit
vectors. By Euclidean distance the rows of small norm would take nearly every edge, while queries
need those of large norm.

A held-out row occludes nothing, so leaving it out gives the graph as if it had never been added.
Otherwise its nearest neighbours would have lost edges to it, and calibration would underestimate
recall by several points.
"""

import math

import numpy as np
from numpy import float32, int32

from leveret.kernels.bitset import has_row
from leveret.kernels.jit import inline, kernel
from leveret.kernels.memory import CACHE_LINE, allocate, round_up
from leveret.kernels.simd import (
    HAS_SHORT_SUMS,
    LANES,
    Bytes,
    Floats,
    Ints,
    Struct,
    add_registers,
    convert,
    dot4_code,
    dot4_int7,
    fma,
    load,
    load_broadcast,
    load_many,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    slice_span,
    splat,
    store,
    to_bits,
    view_as,
    where,
)
from leveret.methods.visited import VisitedSet, clear_visited, visit_row
from leveret.metrics import DOT
from leveret.scan.distances import compute_uncoded_distance, prefetch_vector
from leveret.store.int8_codes import (
    NORM_SQ,
    STEP,
    Codes,
    Transform,
    dot_code,
    get_header,
    prefetch_code,
    write_query_code,
)
from leveret.store.rows import Rows
from leveret.store.vectors import Vectors

# Ratios of squared distances.
FILL_ALPHAS = np.array([1.0, 1.2, math.inf], float32)  # the last pass fills every unused edge
STRICT_ALPHAS = np.array([1.001], float32)  # above 1, so that a tie occludes nothing
_MAX_CANDIDATES = 1023  # also the mask of a sort key's index; `ef_construction` is at most 1000
_SELECTED = -1  # in `compared_counts`
_MAX_DISTANCE = float32(3e38)
_MIN_DISTANCE = float32(1e-30)  # above 0, so that an infinite alpha selects any candidate
_PREFETCH_DISTANCE = 6  # candidates; more would overflow the miss buffers with wide codes
_SIGN_BITS = 0x80808080
_dot4_tile = dot4_int7 if HAS_SHORT_SUMS else dot4_code
_ACCUMULATORS = 4  # independent sums, which hide the latency of a product


class Pruner(Struct):
    """The rows that one thread prunes, and its scratch arrays."""

    transform: Transform
    codes: Codes
    vectors: Vectors  # read only if the metric has no codes
    alphas: Floats
    holdout_bitset: Bytes
    candidates: VisitedSet
    query_code: Bytes
    # For each selected neighbour. Each has a lane, so a candidate is compared with 16 at a time.
    tiles: Ints  # their codes, as [tile][word][lane]
    biases: Ints
    norms_sq: Floats
    factors: Floats
    # For each candidate.
    distances: Floats  # to the node
    sort_values: Floats  # the distance or, under dot, the largest possible product less its own
    keys: Ints
    order: Ints
    min_distances: Floats  # to the first `compared_counts` selected neighbours
    compared_counts: Ints

    @staticmethod
    def create(rows: Rows, degree: int, holdout_bitset: Bytes, alphas: Floats) -> "Pruner":
        size, width, degree = _MAX_CANDIDATES + 1 + LANES, rows.codes.width, round_up(degree, LANES)
        return Pruner(
            rows.transform, rows.codes, rows.vectors, alphas if width else np.sqrt(alphas),
            holdout_bitset, VisitedSet.create(len(rows), size),
            allocate(round_up(width, CACHE_LINE), np.uint8), allocate(degree * width // 4, int32),
            allocate(degree, int32), allocate(degree, float32), allocate(degree, float32),
            allocate(size, float32), allocate(size, float32), allocate(size, int32),
            allocate(size, int32), allocate(size, float32), allocate(size, int32),
        )  # fmt: skip

    def prune(self, nodes: Ints, neighbors: Ints, candidates: Ints) -> Ints:
        """Reselect `neighbors` in place, from themselves and `candidates`, and return them.

        Both have a row for each of `nodes`, padded with −1.
        """
        _prune_nodes(self, nodes, neighbors, candidates)
        return neighbors


@inline
def _collect_candidates(pruner: Pruner, count: int, node: int, rows: Ints) -> int:
    """Append the `rows` that are neither `node` nor candidates yet, and return the new count."""
    for i in range(len(rows)):
        row = rows[i] if rows[i] >= 0 else node
        count = visit_row(pruner.candidates, count, row, (row != node) & (count < _MAX_CANDIDATES))
    return count


@inline
def _sort_candidates(pruner: Pruner, count: int) -> None:
    """Write `order` by a rank sort, which counts the smaller keys and so has no branches."""
    for c in range(count):
        pruner.keys[c] = to_bits(pruner.sort_values[c]) & ~_MAX_CANDIDATES | c
        pruner.min_distances[c], pruner.compared_counts[c] = math.inf, 0
    store(pruner.keys, count, splat(int32, 0x7FFFFFFF))
    for c in range(count):
        ranks = splat(int32, 0)
        for offset in range(0, count, LANES):
            ranks = where(load(pruner.keys, offset) < pruner.keys[c], ranks + 1, ranks)
        pruner.order[reduce_sum(ranks)] = c


@inline
def _compute_distance(pruner: Pruner, row: int, other_row: int) -> float32:
    vectors = pruner.vectors
    distance = compute_uncoded_distance(pruner.transform, vectors, row, vectors, other_row)
    return maximum(distance, _MIN_DISTANCE)


@inline
def _get_step_and_norm_sq(pruner: Pruner, header: Floats) -> tuple[float32, float32]:
    """Return a code's step and squared norm, which under dot are those of its unit vector."""
    if pruner.transform.metric == DOT:
        return header[STEP] / math.sqrt(header[NORM_SQ] + _MIN_DISTANCE), float32(1)
    return header[STEP], header[NORM_SQ]


@inline
def _score_candidates(pruner: Pruner, node: int, count: int) -> None:
    """Write each candidate's `distances` and `sort_values`."""
    codes, rows, sort_values = pruner.codes, pruner.candidates.rows, pruner.sort_values
    if not codes.width:
        for c in range(count):
            prefetch_vector(pruner.vectors, rows[c])
        for c in range(count):
            pruner.distances[c] = sort_values[c] = _compute_distance(pruner, node, rows[c])
        return
    bias, max_norm_sq = write_query_code(codes, node, pruner.query_code), float32(0)
    node_step, node_norm_sq = _get_step_and_norm_sq(pruner, get_header(codes, node))
    for c in range(minimum(_PREFETCH_DISTANCE, count)):
        prefetch_code(codes, rows[c])
    for c in range(count):
        prefetch_code(codes, rows[minimum(c + _PREFETCH_DISTANCE, count - 1)])
        header = get_header(codes, rows[c])
        step, norm_sq = _get_step_and_norm_sq(pruner, header)
        product = node_step * dot_code(codes, rows[c], pruner.query_code, bias)
        distance = maximum(node_norm_sq + norm_sq - float32(2) * step * product, _MIN_DISTANCE)
        pruner.distances[c], max_norm_sq = distance, maximum(max_norm_sq, header[NORM_SQ])
        sort_values[c] = header[STEP] * product if pruner.transform.metric == DOT else distance
    for c in range(count * (pruner.transform.metric == DOT)):
        sort_values[c] = maximum(math.sqrt(max_norm_sq) - sort_values[c], _MIN_DISTANCE)


@inline
def _halve_query_code(pruner: Pruner, node: int) -> tuple[int, float32]:
    """Halve `query_code`. Return its new bias, and the product of `node` with the dropped bits.

    That product stands in for a candidate's own, so the error scales with their distance.
    """
    codes, query_code = pruner.codes, pruner.query_code
    biases = products = splat(int32, 0)
    for i in range(0, len(query_code), CACHE_LINE):
        words = load(query_code, i)
        halves, low_bits = words >> 1 & 0x7F7F7F7F | words & _SIGN_BITS, words & 0x01010101
        store(query_code, i, halves)
        biases = dot4_int7(biases, _SIGN_BITS, halves)
        products = dot4_int7(
            products, low_bits, load(codes.data, node * codes.stride + i) ^ _SIGN_BITS
        )
    step, _ = _get_step_and_norm_sq(pruner, get_header(codes, node))
    return reduce_sum(biases), step * float32(reduce_sum(products))


@inline
def _add_to_tile(pruner: Pruner, index: int, row: int, node: int) -> None:
    """Write the code of `row` to the lane of selected neighbour `index` of `node`."""
    pruner.biases[index] = write_query_code(pruner.codes, row, pruner.query_code)
    step, norm_sq = _get_step_and_norm_sq(pruner, get_header(pruner.codes, row))
    if HAS_SHORT_SUMS:  # where products of seven bits are two or three times as fast
        pruner.biases[index], product = _halve_query_code(pruner, node)
        step, norm_sq = step + step, norm_sq - (step + step) * product
    pruner.norms_sq[index] = _MAX_DISTANCE if has_row(pruner.holdout_bitset, row) else norm_sq
    pruner.factors[index] = float32(-2) * step
    word_count, lane = pruner.codes.width >> 2, index & LANES - 1
    words = view_as(pruner.query_code, int32)
    for word in range(word_count):
        pruner.tiles[(index - lane) * word_count + word * LANES + lane] = words[word]


@inline
def _find_min_in_tile(pruner: Pruner, first: int, row: int) -> float32:
    """Return the least distance from `row` to the 16 selected neighbours from index `first` on."""
    codes, word_count = pruner.codes, pruner.codes.width >> 2
    step, norm_sq = _get_step_and_norm_sq(pruner, get_header(codes, row))
    sums = load_many(pruner.tiles, 0, _ACCUMULATORS) * 0
    for word in range(0, word_count, _ACCUMULATORS):
        code = load_broadcast(codes.data, row * codes.stride + 4 * word, 4, _ACCUMULATORS, 1)
        tile = load_many(pruner.tiles, first * word_count + word * LANES, _ACCUMULATORS)
        sums = _dot4_tile(sums, code, tile)
    products = convert(add_registers(sums) - load(pruner.biases, first), float32) * step
    distances = fma(products, load(pruner.factors, first), load(pruner.norms_sq, first))
    return maximum(reduce_min(distances) + norm_sq, _MIN_DISTANCE)


@inline
def _select_neighbors(pruner: Pruner, node: int, count: int, neighbors: Ints) -> None:
    """Overwrite `neighbors` with the candidates that nothing occludes, padded with −1."""
    for i in range(len(neighbors)):
        neighbors[i] = -1
    for i in range(len(pruner.norms_sq)):
        pruner.norms_sq[i], pruner.factors[i] = _MAX_DISTANCE, 0
    selected_count, has_codes = 0, pruner.codes.width != 0
    for stage in range(len(pruner.alphas)):
        inverse_alpha = float32(1) / pruner.alphas[stage]
        for rank in range(count):
            c = pruner.order[rank]
            compared, min_distance = pruner.compared_counts[c], pruner.min_distances[c]
            row, threshold = pruner.candidates.rows[c], pruner.distances[c] * inverse_alpha
            if (compared == _SELECTED) | (min_distance <= threshold):
                continue
            while compared < selected_count and min_distance > threshold > 0:
                if has_codes:
                    first = compared & -LANES
                    min_distance = minimum(min_distance, _find_min_in_tile(pruner, first, row))
                    compared = minimum(first + LANES, selected_count)
                    continue
                if not has_row(pruner.holdout_bitset, neighbors[compared]):
                    distance = _compute_distance(pruner, neighbors[compared], row)
                    min_distance = minimum(min_distance, distance)
                compared += 1
            pruner.compared_counts[c], pruner.min_distances[c] = compared, min_distance
            if min_distance > threshold:
                neighbors[selected_count], pruner.compared_counts[c] = row, _SELECTED
                if selected_count == len(neighbors) - 1:
                    return
                if has_codes and inverse_alpha > 0:  # an infinite alpha compares nothing
                    _add_to_tile(pruner, selected_count, row, node)
                selected_count += 1


@kernel
def _prune_nodes(pruner: Pruner, nodes: Ints, neighbors: Ints, candidates: Ints) -> None:
    degree, width = len(neighbors) // len(nodes), len(candidates) // len(nodes)
    for i in range(len(nodes)):
        node, node_neighbors = nodes[i], slice_span(neighbors, i * degree, degree)
        count = _collect_candidates(pruner, 0, node, node_neighbors)
        count = _collect_candidates(pruner, count, node, slice_span(candidates, i * width, width))
        clear_visited(pruner.candidates, count, -1)
        _score_candidates(pruner, node, count)
        _sort_candidates(pruner, count)
        _select_neighbors(pruner, node, count, node_neighbors)
