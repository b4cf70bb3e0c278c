"""The rounds of a best-first search, apart from how a graph encodes its nodes.

Memory traffic is most of the cost, so a node takes two steps. *Visiting* reads its finer code and
may lower the cutoff. *Expanding* reads 1-bit codes of its neighbours, several times as many bytes,
and pushes their estimates to the frontier. A visited node that proves farther than its estimate
returns to the frontier, and is often never expanded.

Each round pops several steps, so that their reads overlap. It has two phases, which advance the
frontier and score the visits, and each ends by prefetching what the next one reads.

Excluded rows are traversed, but do not count against the effort. A traversal that fills its
buffers with mostly excluded rows aborts, and leaves its query to a scan.
"""

import math
from collections.abc import Callable
from typing import Any

from numpy import float32

from leveret.kernels.bitset import has_row
from leveret.kernels.jit import inline
from leveret.kernels.ranking import merge_value
from leveret.kernels.simd import (
    LANES,
    Ints,
    load,
    maximum,
    minimum,
    slice_span,
    splat,
    store,
    where,
)
from leveret.methods.graph.frontier import (
    CAPACITY,
    MAX_DISTANCE,
    compact_frontier,
    pop_step,
    push_step,
    select_min_keys,
)
from leveret.methods.graph.routing import push_entry_points
from leveret.methods.graph.scorer import set_query
from leveret.methods.graph.traversal_state import (
    BYTES_READ,
    COMPACT_AT,
    COUNTED,
    EXPANDED,
    FRONTIER_SIZE,
    MARGIN_SLOPE,
    MAX_POPPED_KEY,
    MAX_ROUND_STEPS,
    MIN_ESTIMATE,
    QUEUED,
    SKIPPED,
    SLOT,
    THRESHOLD,
    TOTAL_EXPANSIONS,
    TOTAL_ROUNDS,
    TOTAL_VISITS,
    VISITS,
    TraversalArgs,
    TraversalState,
)
from leveret.methods.visited import visit_row
from leveret.scan.candidates import (
    CandidateLists,
    abort_query,
    fill_intervals,
    get_cutoff_estimate,
    offer_interval,
    to_midpoint,
)

IDLE, ADVANCING, SCORING, FINISHING, ABORTING = range(5)  # phases
# Favours an expansion over a visit, whose estimate was selected for being low and is often too low.
_EXPANSION_BIAS = float32(0.02)
_NEW_CLUSTER_GAIN = float32(0.9)  # a relative gain that means a new cluster, and resets the effort
_MIN_ROUND_STEPS = 4  # more overlap more cache misses, but waste steps early in the descent
_COMPACTION_SLACK = 256  # growth beyond doubling, so that a small frontier is rarely compacted


@inline
def _compute_threshold(lists: CandidateLists, state: TraversalState, spent: float32) -> float32:
    """Return the largest estimate worth a step, once the fraction `spent` of the effort is used.

    It is a margin around the k-th estimate (arXiv 2505.15636) that shrinks as `spent` grows, so an
    easy query stops early and a hard one has a bounded cost.
    """
    kth = get_cutoff_estimate(lists, state.counters[SLOT])
    margin = state.margin_scale * (float32(1) / math.sqrt(math.sqrt(spent)) - minimum(spent, 1))
    margin -= MARGIN_SLOPE * maximum(spent - float32(1), 0)
    threshold = minimum(MAX_DISTANCE, kth + margin * math.fabs(kth))
    return MAX_DISTANCE if kth >= MAX_DISTANCE else threshold


@inline
def _pop_steps(state: TraversalState, max_steps: int, threshold: float32) -> bool:
    """Move up to `max_steps` best steps to the visits or the queue. Return False if there are none.

    A node is pushed once for each edge that leads to it, so many popped steps are stale.
    """
    counters, frontier, has_steps = state.counters, state.frontier, False
    visits, queued, remaining = counters[VISITS], counters[QUEUED], max_steps
    while True:
        key_count = select_min_keys(frontier, counters[FRONTIER_SIZE], remaining, threshold)
        if not key_count:
            break
        max_key, has_steps = -MAX_DISTANCE, True
        for i in range(key_count):
            key = frontier.min_keys[i]
            step, max_key = pop_step(frontier, key), maximum(max_key, key)
            visits = visit_row(state.visited, visits, maximum(step, 0), step >= 0)
            state.queue[queued], queued = ~step, queued + (step < 0)
        remaining = max_steps - (visits - counters[VISITS]) - (queued - counters[QUEUED])
        state.scalars[MAX_POPPED_KEY] = max_key
        if not state.wide_rounds or 4 * remaining <= max_steps:
            break
    counters[VISITS], counters[QUEUED] = visits, queued
    return has_steps


@inline
def start_traversal(args: TraversalArgs, state: TraversalState, slot: int) -> None:
    """Reset `state` for the query in `slot`, and push its entry points."""
    counters, lists = state.counters, args.candidate_lists
    set_query(state.scorer, lists, slot)
    for i in range(0, len(state.upper_bounds), LANES):
        store(state.upper_bounds, i, splat(float32, math.inf))
    for i in range(VISITS, BYTES_READ + 1):
        counters[i] = 0
    counters[SLOT], counters[COMPACT_AT] = slot, _COMPACTION_SLACK
    state.scalars[MIN_ESTIMATE] = MAX_DISTANCE
    push_entry_points(args, state, lists.base[slot])


@inline
def select_steps(args: TraversalArgs, state: TraversalState) -> int:
    """Pop the next round's steps, and return the next phase."""
    counters = state.counters
    first_visit, queued = counters[VISITS], counters[QUEUED]
    spent = float32(counters[COUNTED] + 1) / state.effort
    threshold = _compute_threshold(args.candidate_lists, state, spent)
    if counters[FRONTIER_SIZE] > counters[COMPACT_AT]:
        size = compact_frontier(state.frontier, counters[FRONTIER_SIZE], threshold)
        counters[FRONTIER_SIZE], counters[COMPACT_AT] = size, 2 * size + _COMPACTION_SLACK
    has_capacity = first_visit + MAX_ROUND_STEPS + LANES < len(state.visited.rows)
    is_mostly_excluded = 2 * counters[SKIPPED] > first_visit
    if is_mostly_excluded and (counters[COMPACT_AT] >= CAPACITY // 2 or not has_capacity):
        return ABORTING
    if counters[BYTES_READ] > args.max_bytes:
        return ABORTING
    max_steps = minimum(_MIN_ROUND_STEPS + (first_visit >> 3 - state.wide_rounds), MAX_ROUND_STEPS)
    if not _pop_steps(state, has_capacity * max_steps, threshold) and counters[EXPANDED] == queued:
        return FINISHING
    state.scalars[THRESHOLD] = threshold
    counters[TOTAL_ROUNDS] += 1
    return SCORING


@inline
def record_visit(
    args: TraversalArgs,
    state: TraversalState,
    visit: int,
    estimate: float32,
    error: float32,
    is_excluded: int,
) -> None:
    """Queue a scored visit for expansion, or return it to the frontier."""
    counters, scalars, lists = state.counters, state.scalars, args.candidate_lists
    priority, best = estimate - _EXPANSION_BIAS * math.fabs(estimate), scalars[MIN_ESTIMATE]
    expands_now = (priority < scalars[MAX_POPPED_KEY]) | (estimate < best)
    push_step(state.frontier, counters[FRONTIER_SIZE], priority, ~visit)
    counters[FRONTIER_SIZE] += int((priority < scalars[THRESHOLD]) & (not expands_now))
    state.queue[counters[QUEUED]] = visit
    counters[QUEUED] += int(expands_now)
    is_new_cluster = estimate < best - _NEW_CLUSTER_GAIN * math.fabs(best)
    counters[COUNTED] = where(is_new_cluster, 0, counters[COUNTED]) + 1 - is_excluded
    counters[SKIPPED] += is_excluded
    scalars[MIN_ESTIMATE] = minimum(best, estimate)
    midpoint = where(is_excluded != 0, float32(math.nan), to_midpoint(lists, estimate))
    state.estimates[visit], state.errors[visit] = estimate, error
    state.lower_bounds[visit] = midpoint - error
    merge_value(state.upper_bounds, minimum(midpoint + error, math.inf))


@inline
def _offer_duplicates(args: TraversalArgs, state: TraversalState, rows: Ints) -> None:
    """Offer up to k live duplicates of each near node by its estimate, without reading them."""
    lists, slot, next_duplicate = args.candidate_lists, state.counters[SLOT], args.next_duplicate
    threshold, count = _compute_threshold(lists, state, float32(0.5)), 0
    for visit in range(state.counters[VISITS]):  # filter first, so the cache misses below overlap
        state.queue[count] = visit
        is_beyond_cutoff = state.lower_bounds[visit] > lists.cutoff[slot]
        count += (state.estimates[visit] <= threshold) & (not is_beyond_cutoff)
    for i in range(count):
        visit = state.queue[i]
        midpoint, error = to_midpoint(lists, state.estimates[visit]), state.errors[visit]
        row, remaining = next_duplicate[rows[visit]], lists.k
        while row and remaining:
            if not offer_interval(lists, slot, row, midpoint, error, args.excluded):
                break
            row, remaining = next_duplicate[row], remaining - (not has_row(args.excluded, row))


@inline
def finish_traversal(args: TraversalArgs, state: TraversalState, phase: int, rows: Ints) -> None:
    """Write the query's candidate list and `bytes_read`. Visit i was of `rows[i]`."""
    counters, lists = state.counters, args.candidate_lists
    slot, visits = counters[SLOT], counters[VISITS]
    if phase == ABORTING:
        abort_query(lists, slot)
    else:
        visited_rows = slice_span(rows, 0, visits)
        fill_intervals(lists, slot, state.upper_bounds, state.lower_bounds, visited_rows)
    if len(args.nearest_bounds):
        store(args.nearest_bounds, slot * LANES, load(state.upper_bounds, 0))
    if len(args.next_duplicate):
        _offer_duplicates(args, state, rows)
    counters[TOTAL_VISITS] += visits
    counters[TOTAL_EXPANSIONS] += counters[EXPANDED]
    args.bytes_read[slot] = counters[BYTES_READ]


def interleave_traversals(traversal_type: type, *phases: Callable[..., Any]) -> Callable[..., None]:
    """Return a loop that runs a batch's traversals two at a time, from the functions of `phases`.

    One computes while the other's prefetches arrive. The two share no state, so a query's result
    is the same alone and in any batch.
    """
    start, advance, score, finish = phases

    def run_traversals(traversal: Any, other_traversal: Any, query_count: int) -> None:
        started = finished = 0
        phase = other_phase = IDLE
        while finished < query_count:
            if phase == SCORING:
                score(traversal)
                phase = ADVANCING
            elif phase == ADVANCING or started < query_count:
                if phase == IDLE:
                    start(traversal, started)
                    started += 1
                phase = advance(traversal)
                if phase != SCORING:
                    finish(traversal, phase)
                    phase, finished = IDLE, finished + 1
            traversal, other_traversal = other_traversal, traversal
            phase, other_phase = other_phase, phase

    run_traversals.__annotations__.update(traversal=traversal_type, other_traversal=traversal_type)
    return inline(run_traversals)
