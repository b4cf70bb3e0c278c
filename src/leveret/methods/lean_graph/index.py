"""The `SearchIndex` of `Graph` in its lean layout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from leveret.codecs.base import get_padded_width
from leveret.kernels.memory import CACHE_LINE
from leveret.kernels.threads import iter_ranges
from leveret.methods.base import QueryBatch
from leveret.methods.graph.edges import get_block_bytes
from leveret.methods.graph.index import BaseGraphIndex
from leveret.methods.graph.insert import insert_rows
from leveret.methods.graph.linker import count_max_entry_blocks
from leveret.methods.lean_graph.build import build_lean_graph
from leveret.methods.lean_graph.data import LeanGraphData
from leveret.methods.lean_graph.linker import LeanLinker
from leveret.methods.lean_graph.nodes import get_node_sizes
from leveret.methods.lean_graph.traversal import bind_traversal
from leveret.methods.settings import Graph
from leveret.scan.candidates import CandidateLists
from leveret.scan.int8 import scan_codes
from leveret.store.rows import Rows

_SCAN_MARGIN = 3.0  # standard errors on each of two estimates, which a true neighbour rarely needs
_DECODED_BYTES = 1 << 20  # at a time, so that they stay in cache


@dataclass(frozen=True)
class LeanGraphIndex(BaseGraphIndex):
    graph: LeanGraphData
    scans_own_codes: ClassVar[bool] = True

    @classmethod
    def build(cls, method: Graph, rows: Rows, rng: np.random.Generator, threads: int) -> Self:
        return cls(build_lean_graph(rows, method.degree, rng, threads))

    @staticmethod
    def estimate_max_bytes(method: Graph, row_count: int, dim: int) -> int:
        """Return the size with duplicates and with the most entry points."""
        width = get_padded_width(dim)
        entry_bytes = count_max_entry_blocks(row_count) * get_block_bytes(width)
        return (
            row_count * (sum(get_node_sizes(width, method.degree)) + 4) + entry_bytes + CACHE_LINE
        )

    def is_compatible(self, rows: Rows) -> bool:
        has_codes = rows.first_coded_row in (0, len(self))
        return rows.has_vectors and has_codes and super().is_compatible(rows)

    def extend(self, rows: Rows, rng: np.random.Generator, threads: int) -> Self:
        linker = LeanLinker(rows, self.graph.finalize(), rng, threads)
        insert_rows(linker)
        return replace(self, graph=linker.graph)

    def get_list_capacity(self, k: int) -> int:
        return 16 * k + 1024

    def bind(self, rows: Rows, batch: QueryBatch, effort: float) -> Callable[[], None]:
        args, params = self._prepare_traversal(rows, batch, effort)
        row_bytes = rows.vectors.pitch * rows.vectors.itemsize
        return bind_traversal(args, params, self.graph.nodes, row_bytes)

    def iter_scan(self, rows: Rows, lists: CandidateLists, step_size: int) -> Iterator[int]:
        nodes, is_squared = self.graph.nodes, bool(lists.is_squared)
        lists.radius_gain[:] /= lists.error_scale  # each decoded RADIUS is already a typical error
        for start, stop in iter_ranges(
            0, len(nodes), min(step_size, _DECODED_BYTES // nodes.width + 1)
        ):
            codes = nodes.decode(np.arange(start, stop), is_squared, _SCAN_MARGIN)
            scan_codes(lists, codes, nodes.rows[start:stop].copy(), rows.tombstones)
            yield stop - start
