"""The tests that need Ray. test_cluster.py runs them, in a loopback-only network namespace.

An actor takes seconds to start, so most tests share one handle, and rebuild its index.
"""

import csv
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from cluster_isolation import is_isolated
from cluster_store import SECRET, Store
from reference import (
    assert_same,
    build_index,
    compute_overlap,
    compute_recall,
    make_embeddings,
    search_each,
)
from test_cluster import SAMPLE, SAMPLE_IDS, SAMPLE_ROWS

import leveret as lv
from leveret import cluster
from leveret.cli import main
from leveret.cluster import runtime, writes

ROWS, QUERIES = np.split(make_embeddings(650, 16), [600])
NAMES = np.array([f"row {number}" for number in range(600)], object)


@pytest.fixture(scope="module", autouse=True)
def ray():
    """Yield Leveret's local Ray, with a second node that joins with the token."""
    assert is_isolated()
    ray = runtime.connect()
    address = ray.get_runtime_context().gcs_address
    arguments = [
        "start",
        "--block",
        f"--address={address}",
        "--num-cpus=1",
        "--disable-usage-stats",
    ]
    node = subprocess.Popen(
        [sys.executable, "-m", "ray.scripts.scripts", *arguments, "--object-store-memory=100000000"]
    )
    while len(ray.nodes()) < 2:
        assert node.poll() is None
        time.sleep(0.1)
    yield ray
    ray.shutdown()
    node.kill()
    node.wait()


class Deployment:
    def __init__(self, root):
        self.source, self.path = root / "rows.npz", root / "index"
        self.build(ROWS)
        self.index = cluster.open(self.path)

    def build(self, rows, ids=None, metric="euclidean", **options):
        np.savez(self.source, vectors=rows, **({} if ids is None else {"id": np.array(list(ids))}))
        return self.build_from(self.source, metric, **options)

    def build_from(self, source, metric="euclidean", **options):
        return cluster.build(source, self.path, metric=metric, shards=2, force=True, **options)

    def get_shard_files(self):
        return [self.path / shard["file"] for shard in cluster.describe(self.path)["shards"]]


@pytest.fixture(scope="module")
def shared(ray, tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("shared"))
    with deployment.index:
        yield deployment


@pytest.fixture
def fresh(shared):
    """Return the shared deployment, rebuilt from ROWS."""
    shared.build(ROWS)
    return shared


def get_actors(index, number):
    return [replica.actor for replica in index._pool._replicas[number]]


def call_on_actor(ray, actor, function):
    return ray.get(actor.__ray_call__.remote(lambda _: function()))


@contextmanager
def run_under_load(check):
    """Call `check` repeatedly on another thread. Yield a function that waits for two calls."""
    stop, passed = threading.Event(), threading.Semaphore(0)

    def repeat_check():
        while not stop.is_set():
            check()
            passed.release()

    def wait_for_calls():
        while passed.acquire(blocking=False):
            pass
        for _ in range(2):
            while not passed.acquire(timeout=0.1):
                assert not future.done(), future.result()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat_check)
        try:
            wait_for_calls()
            yield wait_for_calls
            wait_for_calls()
        finally:
            stop.set()
        future.result()


def test_a_local_ray_listens_only_on_loopback_with_no_dashboard(ray, shared):
    lines = [
        x.split() for v in ("", "6") for x in Path(f"/proc/net/tcp{v}").read_text().split("\n")
    ]
    listening = {line[1].split(":")[0] for line in lines if line[3:4] == ["0A"]}
    assert listening
    assert listening <= {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}
    assert not ray._private.worker.get_dashboard_url()
    head = ray._private.worker._global_node.all_processes["gcs_server"][0].process
    assert b"RAY_USAGE_STATS_ENABLED=0" in Path(f"/proc/{head.pid}/environ").read_bytes()


@pytest.mark.parametrize(
    ("metric", "ids"), [("euclidean", None), ("cosine", NAMES), ("hamming", np.arange(600) * -7)]
)
def test_results_equal_those_of_a_single_index(shared, metric, ids):
    rows, queries = (ROWS > 0, QUERIES > 0) if metric == "hamming" else (ROWS, QUERIES)
    shared.build(rows, ids, metric)
    index, reference = shared.index, build_index(rows, metric, ids=ids)
    keys = np.arange(600) if ids is None else ids
    assert (len(index), index.dim, index.metric) == (600, 16, metric)
    for k, allow in [(10, None), (700, None), (10, keys[::9]), (10, keys[:3]), (10, [])]:
        expected = reference.search(queries, k, recall=1, allow=allow)
        assert_same(index.search(queries, k, recall=1, allow=allow), expected)
    assert_same(index.search(queries[0]), reference.search(queries[0]))
    assert index.search(queries[:0]).ids.shape == (0, 10)
    radius = float(np.median(reference.search(queries, 20).distances[:, -1]))
    actual = index.within(queries, radius, allow=index.filter(keys[::2]))
    for pair in zip(actual, reference.within(queries, radius, allow=keys[::2]), strict=True):
        assert_same(*pair)
    assert_same(index.within(queries[0], radius), reference.within(queries[0], radius))
    np.testing.assert_array_equal(index.get(keys[[599, 0, 599]]), rows[[599, 0, 599]])
    np.testing.assert_array_equal(index.get(keys[5]), rows[5])
    assert keys[400] in index and "other" not in index and 1.5 not in index
    assert [len(lv.load(file)) for file in shared.get_shard_files()] == [300, 300]


def test_packing_preserves_queries_and_ids(shared):
    rng, ids = np.random.default_rng(0), np.arange(600) + 2**31 - 400
    rows, integers = rng.integers(256, size=(600, 16)), rng.integers(256, size=(7000, 16))
    shared.build(rows, ids)
    reference, mixed = build_index(rows, ids=ids), np.vstack([integers[:2000], [[256, 0.5] * 8]])
    for queries in (integers, mixed, integers + 0.25, mixed.astype(np.float16)[::-2]):
        actual = shared.index.search(queries)
        assert_same(actual, reference.search(queries))
        assert actual.ids.dtype == np.int64 and actual.distances.flags.writeable


def test_invalid_input_is_rejected_and_changes_nothing(fresh):
    index, invalid_rows = fresh.index, ROWS.copy()
    invalid_rows[450, 3] = np.nan
    before = index.describe()
    for message, call in {
        "query 450": lambda: index.search(invalid_rows),
        "query 0": lambda: index.within(np.full(16, 1e300), 1),
        "width 3": lambda: index.search([1, 2, 3]),
        "k must": lambda: index.search(QUERIES, 0),
        "integer ids, but allow": lambda: index.search(QUERIES, allow=["a"]),
        "row 450 holds": lambda: index.add(invalid_rows),
        "repeats the id": lambda: index.add(ROWS[:2], [4, 4]),
        "integer ids, but ids has": lambda: index.add(ROWS[0], "a"),
        "npz: row 450": lambda: fresh.build(invalid_rows),
        "id 7 is repeated.*shards 0 and 1": lambda: fresh.build(ROWS, [*range(599), 7]),
        "id 'row 3' is repeated": lambda: fresh.build(ROWS, [*NAMES[:599], "row 3"]),
        "too few": lambda: fresh.build(ROWS[:1]),
    }.items():
        with pytest.raises(lv.InputError, match=message):
            call()
    with pytest.raises(lv.UnknownIdError, match="600"):
        index.get([1, 600])
    assert index.describe() == before == cluster.describe(fresh.path, check=True)


def test_cli_builds_describes_and_searches_a_sharded_index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.eye(9))

    def run_command(command):
        return CliRunner().invoke(main, command, catch_exceptions=False).output

    assert "9 × 9" in run_command("build rows.npy -o parts --metric l2 --shards 1")
    assert "use force" in run_command("build rows.npy -o parts --metric l2 --shards 1")
    assert "one shard" in run_command("info parts")
    assert run_command("search parts rows.npy -k 1").splitlines()[-1] == "8,1,8,0.0"
    assert "needs a collection" in run_command("search parts rows.npy --where {}")
    assert "is a sharded index" in run_command("add parts rows.npy --metric l2")


def test_source_files_are_concatenated(shared, tmp_path):
    for number, rows in enumerate(np.split(ROWS, [100, 100, 450])):
        np.save(tmp_path / f"{number}.npy", rows)
    shared.build_from(tmp_path)
    np.testing.assert_array_equal(shared.index.get(range(600)), ROWS)
    np.save(tmp_path / "4.npy", ROWS[:, :8])
    with pytest.raises(lv.InputError, match=r"width 16, but .* width 8"):
        shared.build_from(tmp_path / "*.npy")
    np.savez(tmp_path / "5.npz", vectors=ROWS, id=np.arange(600) + 600)
    with pytest.raises(lv.InputError, match=r"no ids, but .* integer ids"):
        shared.build_from([tmp_path / "0.npy", tmp_path / "5.npz"])


def test_csv_ids_are_strings_if_any_shard_has_a_string_id(shared, tmp_path):
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["sku", "x0", "x1"], [1, 1, 0], [2, 2, 0], [3, 3, 0], ["a", 4, 0]]
        )
    shared.build_from(tmp_path / "rows.csv", id_column="sku", vector_column="x*")
    assert shared.index.search([0, 0]).ids.tolist() == ["1", "2", "3", "a"]


def test_a_build_resumes_only_with_the_same_inputs_and_settings(tmp_path):
    source, path = tmp_path / "rows.npy", tmp_path / "index"
    np.save(source, ROWS)

    def build_without_manifest(**options):
        """Simulate a build that stops before the manifest. Return each shard's file and mtime."""
        built = cluster.build(source, path, **{"metric": "l2", "shards": 2, **options})
        cluster.describe(path, check=True)
        next(path.glob("*.json")).unlink()
        files = [path / shard["file"] for shard in built["shards"]]
        return [(file, file.stat().st_mtime_ns) for file in files]

    first = build_without_manifest()
    with pytest.raises(lv.FormatError, match="has not finished"):
        cluster.open(path)
    first[1][0].write_bytes(first[1][0].read_bytes()[:5000])
    resumed = build_without_manifest()
    assert resumed[0] == first[0] and resumed[1] != first[1]
    assert not set(build_without_manifest(metric="cosine")) & set(resumed)
    np.save(source, -ROWS)
    np.testing.assert_array_equal(
        lv.load(build_without_manifest(metric="cosine")[0][0]).get(0), -ROWS[0]
    )


def test_writes_give_the_results_of_a_single_index(fresh):
    index, reference, rng = fresh.index, build_index(ROWS), np.random.default_rng(0)
    user_files = [fresh.path / "notes.txt", fresh.path / "shard-1.lev"]
    for file in user_files:
        file.write_text("user data")
    prepared = index.filter(range(0, 800, 2))
    for step in range(8):
        rows, deleted_ids = make_embeddings(12, 16, step + 1), rng.choice(640, 20)
        ids = rng.choice(700, 12, replace=False) if step % 2 else None
        index.add(rows, ids), reference.add(rows, ids)
        assert index.delete(deleted_ids) == reference.delete(deleted_ids)
        assert_same(index.search(rows, 800), reference.search(rows, 800))
    assert_same(
        index.search(QUERIES, allow=prepared), reference.search(QUERIES, allow=range(0, 800, 2))
    )
    shards = cluster.describe(fresh.path, check=True)["shards"]
    assert len(shards) == 3
    assert all(5 * shard["deleted"] <= shard["rows"] for shard in shards)
    assert len(list(fresh.path.glob("*-*-*.lev"))) <= 2 * 2 * len(shards)
    assert len(list(fresh.path.glob("*.json"))) <= 16

    assert index.delete(range(800)) == reference.delete(range(800)) > len(index) == 0
    assert index.search(QUERIES).ids.shape == (50, 0)
    assert len(index.within(QUERIES[0], 9).ids) == 0
    index.add(ROWS[0]), reference.add(ROWS[0])
    assert index.search(ROWS[0]).ids == reference.search(ROWS[0]).ids >= 600
    assert [file.read_text() for file in user_files] == ["user data", "user data"]


def test_large_added_shards_are_merged_in_tiers(fresh, monkeypatch):
    monkeypatch.setattr(writes, "_SMALL_SHARD_BYTES", 0)
    sizes = []
    for rows in np.split(QUERIES, 5):
        fresh.index.delete(625)
        fresh.index.add(rows)
        sizes.append([shard["rows"] for shard in fresh.index.describe()["shards"][2:]])
    assert sizes == [[10], [20], [20, 10], [39], [39, 10]]
    live_rows = np.delete(np.arange(50), 25)
    np.testing.assert_array_equal(fresh.index.get(600 + live_rows), QUERIES[live_rows])


def test_the_recall_target_holds_when_rows_are_sorted_by_topic(shared):
    """Under dot, the neighbours of both topics lie among the longer rows of the second."""
    points = np.vstack([make_embeddings(8400, 48, topic) * (1 + 2 * topic) for topic in range(2)])
    is_query = np.arange(len(points)) % 28 == 0
    rows, queries = points[~is_query], points[is_query]
    shared.build(rows, metric="dot", method="graph", recall=0.9)
    for k in (1, 10):
        actual = [shared.index.search(batch, k) for batch in np.split(queries, 150)]
        results = [np.vstack(column) for column in zip(*actual, strict=True)]
        assert compute_recall(results, rows, queries, "dot", k) >= 0.89
    ids, distances = search_each(
        shared.index, queries, allow=shared.index.filter(range(0, len(rows), 2))
    )
    assert compute_recall((ids // 2, distances), rows[::2], queries, "dot", 10) >= 0.89
    audit = shared.index.describe()["audit"]
    assert audit["query_count"] >= 64
    assert audit["interval"][1] >= 0.9
    shard = lv.load(shared.get_shard_files()[1])
    single_shard_ids = shard.search(queries, effort=shard.describe()["search_plan"]["effort"]).ids
    assert (
        compute_overlap(single_shard_ids, rows, queries, "dot") < 0.89
    )  # the shard's own calibration is too low
    assert_same(
        shared.index.search(queries, recall=1), build_index(rows, "dot", "flat").search(queries)
    )


def test_with_no_vectors_kept_rows_are_added_and_recall_holds(shared):
    rows, queries = np.split(make_embeddings(4100), [3800])
    shared.build(rows[:2400], keep_vectors=False, recall=0.9)
    shared.index.add(rows[2400:3600]), shared.index.add(rows[3600:])
    assert [shard["rows"] for shard in shared.index.describe()["shards"]] == [1200, 1200, 1400]
    assert compute_overlap(shared.index.search(queries).ids, rows, queries, "euclidean") >= 0.89
    with pytest.raises(lv.RecallError):
        shared.index.search(queries, recall=1)


def test_corrupt_or_missing_shard_raises_format_error(fresh):
    first, second = fresh.get_shard_files()
    shutil.copy(second, first)
    with pytest.raises(lv.FormatError, match=first.name):
        fresh.index.search(QUERIES)
    first.unlink()
    with pytest.raises(lv.FormatError, match=first.name):
        fresh.index.search(QUERIES, partial=True)


def test_id_of_the_wrong_type_is_rejected_in_every_call(shared):
    index = shared.index
    for ids, wrong_ids in [(None, ["7", 7.0, None, True]), (NAMES, [7])]:
        shared.build(ROWS, ids)
        for wrong_id, call in itertools.product(
            wrong_ids,
            [
                index.get,
                index.delete,
                index.filter,
                lambda keys: index.add(ROWS[:1], keys),
                lambda keys: index.search(QUERIES[:0], allow=keys),
                lambda keys: index.within(QUERIES, 1, allow=keys),
            ],
        ):
            with pytest.raises(lv.InputError, match=repr(wrong_id)):
                call([wrong_id])
        assert len(index) == 600 and not any(wrong_id in index for wrong_id in wrong_ids)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_rows_far_from_the_origin_are_searched_exactly(shared, dtype):
    points = np.random.default_rng(0).uniform(0, 3000, (700, 3)) + 1.7e9
    rows, queries = np.split(points.astype(dtype), [650])
    shared.build(rows[:600], method=lv.HNSW(4))
    assert list(shared.path.glob("guide-*"))
    for added_rows in np.split(rows[600:], [1, 25]):
        shared.index.add(added_rows)
    expected = np.sort(np.linalg.norm(queries[:, None] - rows, axis=2))[:, :10]
    np.testing.assert_allclose(shared.index.search(queries, recall=1).distances, expected, 1e-6)
    np.testing.assert_array_equal(shared.index.get(range(650)), rows)


def test_purging_and_closing_remove_deleted_rows_from_every_file(shared):
    names = np.array([f"user-{number:04}" for number in range(600)], object)
    shared.build(ROWS, names, method=lv.HNSW(8))

    def find_stored_rows(numbers):
        data = b"".join(file.read_bytes() for file in shared.path.iterdir())
        return [n for n in numbers if names[n].encode() in data or ROWS[n].tobytes() in data]

    shared.index.delete(names[[3, 400]])
    assert find_stored_rows([3, 400]) == [3, 400]
    shared.index.purge()
    assert find_stored_rows([3, 4, 400]) == [4]
    with cluster.open(shared.path) as index:
        index.add(QUERIES[:2], [names[4], "short-lived"])
        index.delete([names[4], names[5], "short-lived"])
    assert find_stored_rows([4, 5, 6]) == [6]
    assert not any(QUERIES[1].tobytes() in file.read_bytes() for file in shared.path.iterdir())
    live_rows = np.delete(np.arange(600), [3, 4, 5, 400])
    expected = build_index(ROWS[live_rows], ids=names[live_rows]).search(QUERIES, recall=1)
    assert_same(shared.index.search(QUERIES, recall=1), expected)


def test_the_sample_of_version_1_is_searched(shared):
    shutil.rmtree(shared.path)
    shutil.copytree(SAMPLE, shared.path)
    expected = build_index(SAMPLE_ROWS, ids=SAMPLE_IDS).search(SAMPLE_ROWS, recall=1)
    np.testing.assert_array_equal(shared.index.search(SAMPLE_ROWS, recall=1)[1], expected[1])
    np.testing.assert_array_equal(shared.index.get(SAMPLE_IDS), SAMPLE_ROWS)


def test_killed_actor_restarts_without_wrong_or_missing_results(ray, fresh):
    reference = build_index(ROWS)
    assert fresh.index.delete(range(20)) == reference.delete(range(20))
    expected, actor = reference.search(QUERIES), get_actors(fresh.index, 0)[0]
    before = call_on_actor(ray, actor, os.getpid)
    with run_under_load(lambda: assert_same(fresh.index.search(QUERIES), expected)):
        os.kill(before, signal.SIGKILL)
    assert call_on_actor(ray, actor, os.getpid) != before


def test_replicas_fail_over_and_an_unavailable_shard_is_reported(ray, fresh):
    expected = build_index(ROWS).search(QUERIES)
    with cluster.open(fresh.path, replicas=2) as index:
        first, second = get_actors(index, 1)
        get_node_id = lambda: runtime.connect().get_runtime_context().get_node_id()  # noqa: E731
        assert (
            len(
                {call_on_actor(ray, x, get_node_id) for x in (first, second, *get_actors(index, 0))}
            )
            == 2
        )
        with run_under_load(lambda: assert_same(index.search(QUERIES), expected)):
            ray.kill(first)
        assert index.search(QUERIES, partial=True).missing == ()
        os.kill(call_on_actor(ray, second, os.getpid), signal.SIGSTOP)
        index._pool.timeout = 2
        with pytest.raises(cluster.ShardUnavailableError, match="shard 1 ") as raised:
            index.search(QUERIES)
        actual = index.search(QUERIES, partial=True)
        assert actual.missing == raised.value.shards == (1,)
        assert_same(actual, build_index(ROWS[:300]).search(QUERIES))
        assert index.within(QUERIES[0], 1, partial=True).missing == (1,)
    with pytest.raises(cluster.ClusterError, match="closed"):
        index.search(QUERIES)


def test_remote_storage_survives_a_killed_worker_and_a_write_conflict(shared, tmp_path):
    source, path, secret = tmp_path / "rows.npy", tmp_path / "index", {"secret": SECRET}
    np.save(source, ROWS)
    (tmp_path / "kill").touch()
    cluster.build(source, f"store://{path}", metric="l2", shards=2, storage_options=secret)
    assert not (tmp_path / "kill").exists()
    shutil.rmtree(shared.path)
    shared.path.symlink_to(path)  # makes the shared handle a second handle on this index
    other, moved = shared.index, [0, 299, 300, 599]

    def assert_single_manifest():
        ids, distances = other.search(np.zeros(16), 700, allow=moved)
        assert sorted(ids) == moved
        assert len(set(distances)) == 1 or distances.max() < 10

    with cluster.open(f"store://{path}", storage_options=secret) as index:
        assert_same(index.search(QUERIES), build_index(ROWS).search(QUERIES))
        with run_under_load(assert_single_manifest):
            for step in range(1, 5):
                index.add(np.full((4, 16), 100 * step), moved)
        Store.before_create = lambda: other.add(QUERIES[0])
        index.add(QUERIES[1])
        for handle in (index, other):
            np.testing.assert_array_equal(handle.get([600, 601]), QUERIES[:2])
            assert len(handle) == 602
    assert not any(SECRET.encode() in file.read_bytes() for file in path.iterdir())
