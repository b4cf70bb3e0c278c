"""The stored form of a graph."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from leveret.kernels.memory import has_grown
from leveret.kernels.simd import Ints
from leveret.methods.graph.adjacency import Adjacency
from leveret.methods.graph.edges import Edges
from leveret.methods.graph.entry_points import Router
from leveret.methods.graph.projection import Projection
from leveret.methods.graph_toolkit.duplicates import are_valid_chains
from leveret.methods.settings import MAX_DEGREE


@dataclass(frozen=True, eq=False)
class BaseGraph:
    """What both layouts store. Each row has a node, and a small insert rewrites edges in place."""

    entry_points: Edges
    router: Router
    projection: Projection
    next_duplicate: Ints  # of rows: see `graph_toolkit.duplicates`
    holdout_rows: Ints  # the rows that calibration uses as queries, in random order

    def __len__(self) -> int:
        return self.adjacency.node_count

    @property
    def adjacency(self) -> Adjacency:
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        parts = self.adjacency.data, self.entry_points.data, self.projection.matrix
        return sum(array.nbytes for array in (*parts, self.next_duplicate)) + self.router.nbytes

    def finalize(self) -> Self:
        """Return the graph without the edges that a later or a failed insert wrote in place."""
        raise NotImplementedError

    def is_compatible(self, row_count: int, width: int) -> bool:
        """Return True if a traversal of `row_count` rows of this `width` stays in bounds."""
        entry_points = self.entry_points.targets, self.router.entry_points.targets
        return (
            0 < len(self) <= row_count
            and len(self.entry_points) > 0
            and self.entry_points.blocks_per_node == 1
            and self.adjacency.degree <= MAX_DEGREE
            and self.entry_points.bits == self.projection.bits
            and self.router.is_compatible(self.projection.bits)
            and self.projection.is_compatible(width)
            and all(
                nodes.view(np.uint32).max(initial=0) < len(self)
                for nodes in (self.adjacency.targets, *entry_points, self.holdout_rows)
            )
            and are_valid_chains(self.next_duplicate, len(self))
        )


@dataclass(frozen=True, eq=False)
class GraphData(BaseGraph):
    """A graph with codes on its edges, whose node n is row n."""

    edges: Edges

    @property
    def adjacency(self) -> Adjacency:
        return self.edges.adjacency

    def finalize(self) -> Self:
        if not has_grown(self.edges.data):
            return self
        return replace(self, edges=self.edges.drop_dangling_edges())

    def is_compatible(self, row_count: int, width: int) -> bool:
        return self.edges.bits == self.projection.bits and super().is_compatible(row_count, width)
