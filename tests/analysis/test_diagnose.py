"""`diagnose`, on data with known statistics."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from reference import make_embeddings

import leveret as lv
from leveret.cli import main


@pytest.mark.parametrize(("dim", "variation"), [(10, 0.374), (768, 0.043)])
def test_uniform_points_have_the_theoretical_distance_variation(dim, variation):
    diagnosis = lv.diagnose(np.random.default_rng(0).random((3000, dim)), "euclidean")
    assert diagnosis.squared_mean == pytest.approx(dim / 6, rel=0.02)
    assert diagnosis.squared_variation == pytest.approx(variation, rel=0.03)
    assert ("hardly nearer" in str(diagnosis)) == (dim == 768)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot", "manhattan"])
def test_intrinsic_dimension_of_an_embedded_sphere_is_recovered(metric):
    rng = np.random.default_rng(0)
    sphere = rng.standard_normal((9000, 5))
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    diagnosis = lv.diagnose(sphere @ np.linalg.qr(rng.standard_normal((60, 5)))[0].T, metric)
    assert diagnosis.intrinsic_dimension == pytest.approx(4, rel=0.1)
    assert (diagnosis.findings, diagnosis.method) == (
        (),
        "hnsw" if metric == "manhattan" else "graph",
    )


def test_duplicates_zero_rows_and_skewed_norms_are_counted_and_reported():
    rows = make_embeddings(1000) * np.geomspace(0.01, 100, 1000)[:, None]
    rows[:5], rows[5:105] = 0, rows[500]
    diagnosis = lv.diagnose(rows, "dot")
    assert (diagnosis.duplicates, diagnosis.zero_rows) == (104, 5)
    assert diagnosis.norm_ratio > 1000
    assert [finding.split()[1] for finding in diagnosis.findings] == ["of", "rows,", "rows'"]


def test_binary_and_identical_rows_are_accepted_and_invalid_rows_rejected():
    assert lv.diagnose(make_embeddings(500, 70) > 0, "jaccard").dim == 70
    assert lv.diagnose(np.zeros((9, 3)), "euclidean").duplicates == 8
    with pytest.raises(lv.InputError, match="row 2 holds NaN"):
        lv.diagnose([[1], [2], [np.nan], [4]], "euclidean")
    with pytest.raises(lv.InputError, match="at least 4 rows"):
        lv.diagnose([[1]], "euclidean")


def test_command_prints_a_report_and_overwrites_a_plot_only_if_forced(tmp_path):
    np.save(tmp_path / "rows.npy", make_embeddings(500))
    command = ["diagnose", str(tmp_path / "rows.npy"), "--plot", str(tmp_path / "plot.png")]
    result = CliRunner().invoke(main, [*command, "--format", "json"])
    assert json.loads(result.stdout)["rows"] == 500
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "pass --force" in CliRunner().invoke(main, command).stderr
    assert "relative contrast" in CliRunner().invoke(main, [*command, "--force"]).stdout


def test_queries_are_compared_with_the_rows_and_searched_at_each_target(tmp_path):
    rows, queries = np.split(make_embeddings(8400), [8200])
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "queries.npy", 3 * queries)
    command = ["diagnose", str(tmp_path / "rows.npy"), "--queries", str(tmp_path / "queries.npy")]
    options = ["--format", "json", "--plot", str(tmp_path / "plot.svg")]
    report = json.loads(CliRunner().invoke(main, [*command, *options]).stdout)
    assert report["query_distance_ratio"] > 2
    assert "times as far" in report["findings"][0]
    assert list(report["query_recalls"]) == ["0.8", "0.9", "0.95", "0.99"]
    assert all(recall >= float(key) - 0.015 for key, recall in report["query_recalls"].items())
    assert "achieved recall" in (tmp_path / "plot.svg").read_text()
    assert "recall at 0.95" in str(lv.diagnose(rows[:100], "cosine", queries=queries[0]))
    for invalid_queries in (queries[:0], queries[:, :5]):
        with pytest.raises(lv.InputError, match="quer"):
            lv.diagnose(rows, "cosine", queries=invalid_queries)
