"""The public `Index`: a write lock, and the current snapshot that readers use without one."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leveret.errors import InputError, UnknownIdError
from leveret.index.audit import Auditor
from leveret.index.config import Settings
from leveret.index.devices import parse_device
from leveret.index.duplicates import find_groups
from leveret.index.filters import Filter, IdFilter
from leveret.index.request import SearchRequest
from leveret.index.snapshot import NO_IDS, IndexSnapshot
from leveret.inputs.types import Id, IdsLike
from leveret.inputs.validation import check_radius, resolve_threads
from leveret.kernels.locks import WriterLock
from leveret.kernels.memory import copy_array
from leveret.methods.settings import Method
from leveret.metrics import Minkowski
from leveret.search.neighbors import Neighbors
from leveret.serialization import archive
from leveret.serialization.mapping import FileGuard
from leveret.serialization.migrations import make_pickle_state, read_pickle_state
from leveret.serialization.records import map_arrays
from leveret.serialization.schema import is_on_disk
from leveret.store.ids import parse_ids


def _guard_mapped_file[F: Callable[..., Any]](method: F) -> F:
    """Make `method` raise FormatError if the file that the index maps has been overwritten."""

    @wraps(method)
    def call_guarded(index: "Index", /, *args: Any, **keywords: Any) -> Any:
        return index._guard.run(method, index, *args, **keywords)

    return cast(F, call_guarded)


class Index:
    """Vectors with ids, searched for the nearest neighbours of a query.

    Any number of threads may search while one adds or deletes. A search sees all of a write or
    none of it.

    Args:
        metric: "euclidean", "cosine", "dot", "manhattan", "chebyshev" or `Minkowski(p)`; or, for
            booleans or bits packed in uint8, "hamming" or "jaccard".
        method: "auto", a name such as "hnsw", or a method with settings such as `HNSW(m=24)`.
        recall: The fraction of the true neighbours that a search finds on average. 1 is exact.
        memory: The budget, in bytes or as text such as "2GB". The method and its bits are selected
            to fit, and the vectors move to disk if they must.
        keep_vectors: If False, only codes are kept: distances are estimates, and recall has a
            ceiling.
        seed: The same rows and seed give the same index.
        device: "cpu", "cuda", or a list such as ["cuda:0", "cuda:1"] to split the rows among.
        audit: "adapt" checks a sample of the queries against an exact search, and raises the effort
            while they fall short of the target. "report" only measures, and "off" does neither.
            With those two, a result does not depend on earlier searches.

    Raises:
        InputError: An argument is invalid, or the method does not support the metric.
        DeviceError: A GPU is missing or too old.

    Example:
        >>> index = lv.Index("euclidean")
        >>> index.add([[0.0, 0.0], [3.0, 4.0]], ids=["a", "b"])
        >>> index.search([3.0, 3.0], k=1).ids.tolist()
        ['b']
        >>> len(index), "a" in index
        (2, True)
    """

    def __init__(
        self,
        metric: str | Minkowski,
        method: str | Method = "auto",
        *,
        recall: float = 0.95,
        memory: int | str | None = None,
        keep_vectors: bool = True,
        seed: int = 0,
        device: str | Sequence[str] = "cpu",
        audit: str = "adapt",
    ) -> None:
        settings = Settings.parse(metric, method, recall, memory, keep_vectors, seed)
        snapshot = IndexSnapshot.create_empty(settings).with_auditor(Auditor(audit))
        self._initialize(snapshot.to_device(parse_device(device)), FileGuard())

    def _initialize(self, snapshot: IndexSnapshot, guard: FileGuard) -> None:
        self._snapshot, self._guard, self._write_lock = snapshot, guard, WriterLock()

    @property
    def metric(self) -> str:
        """The name of the metric."""
        return self._snapshot.settings.metric.name

    @property
    def dim(self) -> int | None:
        """The width of the rows, or None before the first is added."""
        return self._snapshot.vector_format.width

    def __len__(self) -> int:
        return self._snapshot.live_count

    @_guard_mapped_file
    def __contains__(self, key: object) -> bool:
        try:
            return bool(self._snapshot.find_rows(parse_ids([key])[0])[0] >= 0)
        except InputError:
            return False

    def __repr__(self) -> str:
        return f"<leveret.Index {self.metric}, {len(self):,} rows of width {self.dim}>"

    @_guard_mapped_file
    def add(
        self, vectors: ArrayLike, ids: IdsLike | None = None, *, threads: int | None = None
    ) -> None:
        """Add rows: all of them or, on an error or Ctrl-C, none.

        Args:
            vectors: Real numbers or bits of shape (n, dim), or (dim,) for one row.
            ids: n integers or n strings; by default 0, 1, 2… An existing id is replaced.
            threads: The number of threads; by default, one per core.

        Raises:
            InputError: The rows or ids are invalid, or the rows do not fit in `memory`.

        Example:
            >>> index = lv.Index("cosine")
            >>> index.add(np.eye(3), ids=[10, 20, 30])
            >>> len(index)
            3
        """
        threads = resolve_threads(threads)
        with self._write_lock():
            old, device = self._snapshot, self._snapshot.device
            matrix, _, vector_format = old.vector_format.parse(vectors, "row")
            if not len(matrix) and ids is not None and (id_count := len(parse_ids(ids)[0])):
                raise InputError(f"`ids` has {id_count} elements, but `vectors` has 0 rows")
            dim = vector_format.dim
            resident_rows = device.get_resident(vectors, dim) if device and not old.data else None
            with device.enter_add(resident_rows) if device else nullcontext():
                self._snapshot = old.apply_changes(
                    vector_format, matrix, ids, NO_IDS, threads, defers_curves=True
                )

    @_guard_mapped_file
    def delete(self, ids: IdsLike, *, threads: int | None = None) -> int:
        """Delete rows by id, ignoring ids that the index does not have.

        Args:
            ids: One id or several.
            threads: As for `add`.

        Returns:
            The number of rows deleted.

        Raises:
            InputError: The ids are not all integers or all strings.

        Example:
            >>> index = lv.Index("cosine")
            >>> index.add(np.eye(3))
            >>> index.delete([0, 7])
            1
        """
        threads, keys = resolve_threads(threads), parse_ids(ids)[0]
        with self._write_lock():
            old = self._snapshot
            self._snapshot = old.apply_changes(old.vector_format, None, None, keys, threads)
            return old.live_count - self._snapshot.live_count

    def search(
        self,
        queries: ArrayLike,
        k: int = 10,
        *,
        recall: float | None = None,
        effort: float | None = None,
        allow: IdsLike | Filter | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        """Find the `k` nearest rows to each query, or all rows if there are fewer.

        Args:
            queries: An array of shape (n, dim), or (dim,) for one query.
            k: The number of neighbours.
            recall: A target that overrides the index's.
            effort: The method's own search parameter, in place of a recall target.
            allow: The ids that may be returned, or a `Filter` of them.
            threads: The number of threads for a batch; by default, one per core.

        Returns:
            Ids (int64, or str objects) and float32 distances, nearest first, of shape (n, k), or
            (k,) for one query.

        Raises:
            InputError: A query or an argument is invalid, or `recall` and `effort` are both given.
            RecallError: The index keeps no vectors and cannot reach the target.

        Example:
            >>> index = lv.Index("euclidean")
            >>> index.add([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
            >>> ids, distances = index.search([0.0, 0.0], k=2, allow=[1, 2])
            >>> ids.tolist(), distances.tolist()
            ([1, 2], [5.0, 10.0])
        """
        snapshot = self._snapshot
        # One query takes microseconds, so it skips parsing, and the cache hit validates the rest.
        if (
            (allow is None or isinstance(allow, Filter))
            and type(queries) is np.ndarray
            and queries.dtype is snapshot.dtype
            and queries.shape in snapshot.single_shapes
            and not self._guard.is_needed
        ):
            try:
                plans = snapshot.plans if allow is None else snapshot.filter_caches[allow].plans
                plan = plans[k, recall, effort, None, threads]
            except (KeyError, TypeError):
                plan = None
            if plan is not None and plan.is_final:
                labels, distances = plan.default_searcher.search_one(queries)
                ids = labels if snapshot.string_ids is None else snapshot.string_ids[labels]
                return tuple.__new__(Neighbors, (ids, distances))
        request = tuple.__new__(SearchRequest, (k, recall, effort, _as_filter(allow), threads))
        return tuple.__new__(Neighbors, self._guard.run(snapshot.search, queries, request))

    @_guard_mapped_file
    def filter(self, ids: IdsLike, k: int = 10, *, threads: int | None = None) -> Filter:
        """Prepare ids for many searches with `allow=`, by measuring how best to search them.

        Args:
            ids: The allowed ids, which the index need not have yet.
            k: The number of neighbours that the searches will request.
            threads: As for `add`.

        Returns:
            A filter that stays correct as the index changes.

        Raises:
            InputError: The ids are not of the index's type.
            RecallError: The index keeps no vectors and cannot reach its target.

        Example:
            >>> index = lv.Index("euclidean")
            >>> index.add([[0.0], [1.0], [2.0]])
            >>> index.search([1.9], allow=index.filter([0, 1])).ids.tolist()
            [1, 0]
        """
        allow = IdFilter(ids)
        self._snapshot.get_plan(SearchRequest(k, allow=allow, threads=threads).validate(), math.inf)
        return allow

    @_guard_mapped_file
    def within(
        self,
        queries: ArrayLike,
        radius: float,
        *,
        recall: float | None = None,
        allow: IdsLike | Filter | None = None,
        threads: int | None = None,
    ) -> Neighbors | list[Neighbors]:
        """Find the rows at a distance of at most `radius` from each query.

        Args:
            queries: An array of shape (n, dim), or (dim,) for one query.
            radius: The maximum distance.
            recall: As for `search`.
            allow: As for `search`.
            threads: As for `search`.

        Returns:
            One-dimensional `Neighbors`, nearest first: a list of n, or one for one query.

        Raises:
            InputError: A query or an argument is invalid.
            RecallError: The index keeps no vectors and cannot reach the target.

        Example:
            >>> index = lv.Index("euclidean")
            >>> index.add([[0.0], [1.0], [5.0]])
            >>> index.within([0.9], radius=1).ids.tolist()
            [1, 0]
        """
        snapshot = self._snapshot
        matrix, is_single, _ = snapshot.vector_format.parse(queries, "query")
        request = SearchRequest(recall=recall, allow=_as_filter(allow), threads=threads)
        hits = snapshot.range_search(matrix, check_radius(radius), request)
        return Neighbors(hits.ids, hits.distances) if is_single else hits.split_by_query()

    @_guard_mapped_file
    def duplicates(
        self, radius: float, *, recall: float | None = None, threads: int | None = None
    ) -> list[list[Id]]:
        """Group the rows that are connected by distances of at most `radius`.

        Args:
            radius: The maximum distance between two linked rows.
            recall: As for `search`.
            threads: As for `search`.

        Returns:
            The ids of each group of two or more rows, oldest first.

        Raises:
            InputError: An argument is invalid.
            RecallError: The index keeps no vectors and cannot reach the target.

        Example:
            >>> index = lv.Index("euclidean")
            >>> index.add([[0.0], [5.0], [0.1], [0.2]])
            >>> index.duplicates(0.15)
            [[0, 2, 3]]
        """
        snapshot, request = self._snapshot, SearchRequest(recall=recall, threads=threads)
        groups = find_groups(snapshot, check_radius(radius), request)
        ids = snapshot.ids.values
        return [ids[group].tolist() for group in groups]

    @_guard_mapped_file
    def get(self, ids: IdsLike) -> NDArray[Any]:
        """Return the vectors of `ids` as the index keeps them.

        Args:
            ids: One id, or n ids.

        Returns:
            An array of shape (n, dim), or (dim,) for one id: float32, float64 if the rows needed
            it, or bits in the format in which they were first added. With `keep_vectors=False`
            they are decoded from the codes, and have unit length under cosine.

        Raises:
            UnknownIdError: The index does not have one of the ids.

        Example:
            >>> index = lv.Index("euclidean")
            >>> index.add([[1.0, 2.0]], ids=["a"])
            >>> index.get("a").tolist()
            [1.0, 2.0]
        """
        snapshot = self._snapshot
        keys, is_single = parse_ids(ids)
        rows = snapshot.find_rows(keys)
        if len(rows) and rows[rows.argmin()] < 0:
            raise UnknownIdError(f"the index has no id {keys.item(rows.argmin())!r}")
        vectors = snapshot.vector_format.to_input_format(snapshot.get_vectors(rows))
        return vectors[0] if is_single else vectors

    @_guard_mapped_file
    def calibrate(self, sample_queries: ArrayLike, *, threads: int | None = None) -> None:
        """Tune the effort to typical queries, so that no audit has to discover it.

        With `keep_vectors=False`, or with no audit, this is what makes the target hold for queries
        that are distributed unlike the rows.

        Args:
            sample_queries: Typical queries of shape (n, dim): at least 50, and ideally 1,000 to
                2,000. They are kept and saved, to recalibrate as the rows change.
            threads: As for `add`.

        Raises:
            InputError: There are fewer than 50 queries, or no rows have been added.

        Example:
            >>> rng = np.random.default_rng(0)
            >>> index = lv.Index("cosine")
            >>> index.add(rng.normal(size=(100, 16)))
            >>> index.calibrate(rng.normal(loc=1, size=(50, 16)))
        """
        threads = resolve_threads(threads)
        with self._write_lock():
            matrix = self._snapshot.vector_format.parse(sample_queries, "query")[0]
            self._snapshot = self._snapshot.calibrate(matrix, threads)

    @_guard_mapped_file
    def warm_up(self) -> None:
        """Compile now, so that no later call on this index does, however the index grows.

        It also measures the recall curve of each k, which a new index otherwise does on first use.
        Kernels are cached on disk, so after `leveret compile` it only loads them. A GPU's own
        kernels still compile on first use.

        Example:
            >>> index = lv.Index("cosine", "flat")
            >>> index.warm_up()
        """
        self._snapshot.warm_up()

    @_guard_mapped_file
    def describe(
        self, k: int = 10, recall: float | None = None, query_count: int = 1
    ) -> dict[str, Any]:
        """Return the method and why it was selected, the memory used, the recall curves and plans.

        Args:
            k: The `k` of the search to plan. That search is not run.
            recall: Its recall target; by default the index's.
            query_count: Its number of queries.

        Returns:
            A dict that `json.dumps` accepts. Its "search_plan" has "method" (that of the index, or
            "scan" for an exact scan), "effort" (None for an exact search), "min_scan_batch_size"
            (from which a batch is scanned instead, or None) and "is_reachable" (False if the
            search would raise RecallError).

            Its "audit" has the mean "recall" of the last "query_count" audited queries (at most
            1,024), and a 95% "interval" for it. Both are None until a query has been audited.

            Its "maintenance_plan" has each count that triggers a step, and the threshold at the
            current size (None if the step does not apply): "pending_rows" and "merge_at";
            "changed_rows" and "recalibrate_at"; "deleted_rows" and "rebuild_at_deleted_rows";
            "stored_rows" and "rebuild_at_stored_rows". The index is also rebuilt when another
            method becomes the best, or to stay within `memory`.

        Raises:
            InputError: An argument is invalid.

        Example:
            >>> index = lv.Index("cosine")
            >>> index.add(np.eye(3))
            >>> description = index.describe()
            >>> description["method"], description["search_plan"]["method"]
            ('flat', 'scan')
        """
        return self._snapshot.describe(k, recall, query_count)

    @_guard_mapped_file
    def save(self, path: archive.StrPath) -> None:
        """Write the index to one file, without the ids or vectors of deleted rows.

        Args:
            path: The file to write. An existing file is replaced only once the new one is complete.

        Raises:
            OSError: The file cannot be written.

        Example:
            >>> lv.Index("cosine").save("empty.lev")
        """
        with self._write_lock():
            archive.write(path, self._snapshot.to_tree(), guard=self._guard)

    @_guard_mapped_file
    def __getstate__(self) -> tuple[Any, str | tuple[str, ...]]:
        with self._write_lock():
            tree, device = _copy_tree(self._snapshot.to_tree()), self._snapshot.device
            return make_pickle_state(tree), device.names if device else "cpu"

    def __setstate__(self, state: tuple[Any, str | tuple[str, ...]]) -> None:
        snapshot = IndexSnapshot.from_tree(_copy_tree(read_pickle_state(state[0])))
        self._initialize(snapshot.to_device(parse_device(state[1])), FileGuard())


def _as_filter(allow: IdsLike | Filter | None) -> Filter | None:
    if allow is None or isinstance(allow, Filter):
        return allow
    return IdFilter(allow, is_single_use=True)


def _copy_tree(tree: Any) -> Any:
    """Return a snapshot's tree with a private copy of each array."""
    return map_arrays(
        tree, lambda name, array: copy_array(array, len(array), on_disk=is_on_disk(tree, name))
    )


def load(
    path: archive.StrPath,
    mmap: bool = False,
    device: str | Sequence[str] = "cpu",
    *,
    audit: str | None = None,
) -> Index:
    """Open a saved index, after verifying the whole file.

    Vectors that a memory budget put on disk stay there. If the file is later overwritten in place,
    the index keeps its results or, where it cannot, raises FormatError.

    Args:
        path: A file that `Index.save` wrote.
        mmap: If False, read the index onto huge pages, which searches fastest. If True, map the
            file, so that processes share its pages; writes to the index do not change the file.
        device: As for `Index`.
        audit: As for `Index`. By default, the mode that was saved.

    Returns:
        The index.

    Raises:
        FormatError: The file is damaged, is not an index, or needs a newer Leveret.
        OSError: The file cannot be read.

    Example:
        >>> index = lv.Index("cosine")
        >>> index.add(np.eye(3))
        >>> index.save("vectors.lev")
        >>> len(lv.load("vectors.lev"))
        3
    """
    index, gpus, guard = Index.__new__(Index), parse_device(device), FileGuard(shares_pages=mmap)
    auditor = None if audit is None else Auditor(audit)
    snapshot = IndexSnapshot.read(path, mmap, guard)
    index._initialize(snapshot.with_auditor(auditor or snapshot.auditor).to_device(gpus), guard)
    return index
