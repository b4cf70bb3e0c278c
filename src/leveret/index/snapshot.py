"""An index as its readers see it at one moment, with the plans that were made for it.

A snapshot's set of rows never changes. `data` says which arrays it shares with later snapshots.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leveret.errors import InputError, MinHashFileError
from leveret.index import description, radius
from leveret.index.audit import MODES, Auditor, describe_audit
from leveret.index.build import BuildContext, calibrate_on_queries, upgrade_calibration
from leveret.index.config import DataShape, Settings, adapt_to_gpu
from leveret.index.data import IndexData
from leveret.index.deferred_curves import complete_curves
from leveret.index.devices import move_to_device
from leveret.index.erasure import erase_deleted_rows
from leveret.index.executor import BoundPlan, FilterPlanCache, PlanCache
from leveret.index.filters import Filter
from leveret.index.maintenance import Change, apply_changes
from leveret.index.request import SearchRequest
from leveret.index.warm_up import compile_index_kernels
from leveret.inputs.types import IdArray, IdsLike
from leveret.inputs.validation import VectorFormat, check_integer, resolve_threads
from leveret.kernels import bitset
from leveret.kernels.processors import count_default_threads
from leveret.kernels.simd import Floats, Longs, get_instruction_set
from leveret.metrics import BINARY
from leveret.scan.subset import is_small_subset
from leveret.search.refiner import QueryRounder, search_among
from leveret.serialization import archive
from leveret.serialization.mapping import FileGuard
from leveret.serialization.records import from_tree, to_tree
from leveret.serialization.schema import MINHASH_ROOT_TYPE, is_on_disk
from leveret.store.device import Device
from leveret.store.float64_rows import get_matrix, restore_queries
from leveret.store.ids import Ids, StoredIds
from leveret.store.rows import Rows
from leveret.store.vectors import require_finite

_FLOAT64 = np.dtype(np.float64)
_MIN_SAMPLE_QUERIES = 50  # fewer give too wide a confidence interval on recall
NO_IDS: Longs = np.zeros(0, np.int64)


@dataclass(frozen=True)
class _StoredIndex:
    settings: Settings
    vector_format: VectorFormat
    ids: StoredIds
    data: IndexData | None
    audit: str

    def is_valid(self) -> bool:
        return self.audit in MODES


class IndexSnapshot:
    """The settings, data and ids of an index. A write returns a new snapshot."""

    def __init__(
        self,
        settings: Settings,
        vector_format: VectorFormat,
        data: IndexData | None,
        ids: Ids,
        device: Device | None = None,
        auditor: Auditor | None = None,
    ) -> None:
        self.settings, self.data, self.ids, self.string_ids = settings, data, ids, ids.strings
        self.vector_format, self.dtype, self.device = vector_format, vector_format.dtype, device
        self.live_count = data.rows.live_count if data else 0
        self.auditor, self._cache = auditor or Auditor(), None
        if data and self.live_count:
            self._cache = PlanCache(data, ids, settings.recall, self.auditor)
        self.plans = self._cache.plans if self._cache else {}
        self.filter_caches: WeakKeyDictionary[Filter, PlanCache] = WeakKeyDictionary()
        self._is_float64 = bool(data and data.rows.is_float64)
        # The shapes of a single query that needs no parsing: in `dtype`, and in float64.
        shapes = (vector_format.dim,), (1, vector_format.dim)
        self.single_shapes = () if vector_format.unpacked_width == 1 or self._is_float64 else shapes
        self._float64_shapes = () if vector_format.is_binary else shapes

    @staticmethod
    def create_empty(settings: Settings) -> "IndexSnapshot":
        return IndexSnapshot(settings, VectorFormat(settings.metric.kind in BINARY), None, Ids())

    @property
    def storage_dtype(self) -> np.dtype:
        """The dtype in which rows are kept: float64, float32, or uint8 for bits.

        To reproduce it, store rows in the dtype of the snapshot that `apply_changes` returned for
        them, and replay them with `keep_float64=True`. It stays float64 until the index is empty.
        """
        return _FLOAT64 if self._is_float64 else self.dtype

    @property
    def sample_queries(self) -> NDArray[Any] | None:
        """The queries kept for calibration, in the caller's coordinates."""
        if self.data is None or self.data.sample_queries is None:
            return None
        return restore_queries(self.data.sample_queries.matrix, self.data.rows)

    @cached_property
    def _rounder(self) -> QueryRounder:
        assert self.data is not None
        return QueryRounder(self.data.rows)

    def get_vectors(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        """Return these rows in `storage_dtype`: as kept, or decoded if no vectors are kept."""
        if self.data is None:
            return np.empty((0, 0), self.dtype)
        if len(self.data.rows.originals):
            return get_matrix(self.data.rows)[rows]
        vectors = self.data.get_vectors(rows).astype(self.dtype, copy=False)
        return vectors + self.data.rows.origin if self._is_float64 else vectors

    def find_rows(self, keys: IdArray) -> NDArray[np.intp]:
        """Return the live row of each id, or −1."""
        rows = self.ids.find_rows(keys)
        if self.data is not None and len(self.data.rows.tombstones):
            rows[bitset.has_rows(self.data.rows.tombstones, rows)] = -1
        return rows

    def to_device(self, device: Device | None) -> "IndexSnapshot":
        if device:  # raises InputError for settings that no GPU supports, even with no rows
            adapt_to_gpu(self.settings, DataShape(self.live_count, self.vector_format.dim or 0, 4))
        data = self.data and move_to_device(self.data, self.settings, device)
        auditor = Auditor(self.auditor.mode)
        return IndexSnapshot(self.settings, self.vector_format, data, self.ids, device, auditor)

    def with_auditor(self, auditor: Auditor) -> "IndexSnapshot":
        auditor.clear_streams()  # they describe other rows
        contents = self.settings, self.vector_format, self.data, self.ids
        return IndexSnapshot(*contents, self.device, auditor)

    def _make_successor(
        self, vector_format: VectorFormat, data: IndexData, ids: Ids
    ) -> "IndexSnapshot":
        if self.data is None or data.calibration is not self.data.calibration:
            self.auditor.clear_streams()  # an unfinished audit would keep the old rows in memory
        return IndexSnapshot(self.settings, vector_format, data, ids, self.device, self.auditor)

    def apply_changes(
        self,
        vector_format: VectorFormat,
        matrix: NDArray[Any] | None,
        added_ids: IdsLike | None,
        deleted_ids: IdArray,
        threads: int,
        keep_float64: bool = False,
        defers_curves: bool = False,
    ) -> "IndexSnapshot":
        """Return the snapshot after deleting `deleted_ids` and then adding `matrix`.

        Only one thread at a time may call it. With `keep_float64`, a float64 `matrix` is kept as
        such even if float32 would suffice. `defers_curves` suits a snapshot that may not be saved.
        """
        ids, deleted_rows = self.ids, self.find_rows(deleted_ids)
        if matrix is not None and len(matrix):
            ids, replaced_rows = ids.extend(added_ids, len(matrix))
            deleted_rows = np.concatenate([deleted_rows, replaced_rows])
        else:
            matrix = np.empty((0, vector_format.dim or 0), vector_format.dtype)
        if self.data is not None and len(deleted_rows):
            tombstones = self.data.rows.tombstones
            deleted_rows = np.unique(bitset.select_unset_rows(tombstones, deleted_rows))
        else:
            deleted_rows = NO_IDS
        if not len(matrix) + len(deleted_rows):
            return self
        change = Change(matrix, deleted_rows, keep_float64)
        # In the other modes, a result must not depend on when a k was first searched.
        defers_curves = defers_curves and self.auditor.mode == "adapt"
        context = BuildContext(self.settings, threads, self.device, defers_curves)
        data, ids = apply_changes(self.data, ids, change, context)
        return self._make_successor(vector_format, data, ids)

    def calibrate(self, queries: NDArray[Any], threads: int) -> "IndexSnapshot":
        """Return the snapshot calibrated on parsed `queries`."""
        if (count := len(queries)) < _MIN_SAMPLE_QUERIES:
            raise InputError(f"calibrate on at least {_MIN_SAMPLE_QUERIES} queries, not {count}")
        if self.data is None:
            raise InputError("add rows before calibrating")
        data = calibrate_on_queries(self.data, queries, threads)
        return self._make_successor(self.vector_format, data, self.ids)

    def get_allowed_rows(self, allow: Filter | None) -> Rows | None:
        """Return the rows with tombstones for those that `allow` excludes, or None if empty."""
        cache = self._get_cache(allow)
        return cache.rows if cache else None

    def get_plan(self, request: SearchRequest, query_count: float = 1) -> BoundPlan | None:
        """Return the plan for a valid `request`, or None if it has no rows to search."""
        if (cache := self._get_cache(request.allow)) is None or not cache.rows.live_count:
            return None
        # A key that referred to the filter would keep it and its cache alive.
        key = request if request.allow is None else request._replace(allow=None)
        return cache.get_plan(key, query_count)

    def _get_cache(self, allow: Filter | None) -> PlanCache | None:
        if allow is None or self.data is None or not self.live_count:
            return self._cache
        if (cache := self.filter_caches.get(allow)) is None:
            cache = FilterPlanCache(self.data, self.ids, self.settings.recall, self.auditor, allow)
            self.filter_caches[allow] = cache
        return cache

    def search(self, queries: ArrayLike, request: SearchRequest) -> tuple[IdArray, Floats]:
        """Return the ids and distances of `Index.search`, for `queries` as a caller passed them."""
        if type(queries) is np.ndarray and (
            (queries.dtype is self.dtype and queries.shape in self.single_shapes)
            or (queries.dtype is _FLOAT64 and queries.shape in self._float64_shapes)
        ):  # one query with a cached plan needs no parsing; `Index.search` inlines the same
            k, recall, effort, allow, threads = request
            try:
                plans = self.plans if allow is None else self.filter_caches[allow].plans
                plan = plans[k, recall, effort, None, threads]
            except (KeyError, TypeError):
                plan = None
            if plan is not None and plan.is_final:
                if queries.dtype is _FLOAT64:
                    refiner = plan.get_refiner(plan.default_searcher)
                    labels, distances = refiner.search(queries.reshape(1, -1), 1)
                    if queries.ndim == 1:
                        labels, distances = labels[0], distances[0]
                else:
                    labels, distances = plan.default_searcher.search_one(queries)
                return labels if self.string_ids is None else self.string_ids[labels], distances
        tensor = None
        if self.device and self.live_count and not self._is_float64:
            tensor = self.device.get_resident(queries, self.vector_format.dim)
        if tensor is None:
            matrix, is_single, _ = self.vector_format.parse(queries, "query")
        else:
            matrix, is_single = tensor.reshape(-1, self.vector_format.dim), tensor.ndim == 1
        ids, distances = self.search_parsed(matrix, request)
        return (ids[0], distances[0]) if is_single else (ids, distances)

    def search_parsed(self, matrix: NDArray[Any], request: SearchRequest) -> tuple[IdArray, Floats]:
        """Return the ids and distances for a `matrix` of queries from `VectorFormat.parse`."""
        request = request.validate()
        allow, cache, count = request.allow, self._cache, len(matrix)
        if allow is not None and cache and is_small_subset(cache.rows, allow.max_row_count, count):
            subset = allow.find_rows(self.ids, 0)
            rows, distances = search_among(cache.rows, self._rounder, subset, matrix, request.k)
            return self.ids.get_ids(rows), distances
        if plan := self.get_plan(request, count):
            labels, distances = plan.search(matrix, resolve_threads(request.threads))
        else:
            if isinstance(matrix, np.ndarray):
                require_finite(matrix, "query", 0)
            labels, distances = np.empty((count, 0), np.int64), np.empty((count, 0), np.float32)
        return labels if self.string_ids is None else self.string_ids[labels], distances

    def range_search(
        self, matrix: NDArray[Any], limit: float, request: SearchRequest, max_k: float = np.inf
    ) -> radius.RangeResults:
        """Return the rows within distance `limit` of parsed queries. `request.k` is ignored."""
        recall = request.validate().recall or self.settings.recall
        is_exact = recall == 1 or not (self.data and self.data.calibration)

        def search_nearest(queries: NDArray[Any], k: int) -> tuple[IdArray, Floats]:
            return self.search_parsed(queries, request._replace(k=k))

        return radius.range_search(search_nearest, matrix, limit, is_exact, max_k)

    def describe(
        self, k: int = 10, recall: float | None = None, query_count: int = 1
    ) -> dict[str, Any]:
        """Return the dict of `Index.describe`."""
        request = SearchRequest(k, recall).validate()
        query_count = check_integer(query_count, "query_count", 1)
        settings, data = self.settings, self._complete_data()
        method = description.describe_method(data, settings)
        curves = data.calibration if data else None
        stats = self._cache.stats._replace(calibration=curves) if self._cache else None
        plan = description.describe_search_plan(stats, method["method"], request, query_count)
        return {
            "metric": settings.metric.name,
            "rows": self.live_count,
            "dim": self.vector_format.width,
            "ids": "integer" if self.string_ids is None else "string",
            **method,
            "recall": settings.recall,
            "memory": settings.memory,
            "bytes": description.describe_memory(data, self.ids.nbytes),
            "instructions": get_instruction_set(),
            "device": ", ".join(self.device.names) if self.device else "cpu",
            "recall_curve": data.calibration.describe_curves() if data and data.calibration else {},
            "audit": describe_audit(self.get_audited_recalls()),
            "search_plan": plan,
            "maintenance_plan": description.describe_maintenance_plan(data),
        }

    def warm_up(self) -> None:
        """Do the work of `Index.warm_up`."""
        compile_index_kernels(self.settings)
        self._complete_data()

    def _complete_data(self) -> IndexData | None:
        return self.data and complete_curves(self.data, count_default_threads())

    def get_audited_recalls(self) -> list[float]:
        """Return the recalls in the audit log, after finishing the audits that are under way."""
        for cache in filter(None, (self._cache, *self.filter_caches.values())):
            cache.finish_audits()
        return self.auditor.log.get_recalls()

    def to_tree(self) -> Any:
        """Return the tree to store, without deleted rows. Hold the write lock while using it."""
        data = self._complete_data()
        data = data and move_to_device(data, self.settings, None).finalize()
        ids, data = erase_deleted_rows(self.ids, data, self.settings)
        return to_tree(
            _StoredIndex(self.settings, self.vector_format, ids, data, self.auditor.mode)
        )

    @staticmethod
    def read(path: archive.StrPath, mmap: bool, guard: FileGuard | None = None) -> "IndexSnapshot":
        tree = archive.read(path, lambda tree, name: mmap or is_on_disk(tree, name), guard)
        with archive.report_corruption(path):
            if tree["type"] != MINHASH_ROOT_TYPE:
                return IndexSnapshot.from_tree(tree)
        raise MinHashFileError(
            f"{path} holds texts or sets; open it with leveret.MinHashIndex.load"
        )

    @staticmethod
    def from_tree(tree: Any) -> "IndexSnapshot":
        """Return the snapshot that `tree` stores, or raise ValueError if it is inconsistent."""
        stored = from_tree(_StoredIndex, tree)
        data, vector_format, ids = stored.data, stored.vector_format, Ids.from_stored(stored.ids)
        if ids.count != (row_count := len(data.rows) if data else 0):
            raise ValueError(f"id count {ids.count} does not match row count {row_count}")
        metric, dim = stored.settings.metric, vector_format.dim
        is_consistent = vector_format.is_binary == (metric.kind in BINARY)
        if data:
            transform = data.rows.transform
            is_consistent &= data.rows.vectors.dim == dim and transform.metric == metric.kind
            is_consistent &= transform.power == metric.power
        if not is_consistent:
            raise ValueError(f"the rows do not match metric {metric.name} and dim {dim}")
        if data:
            data = upgrade_calibration(data, count_default_threads())
        return IndexSnapshot(stored.settings, vector_format, data, ids, None, Auditor(stored.audit))
