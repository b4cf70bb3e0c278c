"""Traverse a graph whose edges have codes. A visit reads the row's 8-bit code. See `rounds`."""

from leveret.kernels.bitset import has_row
from leveret.kernels.jit import BoundKernel, inline, kernel
from leveret.kernels.simd import Struct, maximum, minimum, prefetch
from leveret.methods.graph.adjacency import Adjacency, get_block, load_neighbors, prefetch_node
from leveret.methods.graph.frontier import push_steps
from leveret.methods.graph.rounds import (
    SCORING,
    finish_traversal,
    interleave_traversals,
    record_visit,
    select_steps,
    start_traversal,
)
from leveret.methods.graph.scorer import estimate_neighbors
from leveret.methods.graph.traversal_state import (
    BYTES_READ,
    EXPANDED,
    FRONTIER_SIZE,
    PREFETCH_BYTES,
    PREFETCHED,
    QUEUED,
    SCORED,
    SLOT,
    THRESHOLD,
    VISITS,
    TraversalArgs,
    TraversalParams,
    TraversalState,
)
from leveret.methods.visited import are_unvisited, clear_visited, leave_out
from leveret.scan.candidates import compute_error, estimate_row
from leveret.store.int8_codes import RADIUS, Codes, get_header, prefetch_code

_DESCENT_VISITS = 12  # during these, each round needs every expansion of the previous one
_MIN_LAG, _MAX_LAG = 2, 8  # expansions deferred to the next round, to overlap with its prefetches


class _Traversal(Struct):
    args: TraversalArgs
    state: TraversalState
    codes: Codes
    code_prefetch_distance: int  # in visits
    edge_prefetch_distance: int  # in expansions


@inline
def _prefetch_queue(traversal: _Traversal) -> None:
    """Prefetch the blocks of the queued visits that will soon be expanded."""
    state, counters = traversal.state, traversal.state.counters
    stop = minimum(counters[QUEUED], counters[EXPANDED] + traversal.edge_prefetch_distance)
    for i in range(counters[PREFETCHED], stop):
        prefetch_node(traversal.args.adjacency, state.visited.rows[state.queue[i]])
    counters[PREFETCHED] = maximum(counters[PREFETCHED], stop)


@inline
def _expand_queue(adjacency: Adjacency, state: TraversalState, stop: int) -> None:
    """Expand the queued visits before position `stop`."""
    counters, scorer, visited = state.counters, state.scorer, state.visited
    queued, prefetched, size = counters[QUEUED], counters[PREFETCHED], counters[FRONTIER_SIZE]
    frontier, threshold = state.frontier, state.scalars[THRESHOLD]
    for i in range(counters[EXPANDED], stop):
        visit = state.queue[i]
        next_node = visited.rows[state.queue[minimum(prefetched, queued - 1)]]
        for block_index in range(adjacency.blocks_per_node):
            block = get_block(adjacency, visited.rows[visit], block_index)
            prefetch_block = get_block(adjacency, next_node, block_index)
            neighbors = load_neighbors(block)
            is_new = are_unvisited(visited, neighbors)  # also drops a later insert's nodes
            values = estimate_neighbors(scorer, block, state.estimates[visit], prefetch_block)
            size = push_steps(frontier, size, is_new & (values < threshold), values, neighbors)
        prefetched = minimum(prefetched + 1, queued)
    counters[PREFETCHED], counters[FRONTIER_SIZE] = prefetched, size
    counters[BYTES_READ] += maximum(stop - counters[EXPANDED], 0) * adjacency.node_bytes
    counters[EXPANDED] = maximum(counters[EXPANDED], stop)


@inline
def _start(traversal: _Traversal, slot: int) -> None:
    leave_out(traversal.state.visited, traversal.args.leave_out_rows[slot])
    start_traversal(traversal.args, traversal.state, slot)


@inline
def _advance(traversal: _Traversal) -> int:
    """Expand the last round's nodes, pop the next round's steps, and return the next phase."""
    adjacency, state, codes = traversal.args.adjacency, traversal.state, traversal.codes
    counters, nodes = state.counters, state.visited.rows
    first_visit, queued = counters[VISITS], counters[QUEUED]
    lag = minimum(_MIN_LAG + (first_visit >> 5), _MAX_LAG) * (first_visit >= _DESCENT_VISITS)
    _expand_queue(adjacency, state, queued - lag)
    phase = select_steps(traversal.args, state)
    if phase != SCORING:
        return phase
    visits = counters[VISITS]
    for visit in range(first_visit, visits):  # in one loop, so that their TLB misses overlap
        prefetch(codes.data, nodes[visit] * codes.stride)
        prefetch(get_block(adjacency, nodes[visit], 0), 0)
    prefetch_stop = minimum(visits, first_visit + traversal.code_prefetch_distance)
    for visit in range(first_visit, prefetch_stop):
        prefetch_code(codes, nodes[visit])
    _expand_queue(adjacency, state, queued)  # the deferred expansions, while those codes arrive
    return SCORING


@inline
def _score_visits(traversal: _Traversal) -> None:
    args, state, codes = traversal.args, traversal.state, traversal.codes
    lists, counters, nodes = args.candidate_lists, state.counters, state.visited.rows
    slot, visits, distance = counters[SLOT], counters[VISITS], traversal.code_prefetch_distance
    for visit in range(counters[SCORED], visits):
        prefetch_code(codes, nodes[minimum(visit + 1, visits - 1)])  # in case it was dropped
        if visit + distance < visits:
            prefetch_code(codes, nodes[visit + distance])
        node = nodes[visit]
        estimate = estimate_row(lists, slot, codes, node)
        error = compute_error(lists, slot, get_header(codes, node)[RADIUS])
        record_visit(args, state, visit, estimate, error, has_row(args.excluded, node))
        _prefetch_queue(traversal)
    _prefetch_queue(traversal)
    counters[BYTES_READ] += (visits - counters[SCORED]) * codes.stride
    counters[SCORED], lists.cutoff[slot] = visits, state.upper_bounds[lists.k - 1]


@inline
def _finish(traversal: _Traversal, phase: int) -> None:
    args, state = traversal.args, traversal.state
    finish_traversal(args, state, phase, state.visited.rows)
    clear_visited(state.visited, state.counters[VISITS], args.leave_out_rows[state.counters[SLOT]])


_run_traversals = interleave_traversals(_Traversal, _start, _advance, _score_visits, _finish)


@kernel
def _traverse(traversal: _Traversal, other_traversal: _Traversal, query_count: int) -> None:
    _run_traversals(traversal, other_traversal, query_count)


def bind_traversal(args: TraversalArgs, params: TraversalParams, codes: Codes) -> BoundKernel[None]:
    """Return a call that searches for the first `len(args.leave_out_rows)` queries of a batch."""
    distances = [PREFETCH_BYTES // size + 1 for size in (codes.stride, args.adjacency.node_bytes)]
    count = len(args.leave_out_rows)
    states = [TraversalState.create(args, params) for _ in range(min(count, 2))]
    traversals = [_Traversal(args, state, codes, *distances) for state in states]
    return _traverse.bind(traversals[0], traversals[-1], count)
