"""Apply an add or a delete: append the change, then run the plan from `maintenance_planner`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leveret.codecs.rabitq import RaBitQ
from leveret.errors import InputError
from leveret.index.build import (
    BuildContext,
    build_index_data,
    drop_redundant_data,
    make_sample,
    recalibrate,
    with_float64,
)
from leveret.index.config import DataShape, IndexConfig, Settings, adapt_to_gpu, select_empty_config
from leveret.index.data import IndexData
from leveret.index.maintenance_planner import IndexState, MaintenancePlan, plan_maintenance
from leveret.kernels import bitset
from leveret.kernels.simd import Bytes, Doubles
from leveret.methods.erasure import Erasure
from leveret.methods.ivf.erase import erase_from_lists
from leveret.methods.ivf.index import IVFIndex
from leveret.methods.settings import require_supported_dim
from leveret.store import float64_rows
from leveret.store.ids import Ids
from leveret.store.int8_codes import Codes
from leveret.store.precision import needs_float64, require_distinct_in_float32
from leveret.store.rows import NO_DOUBLES, Rows
from leveret.store.vectors import (
    MAX_TEMPORARY_BYTES,
    Vectors,
    find_min_itemsize,
    require_finite_as_float32,
)

MAX_ROWS = 2**31 - 2  # row numbers are int32


class Change(NamedTuple):
    """One add or delete."""

    matrix: NDArray[Any]  # the rows to append
    deleted_rows: NDArray[np.integer]  # distinct and live, including those that an add replaces
    keep_float64: bool  # keep a float64 `matrix` as such even if float32 would suffice


def apply_changes(
    old: IndexData | None, ids: Ids, change: Change, context: BuildContext
) -> tuple[IndexData, Ids]:
    """Return the data and the ids after `change`. `ids` already includes the new rows."""
    matrix, settings, threads = change.matrix, context.settings, context.threads
    if ids.count > MAX_ROWS:
        raise InputError(f"an index holds at most {MAX_ROWS:,} rows, not {ids.count:,}")
    vectors = old.rows.vectors if old else Vectors.allocate(0, matrix.shape[1], 1)
    require_supported_dim(settings.method, vectors.dim)  # on the first add, not at a later build
    tombstones = bitset.add_rows(old.rows.tombstones if old else bitset.EMPTY, change.deleted_rows)
    shape = _compute_shape(old, vectors, ids, change, settings)
    if old and not shape.row_count:
        return _make_empty_data(old, settings), Ids(0, ids.next_id)
    if context.device:
        context = context._replace(settings=adapt_to_gpu(settings, shape))
    state = _get_state(old, change, shape) if old else None
    plan = plan_maintenance(state, context.settings, shape)
    config = plan.config
    if shape.is_float64:
        require_finite_as_float32(matrix, "row")

    if plan.rebuild:
        live_rows = bitset.find_unset_rows(tombstones, ids.count) if len(tombstones) else None
        ids = ids if live_rows is None else ids.select(live_rows)
        if shape.is_float64:
            return _build_float64(old, tombstones, matrix, config, context), ids
        vectors = _append_vectors(vectors, matrix, plan, threads)
        vectors = vectors if live_rows is None else vectors.select(live_rows, config.is_on_disk)
        return build_index_data(config, vectors, old.sample_queries if old else None, context), ids

    assert old is not None and state is not None
    originals = NO_DOUBLES
    if shape.is_float64:
        if old.rows.has_vectors:
            originals = float64_rows.append_originals(old.rows.originals, matrix, config.is_on_disk)
        matrix = float64_rows.round_rows(matrix, settings.metric.kind, old.rows.origin)
    vectors = _append_vectors(vectors, matrix, plan, threads)
    rows = replace(
        old.rows, count=ids.count, vectors=vectors, tombstones=tombstones, originals=originals
    )
    if len(matrix) and not plan.merge:
        rows = rows.encode_from(old.rows.first_coded_row, threads)
    data = replace(old, rows=rows, change_count=state.change_count)
    if plan.requantize:
        data = _requantize(data, config, threads)
    if plan.merge:
        data = _merge_pending_rows(data, settings.seed, threads)
    if plan.compact:
        data, ids = _compact(data, ids, threads)
    return recalibrate(data, threads) if plan.recalibrate else data, ids


def _compute_shape(
    old: IndexData | None, vectors: Vectors, ids: Ids, change: Change, settings: Settings
) -> DataShape:
    """Return the shape of the live rows after `change`. `vectors` are those stored before it."""
    matrix, deleted_rows, keep_float64 = change
    live_count = (old.rows.live_count if old else 0) + len(matrix) - len(deleted_rows)
    is_float64 = old is not None and old.rows.is_float64
    if not is_float64 and (old is None or old.rows.has_vectors):
        is_float64 = needs_float64(matrix, settings.metric.kind, vectors.matrix, keep_float64)
    min_itemsize = find_min_itemsize(matrix) if settings.memory and not is_float64 else 4
    itemsize, id_bytes = max(vectors.itemsize, min_itemsize), ids.nbytes / ids.count
    sample_bytes = old.sample_bytes if old else 0
    return DataShape(live_count, vectors.dim, itemsize, sample_bytes, is_float64, id_bytes)


def _get_state(old: IndexData, change: Change, shape: DataShape) -> IndexState:
    search_index, added_count = old.search_index, len(change.matrix)
    row_count = len(old.rows) + added_count
    return IndexState(
        old.planned_config,
        row_count,
        old.built_row_count,
        added_count,
        old.change_count + max(added_count, len(change.deleted_rows)),
        0 if search_index is None else row_count - len(search_index),
        math.inf if search_index is None else search_index.get_max_pending_rows(row_count),
        old.is_outgrown(row_count),
        shape.is_float64 and not old.rows.is_float64,
    )


def _append_vectors(
    vectors: Vectors, matrix: NDArray[Any], plan: MaintenancePlan, threads: int
) -> Vectors:
    """Return `vectors` and then `matrix`, which is not copied if the plan is about to drop it."""
    config, indexes_all_rows = plan.config, plan.rebuild or plan.merge or plan.compact
    if indexes_all_rows and not config.keeps_vectors and not len(vectors):
        return Vectors.borrow(matrix, "row", threads)
    if not len(matrix) and not indexes_all_rows:
        return vectors
    is_large_temporary = not config.keeps_vectors and 4 * matrix.size > MAX_TEMPORARY_BYTES
    return vectors.extend(matrix, threads, is_large_temporary or config.is_on_disk)


def _build_float64(
    old: IndexData | None,
    tombstones: Bytes,
    matrix: NDArray[Any],
    config: IndexConfig,
    context: BuildContext,
) -> IndexData:
    """Build on the rows of `old` that are not in `tombstones` and on `matrix`, at a new origin."""
    metric, keeps_vectors = context.settings.metric.kind, config.keeps_vectors
    size = 8 * (matrix.size + (old.rows.vectors.matrix.size if old else 0))
    on_disk = config.is_on_disk or (size > MAX_TEMPORARY_BYTES and not keeps_vectors)
    if old or keeps_vectors:
        old_rows = replace(old.rows, tombstones=tombstones) if old else None
        matrix = float64_rows.join_live_rows(old_rows, matrix, on_disk)
    origin = float64_rows.fit_origin(matrix, metric)
    if not keeps_vectors:
        require_distinct_in_float32(matrix, metric, origin)
    vectors = float64_rows.build_vectors(matrix, metric, origin, on_disk)
    data = build_index_data(config, vectors, _rebase_sample(old, origin), context)
    return with_float64(data, origin, matrix.reshape(-1) if keeps_vectors else NO_DOUBLES)


def _rebase_sample(old: IndexData | None, origin: Doubles) -> Vectors | None:
    """Return the calibration queries of `old` as offsets from another `origin`."""
    if old is None or old.sample_queries is None:
        return None
    queries = float64_rows.restore_queries(old.sample_queries.matrix, old.rows)
    return make_sample(queries, old.rows.transform.metric, origin, 1)


def _make_empty_data(old: IndexData, settings: Settings) -> IndexData:
    transform, config = old.rows.transform, select_empty_config(settings)
    vectors = Vectors.allocate(0, old.rows.vectors.dim, 1)
    codes = Codes.allocate(0, transform.width)
    rows = Rows(0, vectors, transform, codes, bitset.EMPTY, old.rows.device)
    return IndexData(config, config, rows, 0, None, None, 0, _rebase_sample(old, NO_DOUBLES))


def _merge_pending_rows(data: IndexData, seed: int, threads: int) -> IndexData:
    assert data.search_index is not None
    first_coded_row = len(data.search_index) if data.config.drops_codes else 0
    rows = data.rows if data.config.codec else data.rows.encode_from(first_coded_row, threads)
    search_index = data.search_index.extend(rows, np.random.default_rng([seed, len(rows)]), threads)
    return replace(data, rows=drop_redundant_data(rows, data.config), search_index=search_index)


def _requantize(data: IndexData, config: IndexConfig, threads: int) -> IndexData:
    """Reduce the codes of an index without vectors, which is always IVF, to `config`'s bits."""
    assert isinstance(data.search_index, IVFIndex) and isinstance(config.codec, RaBitQ)
    search_index = data.search_index.requantize(config.codec, data.rows.transform, threads)
    return replace(data, planned_config=config, config=config, search_index=search_index)


def _compact(data: IndexData, ids: Ids, threads: int) -> tuple[IndexData, Ids]:
    """Remove the deleted rows of an index without vectors, which is always IVF."""
    rows, search_index = data.rows, data.search_index
    assert isinstance(search_index, IVFIndex)
    if len(rows.tombstones):
        live_rows = bitset.find_unset_rows(rows.tombstones, len(rows))
        # No tombstone will be left to tell a later save which centroids copy a deleted row.
        search_index = erase_from_lists(search_index, Erasure.create(rows, False, threads))
        search_index, ids = search_index.compact(live_rows, threads), ids.select(live_rows)
        rows = replace(rows, count=len(live_rows), tombstones=bitset.EMPTY)
    return replace(data, rows=rows, built_row_count=len(rows), search_index=search_index), ids
