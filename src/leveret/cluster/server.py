"""The actor that serves one replica of one shard.

Every call carries its manifest entry. So a restarted actor needs no initialization, and a search
uses its own manifest, regardless of later writes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leveret.cluster import calibration, packing, runtime, shards
from leveret.cluster.manifest import Shard
from leveret.cluster.storage import Storage
from leveret.index.audit import Auditor
from leveret.index.filters import Filter, IdFilter
from leveret.index.radius import RangeResults
from leveret.index.request import SearchRequest
from leveret.index.snapshot import IndexSnapshot
from leveret.inputs.types import IdArray

# Not the default thread count: Ray sets OMP_NUM_THREADS=1 in an actor that claims no CPU.
from leveret.kernels.processors import count_processors
from leveret.serialization.mapping import FileGuard

_MAX_CACHED_SNAPSHOTS = 3  # versions of one file: searches overlap only the latest writes
_MAX_CACHED_FILTERS = 16  # trades memory against fetching and calibrating a filter again


@dataclass(frozen=True)
class AllowList:
    """The ids of `allow=`. With a `token`, `keys` is a reference into Ray's object store."""

    keys: Any
    token: str | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self.token else self.keys.nbytes


def _guard_file(method: Callable[..., Any]) -> Callable[..., Any]:
    """Raise FormatError if the mapped shard has been overwritten. The next call loads it again."""

    @wraps(method)
    def call(server: "ShardServer", *args: Any) -> Any:
        if server._guard.modified_path is not None:
            server._guard, server._loaded, server._snapshots = FileGuard(server._mmap), None, {}
        return server._guard.run(method, server, *args)

    return call


class ShardServer:
    def __init__(self, storage: Storage, mmap: bool, audit: str = "adapt") -> None:
        self._storage, self._mmap, self._auditor = storage, mmap, Auditor(audit)
        self._guard = FileGuard(shares_pages=mmap)
        self._loaded: tuple[tuple[str, int], IndexSnapshot] | None = None
        self._snapshots: dict[Shard, IndexSnapshot] = {}
        self._filters: dict[str, Filter] = {}

    def acknowledge_heartbeat(self) -> None:
        """Respond on a separate thread, which distinguishes a busy actor from a failed one."""

    def load(self, shard: Shard) -> None:
        self._get_snapshot(shard)

    @_guard_file
    def search(
        self,
        shard: Shard,
        request: SearchRequest,
        allow: AllowList | None,
        threads: int,
        *chunks: Any,
    ) -> tuple[NDArray[Any], NDArray[np.float32]]:
        queries, request = packing.unpack_queries(chunks), self._localize(request, allow, threads)
        ids, distances = self._get_snapshot(shard).search_parsed(queries, request)
        return packing.pack_ids(ids), distances

    @_guard_file
    def search_range(
        self, shard: Shard, params: Any, allow: AllowList | None, threads: int, *chunks: Any
    ) -> RangeResults:
        (radius, request), queries = params, packing.unpack_queries(chunks)
        request = self._localize(request, allow, threads)
        return self._get_snapshot(shard).range_search(queries, radius, request)

    @_guard_file
    def get_audited_recalls(self, shard: Shard) -> list[float]:
        return self._get_snapshot(shard).get_audited_recalls()

    @_guard_file
    def contains_ids(self, shard: Shard, keys: IdArray) -> NDArray[np.bool_]:
        return self._get_snapshot(shard).find_rows(keys) >= 0

    @_guard_file
    def get_vectors(self, shard: Shard, keys: IdArray) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """Return the indices into `keys` of the ids in this shard, and their vectors."""
        snapshot = self._get_snapshot(shard)
        indices = np.flatnonzero((rows := snapshot.find_rows(keys)) >= 0)
        return indices, snapshot.get_vectors(rows[indices])

    @_guard_file
    def write_tombstones(self, shard: Shard, keys: IdArray, names: dict[int, str]) -> Shard:
        """Return the shard's entry without `keys`. It takes effect only once it is published."""
        snapshot = self._get_snapshot(shard)
        rows = np.unique(snapshot.find_rows(keys))
        if not len(rows := rows[rows >= 0]):
            return shard
        return shards.save_tombstones(self._storage, names[shard.number], shard, snapshot, rows)

    @_guard_file
    def sample_rows(self, shard: Shard, total: int, threads: int) -> calibration.ShardSample:
        threads = min(threads, count_processors())
        return calibration.sample_shard(self._get_snapshot(shard), shard.number, total, threads)

    def _get_snapshot(self, shard: Shard) -> IndexSnapshot:
        return _get_or_create_lru(
            self._snapshots, shard, _MAX_CACHED_SNAPSHOTS, lambda: self._open_snapshot(shard)
        )

    def _open_snapshot(self, shard: Shard) -> IndexSnapshot:
        if self._loaded is None or self._loaded[0] != (shard.file, shard.checksum):
            self._loaded = None  # two shards may not fit in memory
            self._snapshots.clear()
            loaded = shards.load(self._storage, shard, self._mmap, self._guard)
            self._loaded = (shard.file, shard.checksum), loaded.with_auditor(self._auditor)
        snapshot = shards.apply_tombstones(self._storage, shard, self._loaded[1])
        return calibration.apply_cross_shard_calibration(self._storage, shard, snapshot)

    def _localize(
        self, request: SearchRequest, allow: AllowList | None, threads: int
    ) -> SearchRequest:
        """Return `request` with this node's filter and thread count."""
        threads = min(threads, count_processors())
        return request._replace(allow=self._get_filter(allow), threads=threads)

    def _get_filter(self, allow: AllowList | None) -> Filter | None:
        if allow is None or allow.token is None:
            return None if allow is None else IdFilter(allow.keys)
        fetch = runtime.connect().get
        return _get_or_create_lru(
            self._filters, allow.token, _MAX_CACHED_FILTERS, lambda: IdFilter(fetch(allow.keys))
        )


def _get_or_create_lru[K, V](
    cache: dict[K, V], key: K, capacity: int, create: Callable[[], V]
) -> V:
    cache[key] = cache.pop(key) if key in cache else create()
    if len(cache) > capacity:
        del cache[next(iter(cache))]
    return cache[key]
