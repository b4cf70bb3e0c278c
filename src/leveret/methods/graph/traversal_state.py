"""The arguments of a batch of traversals, and the state that each keeps between its phases."""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32, int32, int64

from leveret.kernels.memory import allocate, round_up
from leveret.kernels.simd import LANES, Bytes, Floats, Ints, Longs, Struct
from leveret.kernels.simd.target import has_feature
from leveret.methods.graph.adjacency import Adjacency
from leveret.methods.graph.data import BaseGraph
from leveret.methods.graph.frontier import Frontier
from leveret.methods.graph.projection import Projection
from leveret.methods.graph.scorer import EdgeScorer
from leveret.methods.visited import VisitedSet
from leveret.scan.candidates import CandidateLists

# Older processors drop the prefetches that find their two dozen miss buffers full.
PREFETCH_BYTES = 4096 if has_feature("avx512bw") else 2048
MARGIN_SLOPE = float32(0.12)  # how fast the margin shrinks once the effort is spent
MAX_ROUND_STEPS = 3 * LANES  # at the largest degree, more could overflow the frontier
_FILTER_CAPACITY_FACTOR = 4  # excluded rows may be clustered around a query
_MAX_VISITS = 1 << 17  # bounds the scratch of a traversal, at 20 bytes a visit
_NO_BOUNDS: Floats = np.zeros(0, float32)

# Indices of `counters`. SLOT is the query's, and the frontier is compacted above size COMPACT_AT.
SLOT, FRONTIER_SIZE, COMPACT_AT = range(3)
# A SCORED visit is COUNTED against the effort or, if its row is excluded, SKIPPED.
VISITS, SCORED, COUNTED, SKIPPED = range(3, 7)
QUEUED, PREFETCHED, EXPANDED = range(7, 10)  # positions in `queue`
BYTES_READ = 10
TOTAL_VISITS, TOTAL_EXPANSIONS, TOTAL_ROUNDS = range(11, 14)  # over all queries
# Indices of `scalars`. The first two are of the current round.
THRESHOLD, MAX_POPPED_KEY, MIN_ESTIMATE = range(3)


class TraversalParams(NamedTuple):
    """How a traversal spends its effort.

    A search uses wide rounds, which are fewer and fuller, have a narrower margin, and are quicker
    at equal recall. The linker's efforts were tuned for narrow ones.
    """

    effort: float
    wide_rounds: bool = False
    live_fraction: float = 1  # of the rows, which are not excluded
    margin_factor: float = 1

    def compute_margin_scale(self, k: int) -> float32:
        """Return the margin's scale, which falls with `k` as the gaps between neighbours do."""
        if not self.wide_rounds:
            return float32(self.margin_factor * MARGIN_SLOPE)
        return float32(self.margin_factor * max(float(MARGIN_SLOPE) / math.sqrt(k), 0.05))

    def compute_max_visits(self, k: int, node_count: int) -> int:
        factor = 1 if self.live_fraction == 1 else _FILTER_CAPACITY_FACTOR / self.live_fraction
        return int(min((4 * self.effort + 4 * k + 256) * factor, node_count + 1, _MAX_VISITS))


class TraversalArgs(Struct):
    """The inputs and outputs that the traversals of a batch share."""

    adjacency: Adjacency
    entry_points: Adjacency
    centroids: Adjacency  # this and the next two are the fields of a `Router`
    group_starts: Ints
    routed_points: Adjacency
    projection: Projection
    next_duplicate: Ints
    candidate_lists: CandidateLists
    excluded: Bytes  # a bitset of the rows that are traversed but not returned
    leave_out_rows: Ints  # for each query, a row to treat as absent, or −1
    bytes_read: Longs  # receives each query's cost
    nearest_bounds: Floats  # unless empty, receives each query's first LANES `upper_bounds`
    max_bytes: int  # a traversal that reads more aborts

    @staticmethod
    def create(
        graph: BaseGraph,
        lists: CandidateLists,
        excluded: Bytes,
        leave_out_rows: Ints,
        bytes_read: Longs,
        nearest_bounds: Floats = _NO_BOUNDS,
        max_bytes: float = math.inf,
    ) -> "TraversalArgs":
        router = graph.router
        return TraversalArgs(
            graph.adjacency, graph.entry_points.adjacency,
            router.centroids.adjacency, router.starts, router.entry_points.adjacency,
            graph.projection, graph.next_duplicate, lists, excluded, leave_out_rows,
            bytes_read, nearest_bounds, int(min(max_bytes, 1 << 62)),
        )  # fmt: skip


class TraversalState(Struct):
    """One traversal's parameters and scratch arrays. Visit i is of node `visited.rows[i]`."""

    effort: float32
    wide_rounds: int
    margin_scale: float32
    counters: Longs
    scalars: Floats
    scorer: EdgeScorer
    visited: VisitedSet
    frontier: Frontier  # a step is a node to visit or, as ~i, visit i to expand
    upper_bounds: Floats  # the k least upper bounds on the visits' distances, ascending
    estimates: Floats  # for each visit
    errors: Floats  # for each visit, the half-width of its interval
    lower_bounds: Floats  # for each visit, or NaN if its row is excluded
    queue: Ints  # the visits to expand

    @staticmethod
    def create(args: TraversalArgs, params: TraversalParams) -> "TraversalState":
        node_count, lists = args.adjacency.node_count, args.candidate_lists
        size = params.compute_max_visits(lists.k, node_count) + MAX_ROUND_STEPS + LANES + 1
        estimates, errors, lower_bounds = allocate(3 * size, float32).reshape(3, -1)
        return TraversalState(
            float32(params.effort), int(params.wide_rounds), params.compute_margin_scale(lists.k),
            allocate(TOTAL_ROUNDS + 1, int64), allocate(MIN_ESTIMATE + 1, float32),
            EdgeScorer.create(args.projection, lists.is_squared),
            VisitedSet.create(node_count, size), Frontier.create(),
            allocate(round_up(lists.k, LANES), float32),
            estimates, errors, lower_bounds, allocate(size, int32),
        )  # fmt: skip
