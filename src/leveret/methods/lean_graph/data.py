"""The stored form of a lean graph."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from leveret.kernels.memory import has_grown
from leveret.methods.graph.adjacency import Adjacency
from leveret.methods.graph.data import BaseGraph
from leveret.methods.lean_graph.nodes import Nodes


@dataclass(frozen=True, eq=False)
class LeanGraphData(BaseGraph):
    """A graph whose nodes are in cluster order, followed by those that were inserted later."""

    nodes: Nodes

    @property
    def adjacency(self) -> Adjacency:
        return self.nodes.adjacency

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.nodes.signs.nbytes

    def finalize(self) -> Self:
        if not has_grown(self.nodes.records) and not has_grown(self.nodes.signs):
            return self
        return replace(self, nodes=self.nodes.drop_dangling_edges())

    def is_compatible(self, row_count: int, width: int) -> bool:
        has_node = np.zeros(len(self), bool)
        rows = self.nodes.rows.view(np.uint32)
        has_node[rows[rows < len(self)]] = True
        return (
            bool(has_node.all())
            and self.nodes.width == self.projection.bits == width
            and super().is_compatible(row_count, width)
        )
