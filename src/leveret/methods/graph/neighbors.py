"""Select the neighbours of all the rows, with no traversal.

Each row prunes its candidates from `leaves`. It then prunes again, with the rows that selected it.
"""

from typing import NamedTuple

import numpy as np
from numpy import int32

from leveret.kernels.bitset import EMPTY, add_rows
from leveret.kernels.memory import allocate, allocate_on_disk
from leveret.kernels.simd import Ints
from leveret.kernels.threads import iter_ranges, run_parallel
from leveret.methods.base import NO_ROWS, split_holdout
from leveret.methods.graph.entry_points import count_routed_points
from leveret.methods.graph.leaves import LeafPlan, find_candidates
from leveret.methods.graph_toolkit.duplicates import find_distinct_rows, find_duplicates
from leveret.methods.graph_toolkit.prune import FILL_ALPHAS, Pruner
from leveret.methods.graph_toolkit.reverse_edges import scatter_sources
from leveret.metrics import DOT
from leveret.store.int8_codes import Codes
from leveret.store.rows import Rows

_CHUNK_ROWS = 1024  # for a job, which allocates its own scratch
_EXTRA_CANDIDATES = 40  # beyond the degree
_HUB_RANKS = 8  # a hub is among this many nearest neighbours of many rows


class Topology(NamedTuple):
    """A graph of row numbers, before it is encoded."""

    neighbors: Ints  # [row][edge], nearest first and padded with −1
    linked_rows: Ints  # in cluster order; a duplicate of an earlier row is not linked
    hubs: Ints  # spread over the clusters, to be routed entry points
    next_duplicate: Ints
    holdout_rows: Ints


def build_topology(
    rows: Rows,
    projections: Codes,
    degree: int,
    rng: np.random.Generator,
    threads: int,
    on_disk: bool = False,
) -> Topology:
    """Link `rows`, whose leaves are found by their `projections`.

    The result may be kept `on_disk`. The other tables are smaller than the graph that follows them,
    and scattered writes to a mapped file would fault again after every writeback.
    """

    def allocate_table(column_count: int, on_disk: bool = False) -> Ints:
        table = (allocate_on_disk if on_disk else allocate)(len(rows) * column_count, int32)
        table[:] = -1
        return table.reshape(len(rows), column_count)

    next_duplicate = find_duplicates(rows.codes.matrix, threads)
    distinct_rows = find_distinct_rows(next_duplicate, len(rows))
    holdout_rows, other_rows = split_holdout(distinct_rows, NO_ROWS, 0, rng)
    holdout_bitset = add_rows(EMPTY, holdout_rows)
    is_squared = rows.transform.metric != DOT
    plan = LeafPlan.create(len(distinct_rows), degree + _EXTRA_CANDIDATES, is_squared)
    candidates = allocate_table(plan.candidate_count)
    shuffled = np.concatenate([other_rows, holdout_rows])  # so that no held-out row is a leader
    linked_rows = find_candidates(projections, shuffled, plan, candidates, is_squared, threads)
    neighbors = allocate_table(degree, on_disk)

    def prune_all(label: str, offers: Ints) -> None:
        def prune_chunk(start: int, stop: int) -> None:
            chunk = linked_rows[start:stop]
            pruner = Pruner.create(rows, degree, holdout_bitset, FILL_ALPHAS)
            neighbors[chunk] = pruner.prune(chunk, neighbors[chunk], offers[chunk])

        chunk_size = min(_CHUNK_ROWS, (_CHUNK_ROWS << 9) // rows.codes.width + 1)
        run_parallel(prune_chunk, len(linked_rows), chunk_size, threads, label)

    prune_all("Linking", candidates)
    del candidates
    hubs = _select_hubs(neighbors, linked_rows, holdout_rows)
    sources = allocate_table(degree + degree // 4)
    scatter_sources(neighbors, linked_rows, sources)
    prune_all("Linking back", sources)
    return Topology(neighbors, linked_rows, hubs, next_duplicate, holdout_rows.copy())


def _select_hubs(neighbors: Ints, linked_rows: Ints, holdout_rows: Ints) -> Ints:
    """Return, from each run of `linked_rows`, the one that is a near neighbour of the most rows."""
    if not (hub_count := count_routed_points(len(linked_rows))):
        return NO_ROWS
    counts = np.zeros(len(neighbors) + 1, int32)  # the last is for the padding
    for start, stop in iter_ranges(0, len(neighbors), 64 * _CHUNK_ROWS):
        np.add.at(counts, neighbors[start:stop, :_HUB_RANKS].ravel(), int32(1))
    counts[holdout_rows] = -1
    run_length = -(-len(linked_rows) // hub_count)
    runs = linked_rows[: len(linked_rows) // run_length * run_length].reshape(-1, run_length)
    return runs[np.arange(len(runs)), counts[runs].argmax(axis=1)]
