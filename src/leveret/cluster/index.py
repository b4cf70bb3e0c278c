"""An open sharded index. A call reads one manifest, queries its shards and merges the results."""

import logging
import random
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leveret.cluster import manifest, packing, runtime
from leveret.cluster.errors import ClusterError, MissingFileError, ShardUnavailableError
from leveret.cluster.manifest import Manifest
from leveret.cluster.replicas import ReplicaPool
from leveret.cluster.server import AllowList, ShardServer
from leveret.cluster.storage import open_storage
from leveret.cluster.summary import describe_manifest
from leveret.cluster.writes import Transaction
from leveret.errors import BusyError, InputError, LeveretError, UnknownIdError
from leveret.index.audit import describe_audit, parse_audit_mode
from leveret.index.radius import RangeResults
from leveret.index.request import SearchRequest
from leveret.inputs.types import IdsLike
from leveret.inputs.validation import check_bool, check_integer, check_positive, check_radius
from leveret.kernels.locks import ProcessLocalLock, WriterLock
from leveret.search.neighbors import Neighbors, merge_neighbors
from leveret.serialization.archive import StrPath
from leveret.store.ids import parse_ids, require_id_kind
from leveret.store.vectors import require_finite_as_float32

_MAX_BACKOFF_SECONDS = 0.2  # a longer random delay gives fewer repeated conflicts, but more latency


class PartialNeighbors(Neighbors):
    """A result without the rows of the shards in `missing`. It is complete if that is empty."""

    missing: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, missing={self.missing})"


class _ManifestState(NamedTuple):
    raw_manifest: tuple[int, bytes]  # generation and file content
    manifest: Manifest
    threads: int  # the default for each actor


class ShardedIndex:
    """A sharded index, served by one Ray actor per shard and replica until it is closed.

    `cluster.open` is this class. Any number of threads and handles may search and write. Each call
    sees a single manifest.

    Args:
        path: The directory or fsspec URL that `build` wrote.
        replicas: The number of actors per shard.
        timeout: Seconds to wait for a shard that sends no heartbeat, or for another writer.
        mmap: Memory-map the shard files instead of loading them.
        storage_options: Options for fsspec.
        actor_options: Options for Ray's actors, such as `resources`.
        audit: As for `Index`. Each actor audits its own shard.

    Raises:
        FormatError: `path` has no index, or an unfinished or corrupt one.
        ClusterError: Ray is unreachable, or no shard responds.

    Example:
        >>> from leveret import cluster
        >>> with cluster.open("items", replicas=2) as index:  # doctest: +SKIP
        ...     ids, distances = index.search(np.eye(8), k=3)
    """

    def __init__(
        self,
        path: StrPath,
        replicas: int = 1,
        *,
        timeout: float = 60.0,
        mmap: bool = False,
        storage_options: dict[str, Any] | None = None,
        actor_options: dict[str, Any] | None = None,
        audit: str = "adapt",
    ) -> None:
        replicas, mmap = check_integer(replicas, "replicas", 1), check_bool(mmap, "mmap")
        timeout, audit = check_positive(timeout, "timeout"), parse_audit_mode(audit)
        self._storage = storage = open_storage(path, storage_options)
        manifest.parse(storage, *manifest.read_latest(storage))  # fails before Ray starts
        self._pool = pool = ReplicaPool(
            storage, replicas, mmap, timeout, actor_options or {}, audit
        )
        self._state: _ManifestState | None = None
        self._cache_expiry = 0.0
        self._needs_purge = False  # True once this handle has deleted or replaced rows
        self._refresh_lock, self._write_lock = ProcessLocalLock(), WriterLock()

        def load_shards(state: _ManifestState) -> None:
            # Searches report an unavailable shard, since they may accept a partial result.
            pool.call_shards(state.manifest.shards, ShardServer.load, partial=True)

        try:
            self._run_read(load_shards)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the actors, after a `purge` if this handle has deleted or replaced rows.

        Every write is already stored, so a failed purge is logged instead of raised.
        """
        try:
            if self._needs_purge:
                if not runtime.is_connected():
                    raise ClusterError("Ray has been shut down")
                self.purge()
        except (LeveretError, OSError) as error:
            message = "leveret: deleted rows remain in the files of %s until purge() succeeds: %s"
            logging.getLogger("leveret").warning(message, self._storage, error)
        finally:
            self._needs_purge = False
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is KeyboardInterrupt:  # a purge can take minutes
            self._needs_purge = False
        self.close()

    @property
    def metric(self) -> str:
        """The name of the metric."""
        return self._get_state().manifest.header.settings.metric.name

    @property
    def dim(self) -> int | None:
        """The width of a row."""
        return self._get_state().manifest.header.vector_format.width

    def __len__(self) -> int:
        return self._get_state().manifest.live_count

    def __contains__(self, key: object) -> bool:
        try:
            keys = parse_ids([key])[0]
        except InputError:
            return False

        def contains_key(state: _ManifestState) -> bool:
            is_same_kind = (keys.dtype == object) == state.manifest.header.has_string_ids
            shards = state.manifest.shards if is_same_kind else ()
            masks = self._pool.call_shards(shards, ShardServer.contains_ids, keys)
            return any(mask[0] for mask in masks.values())

        return self._run_read(contains_key)

    def __repr__(self) -> str:
        return f"<leveret.cluster.ShardedIndex at {self._storage}>"

    def describe(self) -> dict[str, Any]:
        """Return the dict of `cluster.describe`. Its "audit" pools the shards that respond."""

        def describe_state(state: _ManifestState) -> dict[str, Any]:
            shards, logs = [shard for shard in state.manifest.shards if shard.is_calibrated], {}
            with suppress(ShardUnavailableError):
                logs = self._pool.call_shards(shards, ShardServer.get_audited_recalls, partial=True)
            audit = describe_audit([recall for log in logs.values() for recall in log])
            return describe_manifest(state.manifest) | {"audit": audit}

        return self._run_read(describe_state)

    def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        *,
        recall: float | None = None,
        effort: float | None = None,
        allow: IdsLike | AllowList | None = None,
        threads: int | None = None,
        partial: bool = False,
    ) -> Neighbors:
        """Return the `k` nearest rows of all shards to each query.

        Args:
            queries: Shape (n, dim), or (dim,) for one query.
            k: As for `Index.search`, and so are `recall` and `effort`.
            allow: The ids that may be returned, or the result of `filter`.
            threads: Threads per shard.
            partial: Skip unavailable shards, and list their numbers in the result's `missing`.

        Returns:
            Ids and float32 distances of shape (n, k), or (k,) for one query, nearest first.

        Raises:
            InputError: An argument is invalid.
            ShardUnavailableError: A shard does not respond or, with `partial`, none does.
        """
        request, allow_list = SearchRequest(k, recall, effort).validate(), _as_allow_list(allow)

        def search_shards(state: _ManifestState) -> Neighbors:
            matrix, is_single, _ = state.manifest.header.vector_format.parse(queries, "query")
            results, missing = self._query_shards(
                state, ShardServer.search, matrix, request, allow_list, threads, partial
            )
            results = results or [_make_empty_result(state.manifest, len(matrix), request.k)]
            merged = merge_neighbors(results, request.k)
            return _make_result((array[0] if is_single else array for array in merged), missing)

        return self._run_read(search_shards)

    def within(
        self,
        queries: ArrayLike,
        radius: float,
        *,
        recall: float | None = None,
        allow: IdsLike | AllowList | None = None,
        threads: int | None = None,
        partial: bool = False,
    ) -> Neighbors | list[Neighbors]:
        """Return the rows within `radius`: one `Neighbors` per query, or one for a single query.

        The other arguments and the errors are those of `search`.
        """
        params = check_radius(radius), SearchRequest(recall=recall).validate()
        allow_list = _as_allow_list(allow)

        def search_shards(state: _ManifestState) -> Neighbors | list[Neighbors]:
            matrix, is_single, _ = state.manifest.header.vector_format.parse(queries, "query")
            results, missing = self._query_shards(
                state, ShardServer.search_range, matrix, params, allow_list, threads, partial
            )
            ids, distances = _make_empty_result(state.manifest, 0, 0)
            empty = ids.ravel(), distances.ravel()
            results = results or [RangeResults(np.zeros(len(matrix) + 1, np.int64), *empty)]
            merged = RangeResults.merge(results).split_by_query()
            neighbors = [_make_result(arrays, missing) for arrays in merged]
            return neighbors[0] if is_single else neighbors

        return self._run_read(search_shards)

    def filter(self, ids: IdsLike) -> AllowList:
        """Return a reusable value for `allow=`, whose `ids` are sent to each actor only once."""
        keys = parse_ids(ids)[0]
        require_id_kind(keys, self._get_state().manifest.header.has_string_ids)
        return AllowList(runtime.connect().put(keys), secrets.token_hex(16))

    def get(self, ids: IdsLike) -> NDArray[Any]:
        """Return the vectors of `ids`, as `Index.get` does: shape (n, dim), or (dim,) for one id.

        Raises:
            UnknownIdError: An id is in no shard.
        """
        keys, is_single = parse_ids(ids)

        def fetch_vectors(state: _ManifestState) -> NDArray[Any]:
            header, shards = state.manifest.header, state.manifest.shards
            require_id_kind(keys, header.has_string_ids)
            vector_format, is_found = header.vector_format, np.zeros(len(keys), bool)
            results = self._pool.call_shards(shards, ShardServer.get_vectors, keys).values()
            dtype = np.result_type(vector_format.dtype, *{vectors.dtype for _, vectors in results})
            matrix = np.empty((len(keys), vector_format.dim or 0), dtype)
            for indices, vectors in results:
                matrix[indices], is_found[indices] = vectors, True
            if not is_found.all():
                raise UnknownIdError(f"the index has no id {keys.item(is_found.argmin())!r}")
            matrix = vector_format.to_input_format(matrix)
            return matrix[0] if is_single else matrix

        return self._run_read(fetch_vectors)

    def add(
        self, vectors: ArrayLike, ids: IdsLike | None = None, *, threads: int | None = None
    ) -> None:
        """Add or replace rows, as `Index.add` does. They are stored and published on return.

        Raises:
            InputError: A row or an id is invalid.
            BusyError: Other writers blocked this one for `timeout` seconds.
        """
        threads, keys = runtime.check_threads(threads), ids
        if ids is not None and not isinstance(ids, set | frozenset):
            keys = parse_ids(ids)[0]  # a retry could not read an iterator again

        def add_rows(old: Manifest) -> Manifest:
            matrix = old.header.vector_format.parse(vectors, "row")[0]
            require_finite_as_float32(matrix, "row")
            if len(matrix):
                new = Transaction(self._storage, self._pool, old, threads).add_rows(matrix, keys)
                self._needs_purge |= new.live_count < old.live_count + len(matrix)
                return new
            if keys is not None and (id_count := len(parse_ids(keys)[0])):
                raise InputError(f"`ids` has {id_count} elements, but `vectors` has 0 rows")
            return old

        self._run_write(add_rows)

    def delete(self, ids: IdsLike, *, threads: int | None = None) -> int:
        """Delete `ids`, and return how many existed. The change is stored and published on return.

        Raises:
            BusyError: Other writers blocked this one for `timeout` seconds.
        """
        threads, keys = runtime.check_threads(threads), parse_ids(ids)[0]

        def delete_rows(old: Manifest) -> Manifest:
            require_id_kind(keys, old.header.has_string_ids)
            new = Transaction(self._storage, self._pool, old, threads).delete_rows(keys)
            self._needs_purge |= new is not old
            return new

        return -self._run_write(delete_rows)

    def purge(self, *, threads: int | None = None) -> None:
        """Remove the ids and vectors of all deleted and replaced rows from the stored files.

        Each shard that has such rows is rewritten without a rebuild, and the files of earlier
        manifests are removed.

        Raises:
            OSError: A file cannot be removed.
        """
        storage, threads = self._storage, runtime.check_threads(threads)
        try:
            self._needs_purge = False  # first, since another thread may delete during the purge
            self._run_write(lambda old: Transaction(storage, self._pool, old, threads).purge_rows())
            latest = self._get_state(refresh=True).manifest
            errors = manifest.remove_unused_files(storage, latest.header.generation, latest.shards)
            if errors:
                raise errors[0]
        except BaseException:
            self._needs_purge = True
            raise

    def _get_state(self, refresh: bool = False) -> _ManifestState:
        """Return the latest manifest, which may be `manifest_ttl` seconds old unless `refresh`."""
        self._pool.require_open()
        with self._refresh_lock():
            if (state := self._state) and not refresh and time.monotonic() < self._cache_expiry:
                return state
            self._cache_expiry = 0
            raw_manifest = manifest.read_latest(self._storage)
            if state is None or raw_manifest != state.raw_manifest:
                latest = manifest.parse(self._storage, *raw_manifest)
                self._pool.retain_shards(latest.shards)
                self._pool.preload_shards(latest.shards)
                threads = runtime.compute_worker_threads(_count_effective_shards(latest))
                state = self._state = _ManifestState(raw_manifest, latest, threads)
            self._cache_expiry = time.monotonic() + self._storage.manifest_ttl
            return state

    def _run_read[T](self, read: Callable[[_ManifestState], T], refresh: bool = False) -> T:
        """Return `read(state)`, retried on the latest manifest if a writer removes its files."""
        state = self._get_state(refresh)
        while True:
            try:
                return read(state)
            except MissingFileError:
                if (latest := self._get_state(refresh=True)) is state:
                    raise
                state = latest

    def _run_write(self, change: Callable[[Manifest], Manifest]) -> int:
        """Publish `change(manifest)`, retrying on a conflict. Return the change in row count."""

        def try_publish(state: _ManifestState) -> int | None:
            new = change(old := state.manifest)
            is_done = new is old or manifest.publish(self._storage, new, old)
            return new.live_count - old.live_count if is_done else None

        def retry_until_published() -> int:
            deadline, timeout = None, self._pool.timeout
            while (row_delta := self._run_read(try_publish, refresh=True)) is None:
                deadline = deadline or time.monotonic() + timeout
                if time.monotonic() > deadline:
                    raise BusyError(f"writes to {self._storage} conflicted for over {timeout:g} s")
                time.sleep(random.SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS))
            self._get_state(refresh=True)
            return row_delta

        with self._write_lock():
            return self._storage.call_with_lock(self._pool.timeout, retry_until_published)

    def _query_shards(
        self,
        state: _ManifestState,
        method: Callable[..., Any],
        matrix: NDArray[Any],
        params: SearchRequest | tuple[float, SearchRequest],
        allow: AllowList | None,
        threads: int | None,
        partial: bool,
    ) -> tuple[list[Any], tuple[int, ...] | None]:
        """Return the shards' results and, if `partial`, the numbers of the unavailable shards."""
        threads = runtime.check_threads(threads) or state.threads
        partial = check_bool(partial, "partial")
        if allow is not None and allow.token is None:
            require_id_kind(allow.keys, state.manifest.header.has_string_ids, "allow")
        shards = state.manifest.shards if len(matrix) else ()
        if not shards:  # otherwise the actors check it, in parallel
            require_finite_as_float32(matrix, "query")
        arguments = params, allow, threads, *packing.pack_queries(matrix)
        results = self._pool.call_shards(shards, method, *arguments, partial=partial)
        missing = tuple(shard.number for shard in shards if shard.number not in results)
        return list(results.values()), missing if partial else None


def _count_effective_shards(latest: Manifest) -> int:
    """Return the index size in units of its largest shard, so that small shards claim no cores."""
    return round(latest.live_count / max((shard.live_count for shard in latest.shards), default=1))


def _as_allow_list(allow: IdsLike | AllowList | None) -> AllowList | None:
    return (
        allow if allow is None or isinstance(allow, AllowList) else AllowList(parse_ids(allow)[0])
    )


def _make_empty_result(latest: Manifest, query_count: int, k: int) -> Neighbors:
    """Return the result of a search that has no queries or no rows."""
    shape = query_count, min(k, latest.live_count)
    dtype = object if latest.header.has_string_ids else np.int64
    return Neighbors(np.empty(shape, dtype), np.empty(shape, np.float32))


def _make_result(arrays: Iterable[NDArray[Any]], missing: tuple[int, ...] | None) -> Neighbors:
    ids, distances = arrays
    ids, distances = packing.unpack_ids(ids), np.require(distances, requirements="W")
    if missing is None:
        return Neighbors(ids, distances)
    result = PartialNeighbors(ids, distances)
    result.missing = missing
    return result
