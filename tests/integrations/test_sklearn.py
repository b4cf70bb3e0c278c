"""`NeighborsTransformer`, against scikit-learn's own."""

import numpy as np
import pytest
from reference import compute_recall, make_embeddings
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, trustworthiness
from sklearn.neighbors import (
    KNeighborsClassifier,
    KNeighborsTransformer,
    RadiusNeighborsTransformer,
)
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import leveret as lv
from leveret.integrations.sklearn import NeighborsTransformer

POINTS, LABELS = make_blobs(400, 12, centers=4, cluster_std=3, random_state=0)


def test_transformer_passes_check_estimator():
    results = check_estimator(NeighborsTransformer(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize(
    "options",
    [
        *({}, {"p": 1}, {"p": np.inf}, {"metric": "minkowski", "p": 3}, {"metric": "cityblock"}),
        *({"metric": "cosine", "p": None}, {"metric": "euclidean", "p": 1}),
    ],
)
def test_small_graph_equals_that_of_scikit_learn(mode, options):
    actual, expected = (
        cls(n_neighbors=7, mode=mode, **options).fit(POINTS[:300]).transform(POINTS[300:])
        for cls in (NeighborsTransformer, KNeighborsTransformer)
    )
    assert type(actual) is type(expected)
    np.testing.assert_allclose(actual.toarray(), expected.toarray(), rtol=1e-4)


def test_hamming_distance_is_a_fraction_of_the_columns():
    bits = (POINTS > 0).astype(np.uint8)
    actual, expected = (
        cls(metric="hamming").fit_transform(bits)
        for cls in (NeighborsTransformer, KNeighborsTransformer)
    )
    np.testing.assert_allclose(actual.data, expected.data)


@pytest.mark.parametrize("options", [{}, {"p": 1}, {"radius": 3}])
def test_coordinates_far_from_the_origin_are_not_rounded(options):
    points = np.random.default_rng(0).random((400, 2)) * 40 + [690_000, 5_330_000]
    reference = RadiusNeighborsTransformer if "radius" in options else KNeighborsTransformer
    actual = NeighborsTransformer(recall=1, **options).fit_transform(points)
    expected = reference(algorithm="kd_tree", **options).fit_transform(points)
    np.testing.assert_allclose(actual.toarray(), expected.toarray(), rtol=1e-6)


def test_a_hamming_radius_includes_its_boundary():
    bits = np.tri(101, 100, -1, dtype=bool)
    for count in (29, 57, 58):  # count / 100 * 100 rounds to below count
        graph = NeighborsTransformer(metric="hamming", radius=count / 100).fit_transform(bits)
        assert graph.indptr[1] == count + 1


def test_a_fit_parameter_is_not_ignored():
    with pytest.raises(TypeError, match="sample_weight"):
        NeighborsTransformer().fit_transform(POINTS, sample_weight=LABELS)


def test_large_graph_meets_the_recall_target_and_has_self_edges():
    rows = np.vstack([make_embeddings(9000), np.zeros((40, 48))])
    graph, exact = (NeighborsTransformer(15, recall=r).fit_transform(rows) for r in (0.95, 1))
    assert (graph.data.reshape(-1, 16)[:, 1:] <= exact.data[15::16, None]).mean() >= 0.94
    assert (graph.indices.reshape(-1, 16) == np.arange(len(rows))[:, None]).sum(axis=1).all()


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_transform_meets_the_recall_target_after_nn_descent(metric):
    rows, queries = np.split(make_embeddings(8300), [8000])
    transformer = NeighborsTransformer(9, metric=metric)
    for inputs, graph in (
        (rows, transformer.fit_transform(rows)),
        (queries, transformer.transform(queries)),
    ):
        results = graph.indices.reshape(-1, 10)[:300], graph.data.reshape(-1, 10)[:300]
        assert compute_recall(results, rows, inputs[:300], metric, 10) >= 0.94
    assert transformer.index_.describe()["method"] == "hnsw"


def test_stalled_nn_descent_falls_back_to_search(monkeypatch):
    monkeypatch.setattr("leveret.analysis.nn_descent._MAX_FANOUT", 1)
    rows = make_embeddings(8000)
    graph = NeighborsTransformer(9, recall=0.98).fit_transform(rows)
    results = graph.indices.reshape(-1, 10)[:500], graph.data.reshape(-1, 10)[:500]
    assert compute_recall(results, rows, rows[:500], "euclidean", 10) >= 0.97


def test_graph_works_with_a_classifier_dbscan_and_tsne():
    pipeline = make_pipeline(NeighborsTransformer(9), KNeighborsClassifier(9, metric="precomputed"))
    actual, reference = (
        model.fit(POINTS[:300], LABELS[:300]) for model in (pipeline, KNeighborsClassifier(9))
    )
    np.testing.assert_array_equal(actual.predict(POINTS[300:]), reference.predict(POINTS[300:]))

    expected = DBSCAN(11).fit_predict(POINTS)
    assert len(set(expected)) > 3
    for transformer in (NeighborsTransformer(radius=11), NeighborsTransformer(100)):
        labels = make_pipeline(transformer, DBSCAN(11, metric="precomputed")).fit_predict(POINTS)
        np.testing.assert_array_equal(labels, expected)

    tsne = TSNE(perplexity=10, metric="precomputed", init="random", max_iter=260, random_state=0)
    embedded = make_pipeline(NeighborsTransformer(31), tsne).fit_transform(POINTS)
    assert trustworthiness(POINTS, embedded) > 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [({"metric": "dot"}, "negative"), ({"mode": "x"}, "mode"), ({"n_neighbors": 400}, "401")],
)
def test_invalid_parameters_raise_descriptive_errors(options, message):
    with pytest.raises(lv.InputError, match=message):
        NeighborsTransformer(**options).fit_transform(POINTS)


@pytest.mark.parametrize("audit", ["adapt", "off"])
def test_transform_of_queries_unlike_the_rows_is_audited(audit):
    rows, queries = make_embeddings(9000), make_embeddings(300, seed=1)
    transformer = NeighborsTransformer(9, audit=audit).fit(rows)
    graph = transformer.transform(queries)
    result = graph.indices.reshape(300, 10), graph.data.reshape(300, 10)
    assert compute_recall(result, rows, queries, "euclidean", 10) >= 0.935
    assert transformer.index_._snapshot.auditor.mode == audit
