"""A scikit-learn transformer that computes the sparse graph for `metric="precomputed"`."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, csr_matrix

from leveret.analysis.nn_descent import build_knn_graph
from leveret.errors import InputError
from leveret.extras import import_optional
from leveret.index.config import DataShape, Settings, select_config
from leveret.index.index import Index
from leveret.index.request import SearchRequest
from leveret.inputs import validation
from leveret.kernels.processors import count_default_threads
from leveret.methods.settings import HNSW, Flat, Graph, Method
from leveret.metrics import BINARY, DOT, HAMMING, Metric, Minkowski

import_optional("sklearn", "NeighborsTransformer", "scikit-learn")

from sklearn import get_config  # noqa: E402
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

# Each row is searched for about once, so build time matters more than search time.
_FAST_BUILD_HNSW = HNSW(m=12, ef_construction=32)
_MAX_NN_DESCENT_K = 200  # the cost of NN-descent grows faster with k than that of a search


class NeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A replacement for scikit-learn's `KNeighborsTransformer`, with a recall target.

    Args:
        n_neighbors: Neighbours per row. With `mode="distance"` a row has one more entry, since a
            fitted row is its own nearest neighbour.
        mode: "distance", or "connectivity" for entries of 1.
        radius: If given, a row has all neighbours within this distance instead, as DBSCAN needs.
        metric: "minkowski", "cityblock", or any Leveret metric except dot. As in scikit-learn,
            Hamming distance is a fraction of the columns.
        p: The exponent of "minkowski". Other metrics ignore it.
        method: As for `Index`, and so are `recall`, `seed` and `audit`.
        n_jobs: The number of threads. None uses every core.

    Example:
        >>> from leveret.integrations.sklearn import NeighborsTransformer
        >>> graph = NeighborsTransformer(1).fit_transform(np.array([[0.0], [1.0], [3.0]]))
        >>> graph.toarray().tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 2.0, 0.0]]
    """

    audit = "adapt"  # for a pickle that predates the parameter

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        mode: str = "distance",
        radius: float | None = None,
        metric: str = "minkowski",
        p: float = 2,
        method: str | Method = "auto",
        recall: float = 0.95,
        n_jobs: int | None = None,
        seed: int = 0,
        audit: str = "adapt",
    ) -> None:
        self.n_neighbors, self.mode, self.radius = n_neighbors, mode, radius
        self.metric, self.p, self.method, self.recall = metric, p, method, recall
        self.n_jobs, self.seed, self.audit = n_jobs, seed, audit

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Index the dense rows of `X`, of shape (n_samples, n_features). `y` is ignored.

        Raises:
            InputError: A parameter is invalid.
        """
        rows, settings = self._validate_fit_input(X)
        self._method = _FAST_BUILD_HNSW if _needs_graph(settings, rows) else self.method
        self._build_index(rows, settings, self._method)
        return self

    def transform(self, X: ArrayLike) -> csr_array | csr_matrix:
        """Return the neighbour graph of `X`, of shape (n_queries, n_samples_fit_)."""
        check_is_fitted(self)
        rows = self._validate_rows(X, self._index.metric, reset=False)
        return self._build_sparse_graph(rows, False)

    def fit_transform(self, X: ArrayLike, y: object = None) -> csr_array | csr_matrix:
        """Fit `X` and return its (n_samples, n_samples) graph. A large `X` uses NN-descent."""
        rows, settings = self._validate_fit_input(X)
        needs_graph = _needs_graph(settings, rows)
        self._method = _FAST_BUILD_HNSW if needs_graph else self.method
        self._build_index(rows, settings, "flat" if needs_graph else self.method)
        data, neighbors = self._index._snapshot.data, None
        if data and needs_graph and self.radius is None and 1 < self._k <= _MAX_NN_DESCENT_K:
            rng = np.random.default_rng(self.seed)
            threads = validation.resolve_threads(self._threads)
            neighbors = build_knn_graph(data.rows, self._k, self.recall, rng, threads)
        return self._build_sparse_graph(rows, True, neighbors)

    @property
    def index_(self) -> Index:
        """The fitted index. If `fit_transform` used NN-descent, the first access builds it."""
        check_is_fitted(self)
        settings = self._index._snapshot.settings
        if settings.method == Flat() and self._method == _FAST_BUILD_HNSW:
            self._build_index(self._index.get(range(len(self._index))), settings, self._method)
        return self._index

    def _build_index(self, rows: NDArray[Any], settings: Settings, method: str | Method) -> None:
        metric, recall = settings.metric.name, settings.recall
        index = Index(metric, method, recall=recall, seed=settings.seed, audit=self.audit)
        index.add(rows, threads=self._threads)
        self._index, self.n_samples_fit_, self._n_features_out = index, len(rows), len(rows)

    def _validate_fit_input(self, X: ArrayLike) -> tuple[NDArray[Any], Settings]:
        validation.check_integer(self.n_neighbors, "n_neighbors", 1)
        if self.mode not in ("distance", "connectivity"):
            raise InputError(f'mode must be "distance" or "connectivity", got {self.mode!r}')
        metric: str | Minkowski = "manhattan" if self.metric == "cityblock" else self.metric
        if metric == "minkowski":
            metric = Minkowski(self.p)
        settings = Settings.parse(metric, self.method, self.recall, None, True, self.seed)
        if settings.metric.kind == DOT:
            raise InputError("metric='dot' can give negative distances; use 'cosine'")
        return self._validate_rows(X, settings.metric.name, reset=True), settings

    def _validate_rows(self, X: ArrayLike, metric: str, reset: bool) -> NDArray[Any]:
        rows = validate_data(self, X, reset=reset, ensure_all_finite=True)
        # Here a column is always one feature, never eight packed bits.
        is_packed = Metric.parse(metric).kind in BINARY and rows.dtype == np.uint8
        return rows.astype(np.int16) if is_packed else rows

    @property
    def _threads(self) -> int | None:
        if isinstance(self.n_jobs, int) and self.n_jobs < 0:  # -1 is every core, as in joblib
            return max(count_default_threads() + 1 + self.n_jobs, 1)
        return self.n_jobs

    @property
    def _k(self) -> int:
        return self.n_neighbors + (self.mode == "distance")

    def _build_sparse_graph(
        self, rows: NDArray[Any], is_training_set: bool, neighbors: Any = None
    ) -> Any:
        index, threads, k = self._index if neighbors else self.index_, self._threads, self._k
        scale = self.n_features_in_ if Metric.parse(index.metric).kind == HAMMING else 1
        if self.radius is not None:
            snapshot, radius = index._snapshot, validation.check_radius(self.radius) * scale
            matrix = snapshot.vector_format.parse(rows, "query")[0]
            request = SearchRequest(threads=threads)
            indptr, ids, distances = snapshot.range_search(matrix, radius, request)
        else:
            if k > len(index):
                raise InputError(f"{k} neighbours are needed, but n_samples_fit = {len(index)}")
            ids, distances = neighbors or index.search(rows, k, threads=threads)
            if is_training_set:
                _add_self_edges(ids, distances)
            indptr = np.arange(len(rows) + 1) * k
        values = distances / np.float64(scale) if self.mode == "distance" else np.ones(ids.shape)
        cls = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        return cls((values.ravel(), ids.ravel(), indptr), (len(rows), len(index)))


def _needs_graph(settings: Settings, rows: NDArray[Any]) -> bool:
    method = select_config(settings, DataShape(len(rows), rows.shape[1], 4)).method
    return settings.method is None and settings.recall < 1 and isinstance(method, Graph | HNSW)


def _add_self_edges(ids: NDArray[Any], distances: NDArray[Any]) -> None:
    """Insert missing self edges, since estimators drop one entry per row as the self edge."""
    missing = np.flatnonzero((ids != np.arange(len(ids))[:, None]).all(axis=1))
    ids[missing] = np.c_[missing, ids[missing, :-1]]
    distances[missing] = np.c_[np.zeros(len(missing)), distances[missing, :-1]]
