"""Meet the recall target when the neighbours of one shard's rows are in another shard.

A shard is calibrated on its own rows, but its queries resemble the rows of any shard. Most such
queries have their neighbours elsewhere, so misses on them cost no recall. The cross-shard
calibration uses only those rows of other shards that have near neighbours in this one. A search
uses the greater of the two efforts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leveret.cluster import runtime, shards
from leveret.cluster.manifest import Shard
from leveret.cluster.storage import Storage, make_data_name
from leveret.index.build import make_sample
from leveret.index.calibration import Calibration
from leveret.index.calibrator import calibrate
from leveret.index.request import SearchRequest
from leveret.index.snapshot import IndexSnapshot
from leveret.methods.base import MAX_HOLDOUT_ROWS
from leveret.serialization import archive
from leveret.serialization.records import from_tree, to_tree

_SAMPLE_SIZE = 2 * MAX_HOLDOUT_ROWS  # rows of all shards; with two, each gets a full query set
_MIN_QUERY_COUNT = 40  # fewer are too noisy to calibrate on, and are at most 1% of the sample
_NEIGHBOR_COUNT = 10  # the default k


class ShardSample(NamedTuple):
    """Rows of one shard, each with the distance to its `_NEIGHBOR_COUNT`-th neighbour there."""

    shard_number: int
    queries: NDArray[Any]
    thresholds: NDArray[np.float32]


@dataclass(frozen=True)
class _CombinedCalibration(Calibration):
    cross_shard: Calibration | None = None
    has_vectors: bool = True

    def estimate_effort(self, k: int, target: float) -> tuple[float, float] | None:
        if (local := super().estimate_effort(k, target)) is None or not self.cross_shard:
            return local
        k = min(k, self.cross_shard.max_k)
        if not self.has_vectors:  # no effort exceeds the maximum recall of the codes
            target = min(target, self.cross_shard.get_max_recall(k))
        foreign = self.cross_shard.estimate_effort(k, target)
        return foreign and max(local, foreign)


def sample_shard(snapshot: IndexSnapshot, number: int, total: int, threads: int) -> ShardSample:
    """Return shard `number`'s part of a uniform sample of an index that has `total` rows."""
    count = min(math.ceil(_SAMPLE_SIZE * snapshot.live_count / total), snapshot.live_count)
    rng = np.random.default_rng([snapshot.settings.seed, number])
    queries = snapshot.get_vectors(rng.choice(shards.get_live_rows(snapshot), count, replace=False))
    if snapshot.live_count <= _NEIGHBOR_COUNT:
        return ShardSample(number, queries, np.full(count, np.inf, np.float32))
    distances = _estimate_distances(snapshot, queries, _NEIGHBOR_COUNT + 1, threads)
    return ShardSample(number, queries, distances[:, -1])


def _estimate_distances(
    snapshot: IndexSnapshot, queries: NDArray[Any], k: int, threads: int
) -> NDArray[np.float32]:
    """Return the `k` nearest distances at the shard's recall target, or its maximum if lower."""
    calibration, recall = shards.get_data(snapshot).calibration, snapshot.settings.recall
    if calibration and not snapshot.settings.keep_vectors:
        recall = min(recall, calibration.get_max_recall(min(k, calibration.max_k)))
    return snapshot.search_parsed(queries, SearchRequest(k, recall, threads=threads))[1]


def _calibrate_shard(
    storage: Storage, shard: Shard, name: str, threads: int, *samples: ShardSample
) -> Shard:
    snapshot = shards.load_current(storage, shard, mmap=True)
    data = shards.get_data(snapshot)
    assert data.search_index is not None and data.calibration is not None
    foreign = [sample for sample in samples if sample.shard_number != shard.number]
    queries = np.concatenate([sample.queries for sample in foreign])
    thresholds = np.concatenate([sample.thresholds for sample in foreign])
    rows, miss_ratio = data.rows, data.calibration.miss_ratio
    if rows.has_vectors:
        distances = snapshot.search_parsed(queries, SearchRequest(1, 1, threads=threads))[1]
    else:
        distances = _estimate_distances(snapshot, queries, 1, threads)
    relevant = np.flatnonzero(distances[:, 0] <= thresholds)
    if len(relevant) < _MIN_QUERY_COUNT:
        return replace(shard, calibration_file=None)
    rng = np.random.default_rng(snapshot.settings.seed)
    queries = queries[rng.permutation(relevant)[:MAX_HOLDOUT_ROWS]]
    if not snapshot.vector_format.is_binary:  # indexed rows are float32, perhaps minus an origin
        queries = make_sample(queries, rows.transform.metric, rows.origin, threads).matrix
    cross_shard = calibrate(
        rows, data.search_index, queries, threads, miss_ratio, trains_rule=False
    )
    shards.save_tree(storage, name, {"seal": shard.checksum, "guide": to_tree(cross_shard)})
    return replace(shard, calibration_file=name)


def calibrate_shards(
    storage: Storage,
    targets: Sequence[Shard],
    samples: Sequence[Any],
    generation: int,
    threads: int,
) -> dict[int, Shard]:
    """Return `targets` by number, recalibrated on `samples`: `ShardSample`s or their references."""
    submit = runtime.make_task(_calibrate_shard, threads)
    names = {shard: make_data_name("guide", generation) for shard in targets}
    tasks = [submit(storage, shard, name, threads, *samples) for shard, name in names.items()]
    return {shard.number: shard for shard in runtime.gather_results(tasks, "Calibrating shards")}


def apply_cross_shard_calibration(
    storage: Storage, shard: Shard, snapshot: IndexSnapshot
) -> IndexSnapshot:
    """Return `snapshot` with its calibration combined with the shard's stored cross-shard one."""
    data = shards.get_data(snapshot)
    if shard.calibration_file is None or (local := data.calibration) is None:
        return snapshot
    tree = shards.read_tree(storage, shard.calibration_file)
    with archive.report_corruption(f"{storage}/{shard.calibration_file}"):
        if tree["seal"] != shard.checksum:
            raise ValueError(f"it belongs to another shard than {shard.file}")
        foreign = from_tree(Calibration, tree["guide"])
    if not foreign.max_k:
        return snapshot
    combined = _CombinedCalibration(
        **vars(local), cross_shard=foreign, has_vectors=data.rows.has_vectors
    )
    return shards.replace_data(snapshot, calibration=combined)
