"""The linker of a graph with codes on its edges."""

from dataclasses import replace

import numpy as np
from numpy import float32, int32

from leveret.kernels.jit import BoundKernel
from leveret.kernels.simd import Floats, Ints
from leveret.methods.graph.data import GraphData
from leveret.methods.graph.edges import EdgeEncoder, write_edges
from leveret.methods.graph.linker import Linker, grow_nodes
from leveret.methods.graph.traversal import bind_traversal
from leveret.methods.graph.traversal_state import TraversalArgs, TraversalParams
from leveret.methods.graph_toolkit.prune import FILL_ALPHAS, Pruner
from leveret.store.int8_codes import NORM_SQ, Codes
from leveret.store.rows import Rows


class EdgeLinker(Linker[GraphData]):
    """Without the `projections` of all the rows, it projects only those of `prepare_nodes`."""

    def __init__(
        self,
        rows: Rows,
        graph: GraphData,
        rng: np.random.Generator,
        threads: int,
        projections: Codes | None = None,
    ) -> None:
        super().__init__(rows, graph, rng, threads)
        self._projections = projections
        self._projected_rows: Ints | None = None

    def get_rows(self, nodes: Ints) -> Ints:
        return nodes

    def get_norms_sq(self, nodes: Ints) -> Floats:
        return self.rows.codes.headers[nodes, NORM_SQ]

    def select_codes(self, nodes: Ints) -> Codes:
        return self.rows.codes.select(nodes)

    def create_pruner(self) -> Pruner:
        return Pruner.create(self.rows, self.degree, self.holdout_bitset, FILL_ALPHAS)

    def append_nodes(self) -> None:
        edges = self.graph.edges
        data = grow_nodes(edges.data, len(self.rows) * edges.node_bytes)
        self.graph = replace(self.graph, edges=replace(edges, data=data))

    def prepare_nodes(self, nodes: Ints) -> None:
        self._projected_rows = np.unique(nodes[nodes >= 0])
        codes = self.select_codes(self._projected_rows)
        self._projections = self.graph.projection.project(codes, self.threads)

    def write_neighbors(self, nodes: Ints, neighbors: Ints) -> None:
        assert self._projections is not None
        scratch = np.empty(self.graph.edges.bits, float32)
        encoder = EdgeEncoder(self.graph.adjacency, self._projections, self.is_squared, scratch)
        write_edges(encoder, nodes, neighbors, *map(self._find_projections, (nodes, neighbors)))

    def _bind_traversal(self, args: TraversalArgs, params: TraversalParams) -> BoundKernel[None]:
        return bind_traversal(args, params, self.rows.codes)

    def _find_projections(self, nodes: Ints) -> Ints:
        """Return the row of `_projections` for each of `nodes`. Negative values are kept."""
        if self._projected_rows is None:
            return nodes
        return np.where(nodes < 0, nodes, self._projected_rows.searchsorted(nodes).astype(int32))
