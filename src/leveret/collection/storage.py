"""Keep a collection's index consistent with its database, and write to both.

A write computes the next `IndexSnapshot`, which validates the input. It then writes a snapshot file
if one is due, and commits one transaction that names the file. Only then do searches see it. Other
handles notice that the seq has advanced, and load the snapshot file or replay the change log.
"""

import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leveret.collection import snapshots
from leveret.collection.database import Connection, WriteBatch
from leveret.collection.directory import DATABASE_FILE, Directory, StaleHandleError
from leveret.collection.forking import create_registered
from leveret.collection.lock_files import call_with_lock_file, make_busy_error
from leveret.collection.schema import DatabaseState
from leveret.collection.where_filter import ColumnCache
from leveret.errors import BusyError, FormatError, InputError
from leveret.index.audit import Auditor
from leveret.index.config import Settings
from leveret.index.snapshot import IndexSnapshot
from leveret.inputs.validation import VectorFormat
from leveret.kernels.locks import ReentrantLock
from leveret.kernels.processors import count_default_threads
from leveret.metrics import BINARY
from leveret.serialization.archive import report_corruption
from leveret.serialization.records import from_tree, to_tree
from leveret.serialization.replacement import sync_directory

# A snapshot file is due when the log exceeds both this many changes and this fraction of the rows.
# Lower limits shorten the replay on opening, and rewrite the whole index more often.
_LOG_LIMIT, _LOG_LIMIT_AT_CLOSE = (2000, 1 / 8), (200, 1 / 200)
_logger = logging.getLogger("leveret")


class VersionedSnapshot(NamedTuple):
    """A snapshot that includes every write before `seq`."""

    seq: int
    snapshot: IndexSnapshot


class CollectionStorage:
    """The connections, locks and current snapshot of one handle.

    With a `path` of None it is in memory. With `create`, a missing database file is created.
    """

    def __init__(self, path: Path | None, timeout: float, create: bool, auditor: Auditor) -> None:
        self.path, self._timeout = path or Path(":memory:"), timeout
        self._directory = _open_directory(path, create) if path else None
        self.reader = Connection(self._directory, timeout)
        self.writer = Connection(self._directory, timeout) if path else self.reader
        self.column_cache = ColumnCache(self.reader, None)
        self._current: VersionedSnapshot | None = None
        self._identity: str | None = None
        self._auditor = auditor
        self._needs_snapshot_file = False
        self._create_locks()
        create_registered(lambda: self, CollectionStorage._create_locks)

    def _create_locks(self) -> None:
        """Create the locks. A forked child repeats it, since it lacks the locks' owner threads."""
        self._write_lock, self._snapshot_lock = ReentrantLock(), ReentrantLock()
        self.column_cache.lock = ReentrantLock()
        self._has_written = self._has_deleted = False

    def open(self, new_settings: Settings | None) -> Settings:
        """Return the stored settings. A missing collection is created with `new_settings`."""

        def prepare_database() -> Any:
            if self._directory:
                self.writer.enable_wal()
                self.writer.disconnect()  # only a database in WAL mode gets a guard
            if self.writer.read_settings() is None:
                self.writer.create_database(to_tree(new_settings))
            return self.writer.read_settings()

        if (tree := self.reader.read_settings()) is None:
            if new_settings is None:
                raise _make_missing_error(self.path if self._directory else None)
            tree = self._call_as_writer(prepare_database, self._timeout)
        elif not self.reader.is_in_wal_mode() and os.access(self.reader.path, os.W_OK):
            self._call_as_writer(prepare_database, self._timeout)  # a copy made by VACUUM INTO
        if self._directory:
            self.reader.reconnect_if_unguarded()
        with report_corruption(self.reader.path):
            self.settings = from_tree(Settings, tree)
        return self.settings

    def get_vector_format(self, state: DatabaseState) -> VectorFormat:
        return VectorFormat(self.settings.metric.kind in BINARY, state.dim, state.unpacked_width)

    def read_state(self) -> DatabaseState:
        """Return the latest state. Raises StaleHandleError unless it is of the opened database."""
        current, identity = self._current, self._identity
        self.reader.check_path()
        state = self.reader.poll_state()
        # A file that is overwritten in place keeps its inode.
        if identity not in (None, state.identity) or (current and state.seq < current.seq):
            raise StaleHandleError.from_path(self.path)
        self._identity = state.identity
        return state

    def get_current_snapshot(self) -> VersionedSnapshot:
        """Return a snapshot that includes every write that has returned, in any process."""
        current, state = self._current, self.read_state()
        if current is not None and current.seq == state.seq:
            return current
        current = self._refresh()
        if self._needs_snapshot_file:
            # The file only saves time, so a locked, full or read-only directory is no error.
            with contextlib.suppress(OSError):
                self.run_write(partial(self._commit, write_file=True), timeout=0)
        return current

    def is_purged(self, seq: int) -> bool:
        """Return whether rows that were live at `seq` may have left the database."""
        return self.reader.poll_state().purged_seq > seq

    def run_write[T](
        self, function: Callable[[DatabaseState, IndexSnapshot], T], timeout: float | None = None
    ) -> T:
        """Return `function(state, snapshot)`, called under the writer lock with current values."""
        self.read_state()
        timeout = self._timeout if timeout is None else timeout
        return self._call_as_writer(partial(self._call_with_latest, function), timeout)

    def _call_with_latest[T](self, function: Callable[[DatabaseState, IndexSnapshot], T]) -> T:
        snapshot = self._refresh().snapshot
        self.writer.check_path()
        self.writer.migrate()
        self._has_written = True
        return function(self.read_state(), snapshot)

    def write(
        self, state: DatabaseState, previous: IndexSnapshot, batch: WriteBatch, threads: int
    ) -> None:
        """Apply `batch` to the index and commit it. Call it within `run_write`."""
        first_seq, deleted_seqs = state.seq, np.array(batch.deleted_seqs, np.int64)
        seqs, vector_format = first_seq + np.arange(len(batch.ids)), self.get_vector_format(state)
        snapshot = previous.apply_changes(vector_format, batch.matrix, seqs, deleted_seqs, threads)
        if previous.data is None:
            queries = self.writer.read_sample_queries(snapshot.vector_format)
            snapshot = _restore_calibration(snapshot, queries, threads)
        state = state._replace(seq=first_seq + max(len(seqs), len(deleted_seqs)))
        if batch.deleted_seqs:
            state, self._has_deleted = state._replace(needs_erasure=True), True

        def write_rows() -> None:
            self.writer.delete_rows(batch.deleted_seqs, state.seq)
            self.writer.insert_rows(batch, first_seq, snapshot.storage_dtype)

        # No other handle should have to repeat a build or a calibration.
        old, new = (version.data and version.data.calibration for version in (previous, snapshot))
        write_file = new is not old or self._is_snapshot_file_due(state, snapshot, _LOG_LIMIT)
        self._commit(state, snapshot, write_rows, write_file=write_file)

    def calibrate(
        self, state: DatabaseState, previous: IndexSnapshot, queries: NDArray[Any], threads: int
    ) -> None:
        """Calibrate within `run_write`. It consumes a seq, so that other handles load the file."""
        snapshot = previous.calibrate(queries, threads)
        sample = snapshot.sample_queries
        assert sample is not None
        write_rows = partial(self.writer.set_sample_queries, sample, snapshot.storage_dtype)
        self._commit(state._replace(seq=state.seq + 1), snapshot, write_rows, write_file=True)

    def close(self) -> None:
        """Erase deleted rows, and release everything. It may be called again after Ctrl-C."""
        try:
            # A signal handler may close the collection in the middle of its own thread's write.
            if self._directory and self._current and not self._write_lock.is_owned():
                with self._write_lock:
                    self._finish_writing()
                    self._release()
            self._release()
        except BaseException:
            self._release()
            raise

    def _finish_writing(self) -> None:
        """Clean up. Only a handle that deleted rows waits for the lock, or raises on failure."""
        if self._current is None:  # another thread closed it first
            return
        must_erase = False
        try:
            needs_erasure = self.read_state().needs_erasure
            must_erase = needs_erasure and self._has_deleted
            is_writable = os.access(self.reader.path, os.W_OK)
            if must_erase or (is_writable and (needs_erasure or self._has_written)):
                clean_up = partial(self._call_with_latest, self._clean_up)
                self._call_with_lock_file(clean_up, self._timeout if must_erase else 0)
        except StaleHandleError:
            pass  # the next handle to close the moved collection erases the rows
        except (OSError, FormatError) as error:
            if must_erase:
                error.add_note(
                    f"Every write to {self.path} is stored, but its files may still hold deleted "
                    "rows. Open and close it again to erase them."
                )
                raise
            if not isinstance(error, BusyError):
                _logger.warning("leveret: cannot clean up %s: %s", self.path, error)

    def _release(self) -> None:
        self._current = None
        self.writer.close()
        self.reader.close()
        if self._directory:
            self._directory.close()

    def _clean_up(self, state: DatabaseState, snapshot: IndexSnapshot) -> None:
        """Write a snapshot file if one is due, remove unused files, and erase deleted rows."""
        assert self._directory is not None
        is_outdated = self._is_snapshot_file_due(state, snapshot, _LOG_LIMIT_AT_CLOSE)
        if state.needs_erasure:
            is_format_1 = state.snapshot_file is not None and state.snapshot_digest is None
            is_outdated |= is_format_1 or self.writer.has_deletions(state.snapshot_seq)
        if is_outdated:
            state = self._commit(state, snapshot, write_file=True)
        snapshots.remove_unused_files(self._directory, state)
        if state.needs_erasure:
            sync_directory(self.path)
            state = state._replace(purged_seq=state.snapshot_seq)
            self._commit(state, snapshot, partial(self.writer.purge_rows, state.purged_seq))
            self.writer.erase_free_space()
            # Last, so that the next handle repeats whatever a crash interrupted.
            self._commit(state._replace(needs_erasure=False), snapshot)

    def _is_snapshot_file_due(
        self, state: DatabaseState, snapshot: IndexSnapshot, log_limit: tuple[int, float]
    ) -> bool:
        max_change_count = max(log_limit[0], log_limit[1] * snapshot.live_count)
        return self._needs_snapshot_file or state.seq - state.snapshot_seq > max_change_count

    def _call_as_writer[T](self, function: Callable[[], T], timeout: float) -> T:
        """Return `function()`, called under the writer lock of both threads and processes.

        SQLite's own lock lets a checkpoint run concurrently with a commit, which before 3.51.3
        could corrupt the file (the "WAL-reset bug" in SQLite's notes on WAL). Checkpoints run only
        under the writer lock, or on closing the last connection.
        """
        if self._write_lock.is_owned():
            raise BusyError(f"this thread is already inside a write to {self.path}")
        with self._write_lock.limit_wait(timeout, partial(make_busy_error, self.path, timeout)):
            return self._call_with_lock_file(function, timeout)

    def _call_with_lock_file[T](self, function: Callable[[], T], timeout: float) -> T:
        if self._directory is None:
            return function()
        return call_with_lock_file(self._directory, "writer.lock", timeout, function)

    def _refresh(self) -> VersionedSnapshot:
        """Bring the current snapshot to the database's seq, and return it."""
        with self._snapshot_lock:
            current, tried_file = self._current, None
            while True:
                state = self.read_state()
                if current is not None and current.seq == state.seq:
                    break
                if current is None or current.seq < state.snapshot_seq:
                    current = self._load_snapshot(state, state.snapshot_file == tried_file)
                    tried_file = state.snapshot_file
                if current and (latest := self._replay_log(current, state.snapshot_seq)):
                    current = latest
                    break
            self._current = current
            return current

    def _load_snapshot(self, state: DatabaseState, is_retry: bool) -> VersionedSnapshot | None:
        """Return the snapshot in the file that `state` names, or else an empty one.

        A first failure returns None, since a writer may just have replaced the file.
        """
        if state.snapshot_file is not None:
            try:
                snapshot = snapshots.read_snapshot(self.path, state, self.settings, self.reader)
                return VersionedSnapshot(state.snapshot_seq, snapshot.with_auditor(self._auditor))
            except (FormatError, FileNotFoundError) as error:
                if not is_retry:
                    return None
                _logger.warning("leveret: %s; rebuilding it", error)
                self._needs_snapshot_file = True
        empty = IndexSnapshot.create_empty(self.settings)
        return VersionedSnapshot(0, empty.with_auditor(self._auditor))

    def _replay_log(self, base: VersionedSnapshot, snapshot_seq: int) -> VersionedSnapshot | None:
        """Return `base` with every later change, or None if a newer snapshot file has appeared."""

        def read_changes() -> Any:
            state = self.reader.read_state()
            if state.snapshot_seq > max(snapshot_seq, base.seq):
                return None
            vector_format, is_empty = self.get_vector_format(state), base.snapshot.data is None
            queries = self.reader.read_sample_queries(vector_format) if is_empty else ()
            changes = self.reader.read_changes(base.seq, vector_format)
            return state.seq, vector_format, *changes, queries

        if (result := self.reader.read(read_changes)) is None:
            return None
        seq, vector_format, matrix, seqs, deleted_seqs, queries = result
        threads = count_default_threads()
        snapshot = base.snapshot.apply_changes(
            vector_format, matrix, seqs, deleted_seqs, threads, keep_float64=True
        )
        return VersionedSnapshot(seq, _restore_calibration(snapshot, queries, threads))

    def _commit(
        self,
        state: DatabaseState,
        snapshot: IndexSnapshot,
        write_rows: Callable[[], object] | None = None,
        write_file: bool = False,
    ) -> DatabaseState:
        """Commit `write_rows` and `state`, publish `snapshot`, and return the stored state."""
        if write_file:
            if self._directory:
                self._remove_unused_files(state)
                state = snapshots.write_snapshot(self._directory, state, snapshot)
            # Running searches may still read the rows deleted since the previous file.
            state = state._replace(purged_seq=state.snapshot_seq, snapshot_seq=state.seq)

        def write_all() -> None:
            if write_rows:
                write_rows()
            if write_file:
                self.writer.purge_rows(state.purged_seq)
            self.writer.set_state(state)

        with self._snapshot_lock:
            self.writer.write(write_all)
            self._current = VersionedSnapshot(state.seq, snapshot)
        if write_file:
            self._needs_snapshot_file = False
            self._remove_unused_files(state)
        return state

    def _remove_unused_files(self, state: DatabaseState) -> None:
        """Remove unused files, and ignore errors since the write may already be committed."""
        if self._directory:
            with contextlib.suppress(OSError, StaleHandleError):
                snapshots.remove_unused_files(self._directory, state)


def _open_directory(path: Path, create: bool) -> Directory:
    if create and not (path / DATABASE_FILE).exists():
        path.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path / DATABASE_FILE, os.O_RDONLY | os.O_CREAT, 0o644))  # SQLite's mode
        sync_directory(path)
        sync_directory(path.parent)
    try:
        return Directory(path)
    except (FileNotFoundError, NotADirectoryError):
        raise _make_missing_error(path) from None


def _make_missing_error(path: Path | None) -> InputError:
    if path is None:
        return InputError("a collection in memory needs a metric")
    return InputError(f"there is no collection at {path}; pass a metric to create one")


def _restore_calibration(snapshot: IndexSnapshot, queries: Any, threads: int) -> IndexSnapshot:
    """Calibrate on the stored `queries`, which a snapshot built from an empty one lacks."""
    return snapshot.calibrate(queries, threads) if len(queries) and snapshot.data else snapshot
