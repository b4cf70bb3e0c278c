"""The linker of a lean graph, which decodes the nodes that it compares."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import float32, int32

from leveret.kernels.bitset import has_rows
from leveret.kernels.jit import BoundKernel
from leveret.kernels.memory import CACHE_LINE
from leveret.kernels.simd import Floats, Ints
from leveret.kernels.threads import iter_ranges
from leveret.methods.graph.edges import UNCHANGED
from leveret.methods.graph.linker import Linker, NodePruner, grow_nodes
from leveret.methods.graph.traversal_state import TraversalArgs, TraversalParams
from leveret.methods.graph_toolkit.prune import FILL_ALPHAS, Pruner
from leveret.methods.lean_graph.data import LeanGraphData
from leveret.methods.lean_graph.nodes import NORM_SQ
from leveret.methods.lean_graph.traversal import bind_traversal
from leveret.store.int8_codes import Codes

_DECODED_BYTES = 1 << 21  # at a time, so that they stay in cache


class LeanLinker(Linker[LeanGraphData]):
    def get_rows(self, nodes: Ints) -> Ints:
        return self.graph.nodes.rows[nodes]

    def get_norms_sq(self, nodes: Ints) -> Floats:
        return self.graph.nodes.sign_matrix.view(float32)[nodes, NORM_SQ]

    def select_codes(self, nodes: Ints) -> Codes:
        return self.graph.nodes.decode(nodes, self.is_squared)

    def create_pruner(self) -> NodePruner:
        return _DecodingPruner(self)

    def append_nodes(self) -> None:
        old, count = self.graph.nodes, len(self.rows)
        signs = grow_nodes(old.signs, count * old.sign_bytes)
        records = grow_nodes(old.records, count * old.record_bytes + CACHE_LINE)
        nodes, rows = (
            replace(old, signs=signs, records=records),
            np.arange(len(old), count, dtype=int32),
        )
        nodes.encode(len(old), self.rows.codes, rows - self.rows.first_coded_row, self.is_squared)
        nodes.rows[len(old) :] = rows
        self.graph = replace(self.graph, nodes=nodes)

    def prepare_nodes(self, nodes: Ints) -> None:
        """Do nothing, since edges have no codes."""

    def write_neighbors(self, nodes: Ints, neighbors: Ints) -> None:
        indices, ranks = np.nonzero(neighbors != UNCHANGED)
        sources, targets = nodes[indices], neighbors[indices, ranks]
        ids = self.graph.nodes.record_matrix.view(int32)
        ids[sources, ranks] = np.where(targets < 0, sources, targets)

    def _bind_traversal(self, args: TraversalArgs, params: TraversalParams) -> BoundKernel[None]:
        return bind_traversal(args, params, self.graph.nodes, 0)


class _DecodingPruner(NamedTuple):
    linker: LeanLinker

    def prune(self, nodes: Ints, neighbors: Ints, candidates: Ints) -> Ints:
        """Do `Pruner.prune`, a few nodes at a time, on a renumbered copy of their candidates."""
        linker, table = self.linker, np.hstack([nodes[:, None], neighbors, candidates])
        batch_size = _DECODED_BYTES // (table.shape[1] * linker.rows.transform.width) + 1
        for start, stop in iter_ranges(0, len(nodes), batch_size):
            batch = table[start:stop]
            ids, indices = np.unique(np.where(batch < 0, batch[:, :1], batch), return_inverse=True)
            is_holdout = has_rows(linker.holdout_bitset, linker.get_rows(ids))
            rows = replace(linker.rows, count=len(ids), codes=linker.select_codes(ids))
            bitset = np.packbits(is_holdout, bitorder="little")
            parts = (part.astype(int32) for part in np.split(indices, [1, 1 + linker.degree], 1))
            pruned = Pruner.create(rows, linker.degree, bitset, FILL_ALPHAS).prune(*parts)
            neighbors[start:stop] = np.where(pruned < 0, -1, ids[pruned])
        return neighbors
