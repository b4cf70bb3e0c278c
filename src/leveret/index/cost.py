"""The cost model of the planner, of filters, of calibration and of the choice of graph or IVF.

The unit is one byte that a search index reads at random, per query. Calibration counts those bytes
for the index, and a scan's sequential bytes are converted at fixed speed ratios. The ratios are
constants, not timings, so that the same call always gets the same plan and the same results.
"""

import math
from typing import NamedTuple

from leveret.kernels.simd import get_instruction_set
from leveret.methods.ivf.index import estimate_min_ivf_cost
from leveret.scan.candidates import TILE_QUERIES
from leveret.store.rows import Rows

# Bytes per second relative to a graph traversal. A tiled scan shares each row among its queries.
_SCAN_SPEED = 2
_TILE_SPEEDS = {"avx512-vnni": 40, "avx2-vnni": 20, "avx512": 26, "avx2": 16, "neon-dotprod": 10}
_VECTOR_TILE_SPEED = 4  # for metrics that have no int8 codes
_IVF_BATCH_COST_RATIO = 0.25  # an exhaustive IVF search in a batch, relative to a single one
_TREE_OVERHEAD_ROWS = 16  # what a tree search visits besides its k results
_MIN_IVF_TRIAL_COST = 1 << 19  # a cheaper search would not repay a second build and its compilation
MAX_IVF_COST_RATIO = 0.8  # IVF replaces a graph only by a clear margin, as both costs are estimates
FILTER_CALIBRATION_SCANS = 150  # the cost of calibrating a filter, in single-query scans


class CostModel(NamedTuple):
    """The costs of searching the live rows of an index, or those that a filter allows."""

    row_count: int  # including deleted rows and those that the filter excludes
    live_count: int
    scan_bytes: int
    tile_speed: float = _SCAN_SPEED
    has_vectors: bool = True  # False if only IVF codes are kept, so that no exact scan exists
    has_all_codes: bool = True  # False if a scan must encode the rows or read their vectors

    @staticmethod
    def from_rows(rows: Rows) -> "CostModel":
        code_speed = _TILE_SPEEDS.get(get_instruction_set(), _SCAN_SPEED)
        speed = code_speed if rows.transform.width else _VECTOR_TILE_SPEED
        sizes = len(rows), rows.live_count, rows.scan_bytes
        return CostModel(*sizes, speed, rows.has_vectors, rows.first_coded_row == 0)

    @property
    def scan_cost(self) -> float:
        """The cost of an exact scan for a single query."""
        return self.scan_bytes / _SCAN_SPEED

    @property
    def tile_cost(self) -> float:
        """The cost of an exact scan for each query of a large batch."""
        return self.scan_bytes / self.tile_speed

    def is_scan_cheaper_than_tree(self, k: int) -> bool:
        """Return True if a scan reads fewer rows than a tree, which visits excluded rows too."""
        return self.live_count**2 < (k + _TREE_OVERHEAD_ROWS) * self.row_count

    def get_min_scan_batch_size(self, index_cost: float) -> float:
        """Return the batch size from which a scan beats `index_cost` per query, or infinity."""
        if index_cost < self.tile_cost or not self.has_all_codes:
            return math.inf
        return max(TILE_QUERIES * self.tile_cost, self.scan_cost) / index_cost

    def can_filtered_index_beat_scan(self, unfiltered_cost: float) -> bool:
        """Return False if a scan must win: a filter multiplies cost by 1/√selectivity or more."""
        min_cost = unfiltered_cost * (self.row_count / self.live_count) ** 0.5
        return min_cost <= self.scan_cost or not self.has_vectors

    def count_equivalent_scans(self, query_count: float) -> float:
        """Return the cost of scanning for a batch of `query_count`, in single-query scans."""
        ratio = self.tile_cost / self.scan_cost if self.has_vectors else _IVF_BATCH_COST_RATIO
        return min(query_count, 1 + query_count * ratio)

    def is_ivf_worth_building(self, graph_cost: float, code_width: int) -> bool:
        """Return True if a graph that costs `graph_cost` is slow enough to try IVF beside it."""
        ivf_cost = estimate_min_ivf_cost(self.row_count, code_width)
        return graph_cost >= max(ivf_cost, _MIN_IVF_TRIAL_COST)
