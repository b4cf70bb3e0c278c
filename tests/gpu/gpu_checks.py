"""The GPU path against brute force and the CPU path. `test_gpu.py` says where these run."""

import pickle

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from reference import (
    METRICS,
    assert_same,
    build_index,
    compute_overlap,
    compute_recall,
    make_embeddings,
    make_rows_and_queries,
)

import leveret as lv
from leveret.cli import main
from leveret.gpu import codes, searcher
from leveret.index import calibrator, cost, rule_training

ROWS, QUERIES = make_rows_and_queries(1500, 128)
TWO_DEVICES = ["cuda:0", "cuda:0"]
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def shorten_calibration(monkeypatch):
    monkeypatch.setattr(calibrator, "_QUERY_COUNTS_BY_K", ({1: 16},))
    monkeypatch.setattr(rule_training, "_FAMILY_SIZE", 1)
    monkeypatch.setattr(rule_training, "_HOLDOUT_COUNT", 4)


@pytest.mark.parametrize("metric", METRICS)
def test_exact_search_is_the_cpus(metric):
    rows = np.vstack([ROWS * np.geomspace(0.1, 10, 1500)[:, None], np.zeros((3, 48))])
    index, queries = build_index(rows, metric, device="cuda"), np.vstack([QUERIES[:8], rows[-1:]])
    result = index.search(queries, 7)
    assert compute_recall(result, rows.astype(np.float32), queries, metric, 7) == 1
    assert index.describe()["device"] == "cuda"
    np.testing.assert_array_equal(
        result.ids[:8], build_index(rows, metric).search(QUERIES[:8], 7).ids
    )


@pytest.mark.parametrize(("dim", "dtype"), [(1, np.float32), (130, np.uint8), (300, np.float16)])
def test_any_width_and_a_k_of_1024(dim, dtype):
    rows = np.abs(make_embeddings(1100, dim) * 100).astype(dtype)
    result = build_index(rows, device=TWO_DEVICES).search(rows[0], 1024)
    assert compute_recall(result, rows, rows[0], "euclidean", 1024) == 1


def test_copies_overflow_a_candidate_list_and_far_rows_do_not_cancel():
    rows = np.vstack([np.repeat(ROWS[:1], 700, 0), ROWS[:300]]) + np.float32(1e4)
    assert (
        compute_recall(
            build_index(rows, device="cuda").search(rows[-2:]), rows, rows[-2:], "euclidean", 10
        )
        == 1
    )
    ids, distances = build_index(rows, device="cuda").search(rows[0])
    assert (len(set(ids)), distances.max()) == (10, 0)


def test_updates_filters_and_radius_on_two_devices():
    names = [f"r{row}" for row in range(1500)]
    indexes = [
        build_index(ROWS[:1200], ids=names[:1200], device=device) for device in ("cpu", TWO_DEVICES)
    ]
    for index in indexes:
        index.add(ROWS[1200:], names[1200:])
        index.delete(names[::9])
    for search in (
        lambda index: index.search(QUERIES[:5]),
        lambda index: index.search(QUERIES[:5], allow=names[1190:1205]),
        lambda index: index.within(QUERIES[0], 2.5),
    ):
        actual, expected = map(search, indexes)
        np.testing.assert_array_equal(actual.ids, expected.ids)
        np.testing.assert_allclose(actual.distances, expected.distances, rtol=1e-6)


def test_a_batch_is_split_to_fit_the_scratch_limit(monkeypatch):
    index = build_index(ROWS[:300], device="cuda")
    expected = index.search(QUERIES[:7], 3)
    monkeypatch.setattr(searcher, "SCRATCH_BYTES", 80_000)
    assert_same(index.search(QUERIES[:7], 3), expected)


def test_tensors_go_in_without_an_upload(monkeypatch):
    rows, uploads, upload = torch.tensor(ROWS[:300], device=TORCH_DEVICE), [], codes.upload
    monkeypatch.setattr("leveret.gpu.context.upload", lambda *a: uploads.append(a) or upload(*a))
    index = build_index(rows, device="cuda")
    queries = rows[:4].half().requires_grad_()
    rows.zero_()
    assert index.search(queries.double(), 1).ids.ravel().tolist() == [0, 1, 2, 3]  # via the host
    uploads.clear()
    monkeypatch.setattr("leveret.inputs.validation.as_matrix", None)
    assert index.search(queries, 1).ids.ravel().tolist() == [0, 1, 2, 3]
    assert (index.search(queries[2], 1).ids.tolist(), uploads) == ([2], [])
    with pytest.raises(lv.InputError, match="query 1 holds NaN"):
        index.search(torch.stack([queries[0], queries[1] / 0]))


@pytest.mark.parametrize(("metric", "bits"), [("euclidean", 1), ("cosine", 8), ("dot", 5)])
def test_codes_made_on_either_side_give_the_same_estimates_on_both(metric, bits, tmp_path):
    method, found = lv.IVF(4, lv.RaBitQ(bits)), []
    for builder, other in (("cuda", "cpu"), ("cpu", "cuda"))[: 1 + (bits == 5)]:
        index = build_index(ROWS[:1100], metric, method, keep_vectors=False, device=builder)
        index.add(ROWS[1100:1110])
        index.save(tmp_path / "index")
        actual, expected = (
            each.search(QUERIES[:64], effort=1e6)
            for each in (index, lv.load(tmp_path / "index", device=other))
        )
        np.testing.assert_allclose(actual.distances, expected.distances, rtol=0.01, atol=0.01)
        found.append(compute_overlap(actual.ids, ROWS[:1110], QUERIES[:64], metric))
    expected = build_index(ROWS[:1110], metric, method, keep_vectors=False).search(
        QUERIES[:64], effort=1e6
    )
    assert min(found) >= compute_overlap(expected.ids, ROWS[:1110], QUERIES[:64], metric) - 0.04


@pytest.mark.parametrize(("builder", "device"), [("cuda", "cuda"), ("cpu", TWO_DEVICES)])
def test_lists_meet_the_recall_target(builder, device, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrator, "_QUERY_COUNTS_BY_K", ({1: 2, 10: 256},))
    index = build_index(ROWS, method=lv.IVF(12), device=builder)
    if builder != device:
        index.save(tmp_path / "index")
        index = lv.load(tmp_path / "index", device=device)
    effort = index._snapshot.data.calibration.estimate_effort(10, 0.9)[
        0
    ]  # the planner would rather scan
    assert (
        0.89
        <= compute_recall(index.search(QUERIES, effort=effort), ROWS, QUERIES, "euclidean", 10)
        < 1
    )
    allowed = np.arange(0, 1500, 60)
    ids, distances = index.search(QUERIES[:3], effort=1, allow=allowed)
    assert compute_recall((ids // 60, distances), ROWS[allowed], QUERIES[:3], "euclidean", 10) > 0


def test_queries_unlike_the_rows_are_audited_and_meet_the_target(monkeypatch):
    monkeypatch.setattr(calibrator, "_QUERY_COUNTS_BY_K", ({1: 2, 10: 128},))
    monkeypatch.setattr(cost, "_SCAN_SPEED", 0.01)  # or the planner would scan so few rows
    monkeypatch.setattr(cost, "_TILE_SPEEDS", {})
    index = build_index(ROWS, method=lv.IVF(24), recall=0.85, device=TWO_DEVICES)
    queries = make_embeddings(96, seed=1)
    tensor, effort = (
        torch.tensor(queries, device=TORCH_DEVICE),
        index.describe()["search_plan"]["effort"],
    )
    fixed_recall, recall = (
        compute_recall(index.search(tensor, effort=e), ROWS, queries, "euclidean", 10)
        for e in (effort, None)
    )
    assert recall >= 0.835 > fixed_recall
    assert index.describe()["audit"]["query_count"] == 64
    assert index.search(tensor[0]).ids.shape == (10,)


def test_an_automatic_method_with_no_gpu_form_is_replaced_and_pickles(tmp_path):
    index = build_index(ROWS[:400, :3])
    index.delete(0)
    index.save(tmp_path / "index")
    moved = pickle.loads(pickle.dumps(lv.load(tmp_path / "index", device="cuda")))
    assert (index.describe()["method"], moved.describe()["method"]) == ("kdtree", "flat")
    assert moved.describe()["device"] == "cuda"
    np.testing.assert_array_equal(moved.search(ROWS[0, :3]).ids, index.search(ROWS[0, :3]).ids)


@pytest.mark.parametrize(
    ("metric", "method", "message"),
    [
        ("cosine", "graph", "no GPU form"),
        ("cosine", lv.IVF(codec=lv.PQ()), "no GPU form"),
        ("hamming", "auto", "not with hamming"),
    ],
)
def test_what_has_no_gpu_form_is_refused(metric, method, message):
    with pytest.raises(lv.InputError, match=message):
        lv.Index(metric, method, device="cuda")


def test_too_little_memory_is_an_error_that_leaves_the_index_as_it_was(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    index = build_index(ROWS[:20], device="cuda")
    monkeypatch.setattr("leveret.gpu.context.upload", fail)
    with pytest.raises(lv.DeviceError, match="too little memory"):
        index.add(ROWS)
    monkeypatch.undo()
    assert sorted(index.search(QUERIES[0], 30).ids) == list(range(20))


def test_the_rows_of_an_interrupted_add_do_not_stay_on_the_device(monkeypatch):
    def interrupt(data, _):
        data.rows.device.upload(data.rows, None)
        raise KeyboardInterrupt

    monkeypatch.setattr("leveret.gpu.context._MAX_DELTA_ROWS", 0)
    index = build_index(ROWS[:300], device="cuda")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("leveret.index.maintenance.recalibrate", interrupt)
        index.add(ROWS[300:400])
    index.add(ROWS[400:500])
    assert_same(index.search(ROWS[450], 1), ([350], [0]))


def test_the_command_line_takes_a_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS[:9])
    CliRunner().invoke(main, "build rows.npy -o rows.lev --metric l2 --device cuda")
    found = CliRunner().invoke(main, "search rows.lev rows.npy -k 1 --device cuda:0,cuda:0")
    assert found.stdout.splitlines()[-1] == "8,1,8,0.0"
