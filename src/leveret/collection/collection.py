"""The public collection: argument checks and read retries around `CollectionStorage`."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leveret.collection.database import Connection, WriteBatch, decode_vectors
from leveret.collection.directory import DATABASE_FILE, Directory
from leveret.collection.metadata import encode_metadata
from leveret.collection.schema import DatabaseState
from leveret.collection.storage import CollectionStorage
from leveret.collection.where import parse_where
from leveret.collection.where_filter import WhereFilter
from leveret.errors import InputError, LeveretError, UnknownIdError
from leveret.index.audit import Auditor
from leveret.index.config import Settings
from leveret.index.request import SearchRequest
from leveret.index.snapshot import IndexSnapshot
from leveret.inputs import validation
from leveret.inputs.types import Id, IdArray, IdsLike, Json, Metadata, Where
from leveret.kernels.bitset import find_unset_rows
from leveret.methods.settings import Method
from leveret.metrics import Minkowski
from leveret.serialization.archive import StrPath, report_corruption
from leveret.store.ids import parse_ids, require_id_kind, resolve_new_ids

_MAX_CACHED_FILTERS = 32  # each keeps a bitset of its rows, and its search plans
_MAX_TIMEOUT = 1e6  # seconds; SQLite takes milliseconds as a 32-bit integer


class Hits(NamedTuple):
    """The result of `Collection.search`, nearest first.

    Attributes:
        ids: Shape (k,) for one query, or (query_count, k). int64, or object for string ids.
        distances: float32, in the shape of `ids`.
        metadata: A dict for each id, in lists that nest as `ids` does.
    """

    ids: IdArray
    distances: NDArray[np.float32]
    metadata: list[dict[str, Json]] | list[list[dict[str, Json]]]


class Records[IdsT, MetadataT](NamedTuple):
    """The result of `Collection.get`. For a single id, each attribute loses its first axis.

    Attributes:
        ids: Shape (row_count,). int64, or object for string ids.
        vectors: Shape (row_count, dim). float32, or float64 if the rows need it. Binary vectors
            are bool or packed uint8, as the first rows were added.
        metadata: A dict for each row.
    """

    ids: IdsT
    vectors: NDArray[Any]
    metadata: MetadataT


class Collection:
    """An index with JSON metadata, in a directory. A write that has returned survives a crash.

    Any number of threads and processes may share it. Writes are serialized. The settings are fixed
    at creation, and one that is passed later must equal the stored one.

    Args:
        path: The directory, or None for a collection in memory.
        metric: As for `Index`. It is required to create a collection.
        method: As for `Index`.
        recall: As for `Index`.
        memory: As for `Index`.
        keep_vectors: As for `Index`. The database stores the vectors in either case.
        timeout: The seconds that a write waits for another writer before it raises `BusyError`.
        audit: As for `Index`. It applies to this handle, and is not stored.

    Raises:
        InputError: A setting is invalid or differs from the stored one, or `path` has no
            collection and `metric` is None.
        FormatError: The database is damaged or has a newer format.

    Example:
        >>> with lv.Collection("papers", "euclidean") as papers:
        ...     ids = papers.add(np.eye(2), ["a", "b"], [{"year": 2019}, {"year": 2024}])
        >>> with lv.Collection("papers") as papers:
        ...     papers.search([1, 0], where={"year": {"$gte": 2020}}).ids.tolist()
        ['b']
    """

    def __init__(
        self,
        path: StrPath | None,
        metric: str | Minkowski | None = None,
        *,
        method: str | Method | None = None,
        recall: float | None = None,
        memory: int | str | None = None,
        keep_vectors: bool | None = None,
        timeout: float = 60,
        audit: str = "adapt",
    ) -> None:
        options = {"metric": metric, "method": method, "recall": recall, "memory": memory}
        options["keep_vectors"] = keep_vectors
        options = {name: value for name, value in options.items() if value is not None}
        defaults = {"metric": "euclidean", "method": "auto", "recall": 0.95, "keep_vectors": True}
        settings = Settings.parse(**defaults | {"memory": None, "seed": 0} | options)
        self._timeout = min(validation.check_positive(timeout, "timeout"), _MAX_TIMEOUT)
        self.path = None if path is None else Path(path).resolve()
        storage = CollectionStorage(self.path, self._timeout, metric is not None, Auditor(audit))
        try:
            stored = storage.open(None if metric is None else settings)
            display = vars(stored) | {"metric": stored.metric.name}
            display["method"] = stored.method or "auto"
            for name, value in options.items():
                if getattr(stored, name) != getattr(settings, name):
                    message = f"{path} was made with {name}={display[name]!r}, not {value!r}"
                    raise InputError(message)
            storage.get_current_snapshot()
        except BaseException:
            storage.close()
            raise
        self.metric = stored.metric.name
        self._open_storage: CollectionStorage | None = storage
        self._close_storage = storage.close
        create_filter = partial(WhereFilter, storage.column_cache)
        self._get_cached_filter = lru_cache(_MAX_CACHED_FILTERS)(create_filter)

    @staticmethod
    def exists(path: StrPath) -> bool:
        """Return True if the directory `path` holds a collection.

        Example:
            >>> lv.Collection.exists("missing")
            False
        """
        if not Path(path, DATABASE_FILE).exists():
            return False
        directory = Directory(Path(path).resolve())
        with closing(directory), closing(Connection(directory, timeout=60)) as connection:
            return connection.read_settings() is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._storage.get_current_snapshot().snapshot.live_count

    def __contains__(self, key: object) -> bool:
        self._storage.read_state()
        try:
            return bool(self._storage.reader.find_seqs(_to_sql_ids(parse_ids([key])[0])))
        except InputError:
            return False

    def __repr__(self) -> str:
        return f"<leveret.Collection {self.metric}, in {self.path or 'memory'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            raise TypeError("a collection in memory cannot be pickled; give it a path")
        return partial(Collection, timeout=self._timeout), (self.path,)

    def close(self) -> None:
        """Erase deleted and replaced rows from every file, and release the handle.

        Writes are durable without it, and the handle is closed even if it raises.

        Raises:
            OSError: This handle deleted or replaced rows, and they cannot be erased.
            BusyError: Their erasure waited `timeout` seconds for another handle.
        """
        self._open_storage = None
        self._get_cached_filter.cache_clear()
        self._close_storage()

    def add(
        self,
        vectors: ArrayLike,
        ids: IdsLike | None = None,
        metadata: Metadata | Iterable[Metadata | None] | None = None,
        *,
        threads: int | None = None,
    ) -> IdArray:
        """Add rows in one transaction. A row with an existing id replaces that row entirely.

        Args:
            vectors: Real numbers of shape (row_count, dim), or (dim,) for one row.
            ids: An integer for each row, or a string for each. By default, consecutive integers
                above every id used so far.
            metadata: A dict with string keys, or None, for each row.
            threads: The maximum number of threads. By default, one for each core.

        Returns:
            The ids, of shape (row_count,): int64, or object for strings.

        Raises:
            InputError: A vector, id or metadata value is invalid. Nothing is added.
            BusyError: Another writer held the lock for `timeout` seconds.

        Example:
            >>> with lv.Collection(None, "euclidean") as collection:
            ...     collection.add(np.eye(2), metadata=[{"tag": "a"}, None]).tolist()
            [0, 1]
        """
        storage, thread_count = self._storage, validation.resolve_threads(threads)

        def add_rows(state: DatabaseState, snapshot: IndexSnapshot) -> IdArray:
            matrix, _, vector_format = storage.get_vector_format(state).parse(vectors, "row")
            count, next_id = len(matrix), int(state.next_id)
            new_ids, next_id = resolve_new_ids(ids, count, state.has_string_ids, next_id)
            keys, texts = _to_sql_ids(new_ids), encode_metadata(metadata, count)
            if keys:
                may_replace = snapshot.live_count and ids is not None
                replaced_seqs = list(storage.writer.find_seqs(keys).values()) if may_replace else []
                state = state._replace(
                    dim=vector_format.dim,
                    unpacked_width=vector_format.unpacked_width,
                    has_string_ids=new_ids.dtype == object,
                    next_id=str(next_id),
                )
                batch = WriteBatch(replaced_seqs, keys, matrix, texts)
                storage.write(state, snapshot, batch, thread_count)
            return new_ids

        return storage.run_write(add_rows)

    def delete(
        self, ids: IdsLike | None = None, *, where: Where | None = None, threads: int | None = None
    ) -> int:
        """Delete rows by id or by condition, in one transaction.

        Args:
            ids: One id or several. Unknown ids are ignored.
            where: A condition on metadata, in place of `ids`.
            threads: The maximum number of threads. By default, one for each core.

        Returns:
            The number of rows deleted.

        Raises:
            InputError: Both or neither of `ids` and `where` are given, an id has the wrong type,
                or `where` is invalid or empty.
            BusyError: Another writer held the lock for `timeout` seconds.

        Example:
            >>> with lv.Collection(None, "euclidean") as collection:
            ...     ids = collection.add(np.eye(2), metadata=[{"tag": "a"}, {"tag": "b"}])
            ...     collection.delete(where={"tag": "a"})
            1
        """
        storage, thread_count = self._storage, validation.resolve_threads(threads)
        if (ids is None) == (where is None):
            raise InputError("pass either ids or a condition as where=")
        allow = None if where is None else self._get_cached_filter(parse_where(where))

        def delete_rows(state: DatabaseState, snapshot: IndexSnapshot) -> int:
            if allow is None:
                seqs = _find_seqs(storage.writer, parse_ids(ids)[0], state, skip_unknown=True)
                seqs = list(dict.fromkeys(seqs))
            else:
                seqs = _select_seqs(snapshot, allow)
            if seqs:
                storage.write(state, snapshot, WriteBatch(seqs), thread_count)
            return len(seqs)

        return storage.run_write(delete_rows)

    def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        *,
        where: Where | None = None,
        recall: float | None = None,
        effort: float | None = None,
        threads: int | None = None,
    ) -> Hits:
        """Return the `k` nearest rows that match `where`, or all of them if there are fewer.

        Args:
            queries: Real numbers of shape (query_count, dim), or (dim,) for one query.
            k: The number of neighbours for each query.
            where: A condition on metadata. By default, every row matches.
            recall: A target in (0, 1] that overrides the collection's.
            effort: The method's own search parameter, in place of `recall`.
            threads: The maximum number of threads. By default, one for each core.

        Returns:
            The ids, distances and metadata, nearest first.

        Raises:
            InputError: A query, an option or `where` is invalid.
            RecallError: `recall` is unreachable with `keep_vectors=False`.

        Example:
            >>> with lv.Collection(None, "euclidean") as collection:
            ...     ids = collection.add([[0, 0], [3, 4]], metadata=[{"tag": "a"}, {"tag": "b"}])
            ...     hits = collection.search([0, 0], k=1, where={"tag": "b"})
            >>> hits.ids.tolist(), hits.distances.tolist(), hits.metadata
            ([1], [5.0], [{'tag': 'b'}])
        """
        storage, allow = self._storage, self._parse_filter(where)
        request = SearchRequest(k, recall, effort, allow, threads)
        while True:
            seq, snapshot = storage.get_current_snapshot()
            seqs, distances = snapshot.search(queries, request)
            if allow is not None and storage.is_purged(seq):
                continue  # the filter may have missed the metadata of a purged row
            if (records := storage.reader.read_records(seqs.ravel().tolist(), seq)) is not None:
                ids, metadata = records
                if seqs.ndim == 2:
                    width = seqs.shape[1]
                    metadata = [metadata[i * width : (i + 1) * width] for i in range(len(seqs))]
                return Hits(ids.reshape(seqs.shape), distances, metadata)

    @overload
    def get(  # type: ignore[overload-overlap]  # a str is also an Iterable[str]
        self, ids: Id, *, skip_unknown: bool = ...
    ) -> Records[int | str, dict[str, Json]]: ...
    @overload
    def get(
        self, ids: Iterable[Id] | None = ..., *, where: Where | None = ..., skip_unknown: bool = ...
    ) -> Records[IdArray, list[dict[str, Json]]]: ...
    def get(
        self, ids: IdsLike | None = None, *, where: Where | None = None, skip_unknown: bool = False
    ) -> Records:
        """Return the rows with these `ids`, the rows that match `where`, or else every row.

        Args:
            ids: One id or several. Rows are returned in this order.
            where: A condition on metadata, in place of `ids`.
            skip_unknown: Omit the unknown ids of a list, instead of raising.

        Returns:
            The ids, vectors and metadata.

        Raises:
            UnknownIdError: An id is not in the collection.
            InputError: Both `ids` and `where` are given, or either is invalid.

        Example:
            >>> with lv.Collection(None, "euclidean") as collection:
            ...     ids = collection.add([3, 4], "a", {"year": 2024})
            ...     collection.get("a")
            Records(ids='a', vectors=array([3., 4.], dtype=float32), metadata={'year': 2024})
        """
        if ids is not None and where is not None:
            raise InputError("pass ids or where=, not both")
        storage, (keys, is_single) = self._storage, parse_ids([] if ids is None else ids)
        allow, reader = self._parse_filter(where), storage.reader

        def read_records(seq: int, snapshot: IndexSnapshot, seqs: list[int]) -> Records | None:
            """Return None if rows that were selected at `seq` have been deleted since."""
            state = reader.read_state()
            if ids is not None:
                seqs = _find_seqs(reader, keys, state, skip_unknown and not is_single)
            elif state.purged_seq > seq:
                return None
            blobs, records = reader.read_vectors(seqs), reader.read_records(seqs, seq)
            if records is None or (state.seq != seq and not blobs.keys() >= set(seqs)):
                return None
            vector_format = storage.get_vector_format(state)
            with report_corruption(reader.path):
                matrix = decode_vectors(list(map(blobs.__getitem__, seqs)), vector_format)
            matrix = matrix.astype(np.result_type(matrix, snapshot.storage_dtype), copy=False)
            vectors, (row_ids, metadata) = vector_format.to_input_format(matrix), records
            if is_single:
                return Records(row_ids.item(0), vectors[0], metadata[0])
            return Records(row_ids, vectors, metadata)

        while True:
            seq, snapshot = storage.get_current_snapshot()
            seqs = _select_seqs(snapshot, allow) if ids is None else []
            if (records := reader.read(partial(read_records, seq, snapshot, seqs))) is not None:
                return records

    def count(self, where: Where | None = None) -> int:
        """Return the number of rows that match the condition `where`, or of all rows.

        Raises:
            InputError: `where` is invalid.

        Example:
            >>> with lv.Collection(None, "euclidean") as collection:
            ...     ids = collection.add(np.eye(2), metadata=[{"year": 2019}, {"year": 2024}])
            ...     collection.count(), collection.count({"year": {"$gt": 2020}})
            (2, 1)
        """
        storage, allow = self._storage, self._parse_filter(where)
        while True:
            seq, snapshot = storage.get_current_snapshot()
            rows = snapshot.get_allowed_rows(allow)
            if allow is None or not storage.is_purged(seq):
                return 0 if rows is None else rows.live_count

    def ids(self) -> list[int] | list[str]:
        """Return every id, in an unspecified order, without reading vectors or metadata."""
        self._storage.read_state()
        return self._storage.reader.read_ids()

    def calibrate(self, sample_queries: ArrayLike, *, threads: int | None = None) -> None:
        """Measure recall on real queries, which are stored and used by every later calibration.

        Args:
            sample_queries: Real numbers of shape (query_count, dim), with at least 50 queries.
            threads: The maximum number of threads. By default, one for each core.

        Raises:
            InputError: The queries are invalid or too few, or the collection is empty.
            BusyError: Another writer held the lock for `timeout` seconds.

        Example:
            >>> with lv.Collection(None, "euclidean") as collection:
            ...     ids = collection.add(np.eye(64))
            ...     collection.calibrate(np.tri(64))
            ...     collection.is_calibrated
            True
        """
        storage, thread_count = self._storage, validation.resolve_threads(threads)

        def calibrate_snapshot(state: DatabaseState, snapshot: IndexSnapshot) -> None:
            queries = storage.get_vector_format(state).parse(sample_queries, "query")[0]
            storage.calibrate(state, snapshot, queries, thread_count)

        storage.run_write(calibrate_snapshot)

    def warm_up(self) -> None:
        """Load the index and compile now, so that no later call on this collection compiles.

        Example:
            >>> with lv.Collection(None, "cosine", method="flat") as collection:
            ...     collection.warm_up()
        """
        self._storage.get_current_snapshot().snapshot.warm_up()

    @property
    def is_calibrated(self) -> bool:
        """True if recall is measured on queries that were passed to `calibrate`."""
        data = self._storage.get_current_snapshot().snapshot.data
        return data is not None and data.sample_queries is not None

    def notes(self) -> dict[str, dict[str, Json]]:
        """Return the dicts that `note` stored, by name."""
        self._storage.read_state()
        return self._storage.reader.read_notes()

    def note(self, notes: Mapping[str, Metadata | None]) -> None:
        """Store metadata about the whole collection, such as its model, in one transaction.

        Args:
            notes: A dict for each name. None or an empty dict removes the name.

        Raises:
            InputError: A name is not a string, or a value cannot be stored as JSON.
            BusyError: Another writer held the lock for `timeout` seconds.

        Example:
            >>> with lv.Collection(None, "cosine") as collection:
            ...     collection.note({"model": {"name": "small"}})
            ...     collection.notes()
            {'model': {'name': 'small'}}
        """
        if not isinstance(notes, Mapping) or not all(isinstance(name, str) for name in notes):
            raise InputError(f"notes must be a dict with string keys, not {notes!r:.80}")
        storage, texts = self._storage, encode_metadata(notes.values(), len(notes))
        set_notes = partial(storage.writer.set_notes, dict(zip(notes, texts, strict=True)))
        storage.run_write(lambda state, snapshot: storage.writer.write(set_notes))

    def describe(
        self, k: int = 10, recall: float | None = None, query_count: int = 1
    ) -> dict[str, Any]:
        """Return the method, memory use, recall curve and search plan, as `Index.describe` does.

        Args:
            k: The number of neighbours of the search to plan.
            recall: Its recall target. By default, the collection's.
            query_count: Its number of queries.

        Example:
            >>> with lv.Collection(None, "cosine", method="flat") as collection:
            ...     collection.describe()["method"]
            'flat'
        """
        id_type = "string" if self._storage.read_state().has_string_ids else "integer"
        snapshot = self._storage.get_current_snapshot().snapshot
        return snapshot.describe(k, recall, query_count) | {"ids": id_type}

    @property
    def _storage(self) -> CollectionStorage:
        if self._open_storage is None:
            raise LeveretError(f"the collection in {self.path or 'memory'} is closed")
        return self._open_storage

    def _parse_filter(self, where: Where | None) -> WhereFilter | None:
        if where is None or where == {}:
            return None
        return self._get_cached_filter(parse_where(where, allow_empty=True))


def _select_seqs(snapshot: IndexSnapshot, allow: WhereFilter | None) -> list[int]:
    """Return the seqs of the live rows that pass `allow`."""
    if (rows := snapshot.get_allowed_rows(allow)) is None:
        return []
    return list(snapshot.ids.values[find_unset_rows(rows.tombstones, len(rows))].tolist())


def _find_seqs(
    connection: Connection, ids: IdArray, state: DatabaseState, skip_unknown: bool
) -> list[int]:
    """Return the seq of each id. Raises InputError unless `ids` have the collection's id type."""
    require_id_kind(ids, state.has_string_ids)
    seqs_by_id = connection.find_seqs(keys := _to_sql_ids(ids))
    try:
        return [seqs_by_id[key] for key in keys if not skip_unknown or key in seqs_by_id]
    except KeyError as error:
        raise UnknownIdError(f"the collection has no id {error.args[0]!r}") from None


def _to_sql_ids(ids: IdArray) -> list[Any]:
    """Return `ids` as Python values. Raises InputError for a string that UTF-8 cannot encode."""
    keys: list[Any] = ids.tolist()
    try:
        if ids.dtype == object:
            "".join(keys).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"an id is not valid Unicode: {error.reason}") from None
    return keys
