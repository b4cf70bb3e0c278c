"""Reverse linking: once u has selected v as a neighbour, u is a candidate neighbour of v.

Edges are grouped by target, so that one thread prunes each target and no list needs a lock.
`ReverseEdges` sorts them, in time that does not depend on the node count. `scatter_sources` takes
linear time and a table row for each node, which suits a whole build.
"""

from dataclasses import dataclass

import numpy as np
from numpy import int32

from leveret.kernels.jit import kernel
from leveret.kernels.simd import Ints, Longs, minimum, prefetch, slice_span
from leveret.kernels.threads import iter_ranges

_RANKS_PER_PASS = 8  # fewer order the sources more exactly, in more passes over the edges
_NODES_PER_CALL = 1 << 19  # bounds the delay of Ctrl-C
_PREFETCH_DISTANCE = 32  # edges; an append is far quicker than a cache miss


@dataclass(frozen=True)
class ReverseEdges:
    """Edges grouped by target: those to `targets[i]` are `sources[starts[i]:][:counts[i]]`."""

    targets: Ints
    starts: Longs
    counts: Longs
    sources: Ints

    @staticmethod
    def from_edges(sources: Ints, targets: Ints) -> "ReverseEdges":
        """Group the edges in a stable order, and drop those whose target is negative."""
        order = np.argsort(targets, kind="stable")[(targets < 0).sum() :]
        distinct, starts, counts = np.unique(targets[order], return_index=True, return_counts=True)
        return ReverseEdges(distinct, starts, counts, sources[order])

    def get_sources(self, selection: Ints | slice, max_count: int) -> Ints:
        """Return the first sources of `targets[selection]`, as [target][source] padded with −1."""
        ranks = np.arange(min(int(self.counts[selection].max()), max_count))
        sources = self.sources.take(self.starts[selection, None] + ranks, mode="clip")
        sources[ranks >= self.counts[selection, None]] = -1
        return sources


def scatter_sources(neighbors: Ints, nodes: Ints, sources: Ints) -> None:
    """Write to each row of `sources` as many as fit of the `nodes` that link to it.

    Lists are nearest first and are read by rank, so a target with too many sources keeps the
    shortest edges.
    """
    counts = np.zeros(len(neighbors), int32)
    for ranks in iter_ranges(0, neighbors.shape[1], _RANKS_PER_PASS):
        for start, stop in iter_ranges(0, len(nodes), _NODES_PER_CALL):
            _scatter_ranks(neighbors, nodes[start:stop], *ranks, sources, counts)


@kernel
def _scatter_ranks(
    neighbors: Ints, nodes: Ints, start_rank: int, stop_rank: int, sources: Ints, counts: Ints
) -> None:
    degree, capacity = len(neighbors) // len(counts), len(sources) // len(counts)
    for i in range(len(nodes)):
        for rank in range(start_rank, stop_rank):
            target = neighbors[nodes[i] * degree + rank]
            if target >= 0 and counts[target] < capacity:
                sources[target * capacity + counts[target]] = nodes[i]
                counts[target] += 1


@kernel
def append_neighbors(adjacency: Ints, degree: int, list_indices: Ints, nodes: Ints) -> None:
    """Add `nodes[i]` to list `list_indices[i]`, and set it to −1 unless that list was full."""
    for i in range(len(nodes)):
        prefetch(adjacency, list_indices[minimum(i + _PREFETCH_DISTANCE, len(nodes) - 1)] * degree)
        neighbors, rank = slice_span(adjacency, list_indices[i] * degree, degree), 0
        while nodes[i] >= 0 and rank < degree:
            if neighbors[rank] < 0 or neighbors[rank] == nodes[i]:
                neighbors[rank], nodes[i] = nodes[i], -1
            rank += 1
