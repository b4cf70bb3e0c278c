"""Read and write the files of one shard: its snapshot, tombstones and calibration."""

import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from leveret.cluster.manifest import Shard
from leveret.cluster.storage import Storage
from leveret.errors import FormatError
from leveret.index.data import IndexData
from leveret.index.snapshot import IndexSnapshot
from leveret.kernels import bitset
from leveret.serialization import archive
from leveret.serialization.mapping import FileGuard

_CHECKSUM_BYTES = 1 << 16  # the end of an index file has the checksum of each of its arrays


def _compute_checksum(path: Path) -> int:
    with open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, 0))
        return zlib.crc32(file.read())


def make_entry(
    snapshot: IndexSnapshot, number: int, name: str, checksum: int, is_mergeable: bool
) -> Shard:
    summary, is_calibrated = snapshot.describe(), bool(get_data(snapshot).calibration)
    layout = summary["bytes"]["total"], summary["method"], summary["vectors"]
    return Shard(number, name, checksum, snapshot.live_count, *layout, is_mergeable, is_calibrated)


def save(
    storage: Storage, name: str, snapshot: IndexSnapshot, guard: FileGuard | None = None
) -> int:
    """Write `snapshot`, and return the file's checksum."""
    with storage.stage_write(name) as path:
        archive.write(path, snapshot.to_tree(), storage.find_template(), guard)
        return _compute_checksum(path)


def read(
    storage: Storage, name: str, mmap: bool, guard: FileGuard | None = None
) -> tuple[IndexSnapshot, int]:
    """Return the snapshot in the file `name`, and the file's checksum."""
    with storage.fetch_file(name) as path:
        snapshot = IndexSnapshot.read(path, mmap, guard or FileGuard(shares_pages=mmap))
        return snapshot, _compute_checksum(path)


def load(
    storage: Storage, shard: Shard, mmap: bool, guard: FileGuard | None = None
) -> IndexSnapshot:
    """Return the shard's snapshot without applying its tombstone file."""
    snapshot, checksum = read(storage, shard.file, mmap, guard)
    if (checksum, snapshot.live_count) != (shard.checksum, shard.row_count):
        raise FormatError(f"{storage} is damaged: {shard.file} does not match the manifest")
    return snapshot


def load_current(
    storage: Storage, shard: Shard, mmap: bool, guard: FileGuard | None = None
) -> IndexSnapshot:
    return apply_tombstones(storage, shard, load(storage, shard, mmap, guard))


def get_data(snapshot: IndexSnapshot) -> IndexData:
    assert snapshot.data is not None  # a shard always has rows
    return snapshot.data


def replace_data(snapshot: IndexSnapshot, **changes: Any) -> IndexSnapshot:
    data = replace(get_data(snapshot), **changes)
    contents = snapshot.settings, snapshot.vector_format, data, snapshot.ids
    return IndexSnapshot(*contents, auditor=snapshot.auditor)


def get_live_rows(snapshot: IndexSnapshot) -> NDArray[Any]:
    rows = get_data(snapshot).rows
    return bitset.find_unset_rows(rows.tombstones, len(rows))


def save_tree(storage: Storage, name: str, tree: dict[str, Any]) -> None:
    with storage.stage_write(name) as path:
        archive.write(path, tree, storage.find_template())


def read_tree(storage: Storage, name: str) -> Any:
    with storage.fetch_file(name) as path:
        return archive.read(path, lambda *_: False)


def save_tombstones(
    storage: Storage, name: str, shard: Shard, snapshot: IndexSnapshot, rows: NDArray[Any]
) -> Shard:
    """Add `rows`, which are live in `snapshot`, to its tombstones, and return the new entry."""
    tombstones = bitset.add_rows(get_data(snapshot).rows.tombstones, rows)
    save_tree(storage, name, {"seal": shard.checksum, "dead": tombstones})
    return replace(shard, deleted_count=shard.deleted_count + len(rows), tombstone_file=name)


def apply_tombstones(storage: Storage, shard: Shard, snapshot: IndexSnapshot) -> IndexSnapshot:
    """Return a copy of `snapshot` that shares its arrays and has the shard's tombstones."""
    if shard.tombstone_file is None:
        return snapshot
    tree, data = read_tree(storage, shard.tombstone_file), get_data(snapshot)
    with archive.report_corruption(f"{storage}/{shard.tombstone_file}"):
        tombstones, row_count = tree["dead"], len(data.rows)
        live_count = len(bitset.find_unset_rows(tombstones, row_count))
        is_in_range = bitset.count_set_bits(tombstones) == row_count - live_count > 0
        if (tree["seal"], live_count) != (shard.checksum, shard.live_count) or not is_in_range:
            raise ValueError(f"it does not match the manifest entry of {shard.file}")
    rows = replace(data.rows, tombstones=tombstones)
    return replace_data(snapshot, rows=rows, change_count=data.change_count + shard.deleted_count)
