"""The rows, search index and calibration of an index at one moment.

A writer builds a new `IndexData` and publishes it with one assignment, so readers take no lock.
Its fields never change, but successive versions share arrays: new rows are appended to spare
capacity, and a graph insert rewrites the edges of existing nodes in place. A reader of an older
version may see those edges, and ignores any that lead past its own rows. An interrupted write
therefore leaves the set of rows as it was, though a graph's edges may have changed.

Rows that the search index does not hold yet are *pending*, and every search scans them.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from leveret.index.calibration import Calibration
from leveret.index.config import IndexConfig
from leveret.kernels.simd import Floats
from leveret.methods.base import REBUILD_GROWTH
from leveret.methods.lean_graph.index import LeanGraphIndex
from leveret.methods.registry import AnySearchIndex
from leveret.scan.scorer import can_score
from leveret.store.rows import Rows
from leveret.store.vectors import Vectors


@dataclass(frozen=True)
class IndexData:
    """Everything that a search reads, except the ids."""

    planned_config: IndexConfig
    config: IndexConfig  # the same, unless another method was measured to be faster
    rows: Rows
    built_row_count: int  # at the last build or compaction
    search_index: AnySearchIndex | None
    calibration: Calibration | None
    change_count: int  # the rows added or deleted since the last calibration
    sample_queries: Vectors | None  # those passed to `Index.calibrate`

    @property
    def sample_matrix(self) -> Floats | None:
        return None if self.sample_queries is None else self.sample_queries.matrix

    @property
    def sample_bytes(self) -> int:
        return 0 if self.sample_queries is None else self.sample_queries.data.nbytes

    @property
    def miss_ratio(self) -> float:
        return self.calibration.miss_ratio if self.calibration else 1

    @property
    def component_bytes(self) -> dict[str, int]:
        """The bytes in memory, by component."""
        sizes = Counter(codes=self.rows.codes.data.nbytes)
        sizes["vectors"] = 0 if self.config.is_on_disk else self.rows.vectors.data.nbytes
        sizes.update(self.search_index.component_bytes if self.search_index else {})
        return {**sizes, "queries": self.sample_bytes}

    def is_outgrown(self, row_count: int) -> bool:
        """Return True if growth to `row_count` rows calls for a rebuild."""
        if self.search_index is None:
            return row_count >= REBUILD_GROWTH * self.built_row_count
        return self.search_index.needs_rebuild(self.built_row_count, row_count)

    def finalize(self) -> "IndexData":
        """Return the data in a state that can be saved."""
        return replace(self, search_index=self.search_index and self.search_index.finalize())

    def get_vectors(self, row_numbers: NDArray[np.integer]) -> Floats:
        """Return the vectors of these rows, decoding those that were not kept."""
        rows, vectors = self.rows, self.rows.vectors
        if rows.has_vectors:
            return vectors.take(row_numbers)
        offsets = row_numbers - (len(rows) - len(vectors))
        if self.search_index is None or not (is_dropped := offsets < 0).any():
            return vectors.take(offsets)
        result = np.empty((len(row_numbers), vectors.dim), np.float32)
        result[~is_dropped] = vectors.take(offsets[~is_dropped])
        points = self.search_index.reconstruct(row_numbers[is_dropped])
        result[is_dropped] = rows.transform.invert(points, vectors.dim)
        return result

    def is_valid(self) -> bool:
        rows, search_index = self.rows, self.search_index
        return (
            (search_index is None or search_index.is_exact) == (self.calibration is None)
            and (can_score(rows) if search_index is None else search_index.is_compatible(rows))
            and isinstance(search_index, LeanGraphIndex) == self.config.is_lean
            and (self.config.drops_codes or not self.config.is_lean or rows.first_coded_row == 0)
            and rows.has_vectors == self.config.keeps_vectors
            and (self.sample_queries is None or self.sample_queries.dim == rows.vectors.dim)
        )
