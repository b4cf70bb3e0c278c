"""Remove the ids and vectors of deleted rows from what is saved or pickled, without a rebuild.

Row numbers and tombstones stay. Each deleted row is overwritten with the vector and code of a live
row, its *donor*, and each method then rewrites what it derived from that row. Every array that
changes is copied first, since other threads may be searching the original.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leveret.index.config import Settings
from leveret.index.data import IndexData
from leveret.kernels.memory import CACHE_LINE, copy_array
from leveret.kernels.processors import count_default_threads
from leveret.kernels.threads import iter_ranges, run_parallel
from leveret.methods.erasure import Erasure, select_graph_donors
from leveret.methods.graph.erase import erase_from_graph
from leveret.methods.graph.index import GraphIndex
from leveret.methods.hnsw.erase import erase_from_hnsw
from leveret.methods.hnsw.index import HNSWIndex
from leveret.methods.ivf.erase import erase_from_lists
from leveret.methods.ivf.index import IVFIndex
from leveret.methods.lean_graph.erase import erase_from_lean_graph, select_lean_donors
from leveret.methods.lean_graph.index import LeanGraphIndex
from leveret.methods.registry import AnySearchIndex
from leveret.methods.spatial.erase import erase_from_spatial
from leveret.methods.voting.erase import erase_from_buckets
from leveret.methods.voting.index import VotingIndex
from leveret.store.ids import Ids, StoredIds
from leveret.store.int8_codes import Codes, Transform
from leveret.store.rows import Rows

_CHUNK_BYTES = 1 << 20  # bounds the temporary copies


def erase_deleted_rows(
    ids: Ids, data: IndexData | None, settings: Settings
) -> tuple[StoredIds, IndexData | None]:
    """Return the ids and the data to store, which hold nothing of a deleted or replaced row."""
    if data is None:
        return ids.to_stored(), None
    rows = data.rows
    if not len(rows):
        return ids.to_stored(), replace(data, rows=_reset_transform(rows))
    if rows.live_count == len(rows):
        return ids.to_stored(), replace(data, rows=_clear_code_padding(rows))

    # A temporary file takes the copies of an index that must stay within a memory budget.
    erasure = Erasure.create(rows, settings.memory is not None, count_default_threads())
    search_index = data.search_index
    if isinstance(search_index, GraphIndex):
        graph = search_index.graph
        select_graph_donors(erasure, graph.edges.targets, graph.next_duplicate, graph.holdout_rows)
    elif isinstance(search_index, LeanGraphIndex):
        select_lean_donors(search_index, erasure)
    elif isinstance(search_index, HNSWIndex):
        layers, targets = search_index.layers, search_index.layers.get_adjacency(0)
        select_graph_donors(erasure, targets, layers.next_duplicate, layers.holdout_rows)
    rows = replace(_erase_vectors(erasure), codes=_erase_codes(erasure))
    if search_index is None and rows.transform.width:
        rows = _refit_transform(rows, settings.seed, erasure.threads)
    search_index = search_index and _erase_from_index(search_index, rows, erasure)
    return ids.to_stored(erasure.is_deleted), replace(data, rows=rows, search_index=search_index)


def _erase_from_index(search_index: AnySearchIndex, rows: Rows, erasure: Erasure) -> AnySearchIndex:
    if isinstance(search_index, GraphIndex):
        return erase_from_graph(search_index, rows, erasure)
    if isinstance(search_index, LeanGraphIndex):
        return erase_from_lean_graph(search_index, rows, erasure)
    if isinstance(search_index, HNSWIndex):
        return erase_from_hnsw(search_index, erasure)
    if isinstance(search_index, IVFIndex):
        return erase_from_lists(search_index, erasure)
    if isinstance(search_index, VotingIndex):
        return erase_from_buckets(search_index, erasure)
    return erase_from_spatial(search_index, erasure)


def _overwrite_deleted_rows(matrix: NDArray[Any], erasure: Erasure) -> None:
    """Copy each donor over its deleted row in `matrix`, which holds the last rows of the index.

    A row whose donor is not in `matrix` is zeroed.
    """
    first_row = len(erasure.is_deleted) - len(matrix)
    deleted = np.flatnonzero(erasure.is_deleted[first_row:])
    for start, stop in iter_ranges(0, len(deleted), _CHUNK_BYTES // max(matrix[:1].nbytes, 1) + 1):
        donors = erasure.donors[first_row + deleted[start:stop]] - first_row
        values = matrix[donors.clip(0)]
        values[donors < 0] = 0
        matrix[deleted[start:stop]] = values


def _erase_vectors(erasure: Erasure) -> Rows:
    rows = erasure.rows
    vectors = replace(rows.vectors, data=erasure.copy_array(rows.vectors.data))
    originals = erasure.copy_array(rows.originals)
    _overwrite_deleted_rows(vectors.matrix, erasure)
    _overwrite_deleted_rows(originals.reshape(-1, vectors.dim), erasure)
    return replace(rows, vectors=vectors, originals=originals, derived={})


def _erase_codes(erasure: Erasure) -> Codes:
    codes = replace(erasure.rows.codes, data=erasure.copy_array(erasure.rows.codes.data))
    codes.data[-CACHE_LINE:] = 0
    _overwrite_deleted_rows(codes.matrix, erasure)
    return codes


def _refit_transform(rows: Rows, seed: int, threads: int) -> Rows:
    """Return `rows` with a new center, after overwriting their codes.

    A flat index may have so few rows that their mean reveals a deleted one.
    """
    transform = Transform.fit(rows.vectors, rows.transform.metric, np.random.default_rng(seed))
    codes = rows.codes

    def encode_chunk(start: int, stop: int) -> None:
        codes.matrix[start:stop] = transform.apply(rows.vectors.slice_rows(start, stop))[0].matrix

    chunk_size = _CHUNK_BYTES // (4 * transform.width) + 1
    run_parallel(encode_chunk, len(rows), chunk_size, threads, "Encoding")
    return replace(rows, transform=transform)


def _reset_transform(rows: Rows) -> Rows:
    """Clear the center of an index whose rows were all deleted. The next add fits a new one."""
    transform = replace(rows.transform, scale=1.0, center=np.zeros(rows.transform.width))
    return replace(rows, transform=transform)


def _clear_code_padding(rows: Rows) -> Rows:
    """Zero the padding after the last code, where a failed add leaves the start of its first."""
    data = rows.codes.data
    if not data[-CACHE_LINE:].any():
        return rows
    return replace(rows, codes=replace(rows.codes, data=copy_array(data[:-CACHE_LINE], len(data))))
