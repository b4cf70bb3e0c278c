"""The `SearchIndex` of the `Graph` method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from leveret.codecs.base import get_padded_width
from leveret.kernels.simd import Ints
from leveret.kernels.tables import BLOCK_ROWS
from leveret.methods.base import MAX_HOLDOUT_ROWS, QueryBatch, SearchIndex
from leveret.methods.erasure import MAX_EFFORT_SCALE
from leveret.methods.graph.build import build_graph
from leveret.methods.graph.data import BaseGraph, GraphData
from leveret.methods.graph.edge_linker import EdgeLinker
from leveret.methods.graph.edges import get_block_bytes
from leveret.methods.graph.insert import insert_rows
from leveret.methods.graph.linker import count_max_entry_blocks
from leveret.methods.graph.traversal import bind_traversal
from leveret.methods.graph.traversal_state import TraversalArgs, TraversalParams
from leveret.methods.graph_toolkit.duplicates import collect_duplicates
from leveret.methods.settings import Graph
from leveret.store.int8_codes import RADIUS
from leveret.store.rows import Rows

_MAX_PENDING_ROWS = 96  # every query scans them, but an insert of fewer is mostly overhead
_REBUILD_GROWTH = 8  # since the last build, whose projection and entry points go stale
_MAX_MERGE_GROWTH = 1.25  # the rows of one insert get few edges to each other
_MAX_BATCH_SIZE, _VISITS_PER_CALL = 128, 1 << 19  # bound the scratch, and the delay of Ctrl-C
# A graph is under-resolved if this fraction of a sample has edges shorter than a few code errors.
_RESOLUTION_SAMPLE_ROWS, _MIN_EDGE_RADII, _UNDER_RESOLVED_FRACTION = 200, 4, 0.05


@dataclass(frozen=True)
class BaseGraphIndex(SearchIndex):
    """The policies that both layouts of a graph share."""

    graph: BaseGraph
    effort_scale: float = 1.0  # see `Erasure.compute_effort_scale`
    writes_nearest_bounds: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.graph)

    @property
    def method(self) -> Graph:
        return Graph(self.graph.adjacency.degree)

    @property
    def component_bytes(self) -> dict[str, int]:
        return {"graph": self.graph.nbytes}

    def is_compatible(self, rows: Rows) -> bool:
        is_valid_scale = 1 <= self.effort_scale <= MAX_EFFORT_SCALE
        return is_valid_scale and self.graph.is_compatible(len(rows), rows.codes.width)

    def finalize(self) -> Self:
        return replace(self, graph=self.graph.finalize())

    def get_max_pending_rows(self, row_count: int) -> int:
        return _MAX_PENDING_ROWS

    def needs_rebuild(self, built_row_count: int, row_count: int) -> bool:
        return row_count >= min(_REBUILD_GROWTH * built_row_count, _MAX_MERGE_GROWTH * len(self))

    def get_holdout_rows(self) -> tuple[Ints, Ints]:
        holdout_rows = self.graph.holdout_rows[:MAX_HOLDOUT_ROWS]
        return holdout_rows, collect_duplicates(self.graph.next_duplicate, holdout_rows)

    def get_min_effort(self, k: int) -> float:
        return max(k / 2, 4)

    def get_batch_size(self, k: int, effort: float) -> int:
        return min(_MAX_BATCH_SIZE, int(_VISITS_PER_CALL / (min(effort, len(self)) + 6 * k)))

    def _prepare_traversal(
        self, rows: Rows, batch: QueryBatch, effort: float
    ) -> tuple[TraversalArgs, TraversalParams]:
        inputs = self.graph, batch.candidate_lists, rows.tombstones, batch.leave_out_rows
        args = TraversalArgs.create(
            *inputs, batch.bytes_read, batch.nearest_bounds, batch.max_bytes
        )
        return args, TraversalParams(effort * self.effort_scale, True, rows.live_count / len(rows))


@dataclass(frozen=True)
class GraphIndex(BaseGraphIndex):
    """A graph with codes on its edges."""

    graph: GraphData

    @classmethod
    def build(cls, method: Graph, rows: Rows, rng: np.random.Generator, threads: int) -> Self:
        return cls(build_graph(rows, method.degree, rng, threads))

    @staticmethod
    def estimate_max_bytes(method: Graph, row_count: int, dim: int) -> int:
        """Return the size with no projection, with duplicates and with the most entry points."""
        block_count = row_count * method.degree // BLOCK_ROWS + count_max_entry_blocks(row_count)
        return block_count * get_block_bytes(get_padded_width(dim)) + 4 * row_count

    def is_compatible(self, rows: Rows) -> bool:
        return rows.first_coded_row == 0 and super().is_compatible(rows)

    def extend(self, rows: Rows, rng: np.random.Generator, threads: int) -> Self:
        linker = EdgeLinker(rows, self.graph.finalize(), rng, threads)
        insert_rows(linker)
        return replace(self, graph=linker.graph)

    def is_under_resolved(self, rows: Rows) -> bool:
        """Return True if many rows are too close together for their 8-bit codes to rank them."""
        nodes = self.graph.holdout_rows[:_RESOLUTION_SAMPLE_ROWS]
        linker = EdgeLinker(rows, self.graph, np.random.default_rng(0), 1)
        sources, targets = linker.decode_endpoints(nodes)
        lengths = np.median(np.linalg.norm(targets[:, :BLOCK_ROWS] - sources, axis=2), axis=1)
        is_short = lengths < _MIN_EDGE_RADII * rows.codes.headers[nodes, RADIUS]
        return bool(is_short.mean() > _UNDER_RESOLVED_FRACTION)

    def bind(self, rows: Rows, batch: QueryBatch, effort: float) -> Callable[[], None]:
        return bind_traversal(*self._prepare_traversal(rows, batch, effort), rows.codes)
