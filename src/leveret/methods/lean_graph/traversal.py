"""Traverse a lean graph. See `graph.rounds`.

A visit reads the node's record. An expansion *discovers* the neighbours that no earlier one did,
and prefetches their sign bits. The next round gathers those into blocks, and estimates them.
"""

import math

from numpy import float32, int32, int64, uint8

from leveret.kernels.bitset import has_row
from leveret.kernels.jit import BoundKernel, inline, kernel
from leveret.kernels.memory import CACHE_LINE, allocate, round_up
from leveret.kernels.simd import (
    LANES,
    TRANSPOSED_LINES,
    Bytes,
    Ints,
    Longs,
    Struct,
    compress,
    count_true,
    dot4_int7,
    gather_transposed,
    iota,
    load,
    minimum,
    prefetch,
    reduce_sum,
    slice_span,
    splat,
    store,
    view_as,
    where,
)
from leveret.kernels.tables import estimate_block, sum_block
from leveret.methods.graph.adjacency import prefetch_node
from leveret.methods.graph.frontier import MAX_DISTANCE, push_steps
from leveret.methods.graph.rounds import (
    SCORING,
    finish_traversal,
    interleave_traversals,
    record_visit,
    select_steps,
    start_traversal,
)
from leveret.methods.graph.traversal_state import (
    BYTES_READ,
    EXPANDED,
    FRONTIER_SIZE,
    PREFETCH_BYTES,
    QUEUED,
    SCORED,
    SLOT,
    THRESHOLD,
    VISITS,
    TraversalArgs,
    TraversalParams,
    TraversalState,
)
from leveret.methods.lean_graph.nodes import (
    ERROR_LEVELS,
    FACTORS,
    NORM_SQ,
    ROW,
    SCALE,
    ZERO_POINT,
    Nodes,
    get_levels,
    get_node_header,
)
from leveret.methods.visited import VisitedSet, are_unvisited, clear_visited
from leveret.scan.candidates import get_query_code

_DISCOVERED, _ESTIMATED, _QUERY_SUM = range(3)  # indices of `counters`
_MARGIN_FACTOR = 1.6  # on that of edge codes, since a node has only one estimate, and a noisier one
_NIBBLES = 0x0F0F0F0F
# In standard errors of a 4-bit estimate. It grows with the effort, so that neither the traversal
# nor the choice of rows to re-rank dominates the misses.
_MIN_MARGIN, _MARGIN_PER_DOUBLING, _MAX_MARGIN = 0.3, 0.08, 3.0


class _Traversal(Struct):
    args: TraversalArgs
    state: TraversalState
    nodes: Nodes
    error_levels: float32  # the half-width of a visit's interval
    rerank_bytes: int  # for each candidate; 0 to return nodes in place of rows
    prefetch_distance: int  # in visits
    counters: Longs
    discovered: VisitedSet
    rows: Ints  # for each visit
    query_halves: Bytes  # the two halves of the query's code, each padded with zeros
    block: Bytes


@inline
def _start(traversal: _Traversal, slot: int) -> None:
    start_traversal(traversal.args, traversal.state, slot)
    words = view_as(get_query_code(traversal.args.candidate_lists, slot), int32)
    halves, half = view_as(traversal.query_halves, int32), traversal.nodes.width >> 3
    for i in range(half):
        halves[i], halves[i + (len(halves) >> 1)] = words[i], words[i + half]
    sums = splat(int32, 0)
    for i in range(0, len(halves), LANES):
        sums = dot4_int7(sums, 0x01010101, load(halves, i))
    counters = traversal.counters
    counters[_DISCOVERED], counters[_ESTIMATED], counters[_QUERY_SUM] = 0, 0, reduce_sum(sums)


@inline
def _expand_queue(traversal: _Traversal) -> None:
    nodes, state, discovered = traversal.nodes, traversal.state, traversal.discovered
    counters, count = state.counters, traversal.counters[_DISCOVERED]
    for i in range(counters[EXPANDED], counters[QUEUED]):
        start, first = state.visited.rows[state.queue[i]] * nodes.record_bytes, count
        for offset in range(start, start + 4 * nodes.degree, CACHE_LINE):
            neighbors = load(nodes.records, offset)
            is_new = are_unvisited(discovered, neighbors)  # also drops a later insert's nodes
            store(discovered.rows, count, compress(is_new, neighbors))
            count += count_true(is_new)
        for j in range(first, count):
            node = discovered.rows[j]
            prefetch(nodes.signs, node * nodes.sign_bytes)
            prefetch(nodes.signs, (node + 1) * nodes.sign_bytes - 1)
            discovered.words[node >> 5] |= 1 << (node & 31)
        for offset in range(CACHE_LINE, nodes.sign_bytes - CACHE_LINE, CACHE_LINE):
            for j in range(first, count):
                prefetch(nodes.signs, discovered.rows[j] * nodes.sign_bytes + offset)
    counters[EXPANDED], traversal.counters[_DISCOVERED] = counters[QUEUED], count


@inline
def _estimate_discovered(traversal: _Traversal) -> None:
    """Push the estimates of the nodes that were discovered since the last call."""
    nodes, state, block = traversal.nodes, traversal.state, traversal.block
    counters, signs, found = state.counters, nodes.signs, traversal.discovered.rows
    start, stop = traversal.counters[_ESTIMATED], traversal.counters[_DISCOVERED]
    size, threshold = counters[FRONTIER_SIZE], state.scalars[THRESHOLD]
    base = traversal.args.candidate_lists.base[counters[SLOT]]
    codes = slice_span(block, 0, CACHE_LINE + 2 * nodes.width)
    store(found, stop, splat(int32, state.visited.rows[0]))  # pads with a node that is cached
    for i in range(start, stop, LANES):
        batch, factors = slice_span(found, i, LANES), view_as(block, int32)
        for lane in range(LANES):
            factors[lane] = view_as(get_node_header(nodes, batch[lane]), int32)[FACTORS]
        for offset in range(0, nodes.sign_bytes, CACHE_LINE):
            lines = slice_span(signs, offset, len(signs) - offset)
            target = CACHE_LINE + offset * TRANSPOSED_LINES
            gather_transposed(
                lines, batch, nodes.sign_bytes, slice_span(block, target, len(block) - target)
            )
        sums = sum_block(codes, state.scorer.table, block, 0)
        values = estimate_block(codes, sums, base, state.scorer.unit[0], float32(1))
        mask = (values < threshold) & (iota() < stop - i)
        size = push_steps(state.frontier, size, mask, values, load(batch, 0))
    counters[FRONTIER_SIZE], traversal.counters[_ESTIMATED] = size, stop
    counters[BYTES_READ] += (stop - start) * nodes.sign_bytes


@inline
def _advance(traversal: _Traversal) -> int:
    args, state = traversal.args, traversal.state
    counters, nodes, first_visit = state.counters, state.visited.rows, state.counters[VISITS]
    _estimate_discovered(traversal)
    phase = select_steps(args, state)
    if phase != SCORING:
        return phase
    for visit in range(first_visit, counters[VISITS]):  # in one loop, so that TLB misses overlap
        prefetch(args.adjacency.data, nodes[visit] * args.adjacency.node_bytes)
        prefetch(traversal.nodes.signs, nodes[visit] * traversal.nodes.sign_bytes)
    for visit in range(
        first_visit, minimum(counters[VISITS], first_visit + traversal.prefetch_distance)
    ):
        prefetch_node(args.adjacency, nodes[visit])
    _expand_queue(traversal)  # of earlier visits, while those records arrive
    return SCORING


@inline
def _dot_levels(traversal: _Traversal, node: int) -> float32:
    levels, halves = get_levels(traversal.nodes, node), traversal.query_halves
    low = high = splat(int32, 0)
    for i in range(0, len(halves) >> 1, CACHE_LINE):
        words = load(levels, i)
        low = dot4_int7(low, words & _NIBBLES, load(halves, i))
        high = dot4_int7(high, words >> 4 & _NIBBLES, load(halves, i + (len(halves) >> 1)))
    return float32(reduce_sum(low + high)) - ZERO_POINT * float32(traversal.counters[_QUERY_SUM])


@inline
def _score_visits(traversal: _Traversal) -> None:
    args, state, distance = traversal.args, traversal.state, traversal.prefetch_distance
    lists, counters, nodes = args.candidate_lists, state.counters, state.visited.rows
    slot, visits = counters[SLOT], counters[VISITS]
    for visit in range(counters[SCORED], visits):
        if visit + distance < visits:
            prefetch_node(args.adjacency, nodes[visit + distance])
        node = nodes[visit]
        header = get_node_header(traversal.nodes, node)
        row, norm_sq = view_as(header, int32)[ROW], header[NORM_SQ] * float32(lists.is_squared)
        product = lists.factor[slot] * header[SCALE] * _dot_levels(traversal, node)
        is_absent = row == args.leave_out_rows[slot]
        estimate = where(is_absent, MAX_DISTANCE, lists.base[slot] + norm_sq + product)
        error = lists.query_error[slot] + traversal.error_levels * header[SCALE]
        traversal.rows[visit] = row if traversal.rerank_bytes else node
        record_visit(args, state, visit, estimate, error, is_absent | has_row(args.excluded, row))
        _expand_queue(traversal)
    counters[BYTES_READ] += (visits - counters[SCORED]) * args.adjacency.node_bytes
    counters[SCORED], lists.cutoff[slot] = visits, state.upper_bounds[lists.k - 1]


@inline
def _finish(traversal: _Traversal, phase: int) -> None:
    args, state, slot = traversal.args, traversal.state, traversal.state.counters[SLOT]
    finish_traversal(args, state, phase, traversal.rows)
    args.bytes_read[slot] += args.candidate_lists.lengths[slot] * traversal.rerank_bytes
    clear_visited(state.visited, state.counters[VISITS], -1)
    clear_visited(traversal.discovered, traversal.counters[_DISCOVERED], -1)


_run_traversals = interleave_traversals(_Traversal, _start, _advance, _score_visits, _finish)


@kernel
def _traverse(traversal: _Traversal, other_traversal: _Traversal, query_count: int) -> None:
    _run_traversals(traversal, other_traversal, query_count)


def bind_traversal(
    args: TraversalArgs, params: TraversalParams, nodes: Nodes, rerank_bytes: int
) -> BoundKernel[None]:
    """Return a call that searches for the first `len(args.leave_out_rows)` queries of a batch.

    Re-ranking a row reads `rerank_bytes`. With 0, the results are the k nodes of least estimate.
    """
    params = params._replace(margin_factor=_MARGIN_FACTOR)
    margin = min(_MIN_MARGIN + _MARGIN_PER_DOUBLING * math.log2(1 + params.effort), _MAX_MARGIN)
    gain = 1 if args.candidate_lists.is_squared else 2  # an estimate under dot is −2⟨q, x⟩
    error_levels = float32(gain * margin * ERROR_LEVELS if rerank_bytes else 0)

    def create_traversal() -> _Traversal:
        state = TraversalState.create(args, params)
        max_visits = len(state.visited.rows)
        capacity, distance = (
            max_visits * nodes.degree + LANES,
            PREFETCH_BYTES // nodes.record_bytes + 1,
        )
        return _Traversal(
            args, state, nodes, error_levels, rerank_bytes, distance,
            allocate(_QUERY_SUM + 1, int64), VisitedSet.create(len(nodes), capacity),
            allocate(max_visits, int32),
            allocate(2 * round_up(nodes.width // 2, CACHE_LINE), uint8),
            allocate(CACHE_LINE + TRANSPOSED_LINES * nodes.sign_bytes, uint8),
        )  # fmt: skip

    count = len(args.leave_out_rows)
    traversals = [create_traversal() for _ in range(min(count, 2))]
    return _traverse.bind(traversals[0], traversals[-1], count)
