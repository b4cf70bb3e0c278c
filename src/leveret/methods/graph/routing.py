"""Seed a traversal's frontier with the entry points nearest to its query. See `entry_points`."""

from numpy import float32, int32

from leveret.kernels.jit import inline
from leveret.kernels.simd import LANES, iota, minimum, reduce_max, reduce_min, splat, where
from leveret.methods.graph.adjacency import get_block, load_neighbors, prefetch_node
from leveret.methods.graph.frontier import MAX_DISTANCE, push_steps
from leveret.methods.graph.scorer import estimate_entry_points
from leveret.methods.graph.traversal_state import (
    BYTES_READ,
    FRONTIER_SIZE,
    TraversalArgs,
    TraversalState,
)

_MIN_ROUTED_BLOCKS = 6  # about two groups; more barely shorten the descent
_MAX_ROUTED_BLOCKS = 3 * LANES  # they are listed in `queue`, which has at least this capacity
_PREFETCH_DISTANCE = 2  # blocks


@inline
def _select_routed_blocks(args: TraversalArgs, state: TraversalState, origin: float32) -> int:
    """List the blocks of the groups with the nearest centroids in `queue`, and return how many."""
    minima, groups, count = splat(float32, MAX_DISTANCE), splat(int32, 0), 0
    for i in range(args.centroids.node_count):
        block = get_block(args.centroids, i, 0)
        estimates = estimate_entry_points(state.scorer, block, origin, block)
        groups = where(estimates < minima, load_neighbors(block), groups)
        minima = minimum(estimates, minima)
    while count < _MIN_ROUTED_BLOCKS and reduce_min(minima) < MAX_DISTANCE:
        is_best = iota() == reduce_max(where(minima == reduce_min(minima), iota(), 0))
        group, minima = reduce_max(where(is_best, groups, 0)), where(is_best, MAX_DISTANCE, minima)
        start = args.group_starts[group]
        for i in range(minimum(args.group_starts[group + 1] - start, _MAX_ROUTED_BLOCKS - count)):
            state.queue[count], count = start + i, count + 1
    return count


@inline
def push_entry_points(args: TraversalArgs, state: TraversalState, origin: float32) -> None:
    """Push each lane's best entry point. `origin` is the estimate of the zero vector."""
    count, routed = _select_routed_blocks(args, state, origin), args.routed_points
    for i in range(minimum(count, _PREFETCH_DISTANCE)):
        prefetch_node(routed, state.queue[i])
    minima, nodes = splat(float32, MAX_DISTANCE), splat(int32, 0)
    for i in range(-args.entry_points.node_count, count):
        if i < 0:
            block = next_block = get_block(args.entry_points, ~i, 0)
        else:
            block = get_block(routed, state.queue[i], 0)
            next_block = get_block(
                routed, state.queue[minimum(i + _PREFETCH_DISTANCE, count - 1)], 0
            )
        estimates = estimate_entry_points(state.scorer, block, origin, next_block)
        nodes = where(estimates < minima, load_neighbors(block), nodes)
        minima = minimum(estimates, minima)
    size = push_steps(state.frontier, 0, minima < MAX_DISTANCE, minima, nodes)
    state.counters[FRONTIER_SIZE], state.counters[BYTES_READ] = size, count * routed.node_bytes
