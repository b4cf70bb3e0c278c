"""The public settings of each method, and the metrics and dimensions that it supports."""

from dataclasses import dataclass
from typing import get_args

from leveret.codecs.pq import PQ
from leveret.codecs.rabitq import RaBitQ
from leveret.codecs.scalar import Scalar
from leveret.codecs.turboquant import TurboQuant
from leveret.errors import InputError
from leveret.metrics import (
    DENSE,
    EUCLIDEAN,
    HAMMING,
    MANHATTAN,
    METRIC_NAMES,
    NORMS,
    Metric,
    format_metric_names,
)

AnyCodec = RaBitQ | TurboQuant | PQ | Scalar
MAX_DEGREE = 128  # the neighbours from one round of a traversal must fit in its frontier
_MAX_LISTS = 1 << 20


def _require_int(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InputError(f"{name} must be an integer from {low} to {high:,}, got {value!r}")


def _require_codec(codec: object) -> None:
    if not isinstance(codec, AnyCodec | None):
        raise InputError(f"a codec is RaBitQ(), TurboQuant(), PQ() or Scalar(), got {codec=}")


@dataclass(frozen=True)
class Flat:
    """A scan of every row, which is exact unless a codec compresses the rows.

    Args:
        codec: `RaBitQ`, `TurboQuant`, `PQ` or `Scalar`, or None for an exact scan.

    Raises:
        InputError: If `codec` is not one of these.

    Example:
        >>> index = lv.Index("euclidean", lv.Flat())
        >>> index.add([[0, 0], [3, 4]])
        >>> index.search([3, 3], k=1).ids.tolist()
        [1]
    """

    codec: AnyCodec | None = None

    def __post_init__(self) -> None:
        _require_codec(self.codec)


@dataclass(frozen=True)
class IVF:
    """Compressed rows in inverted lists around k-means centroids. A query scans the nearest lists.

    Args:
        lists: The number of lists, from 1 to 2²⁰. By default about 4√rows.
        codec: `RaBitQ`, `TurboQuant`, `PQ` or `Scalar`. By default `RaBitQ`.

    Raises:
        InputError: If `lists` is out of range, or `codec` is not a codec.

    Example:
        >>> index = lv.Index("cosine", lv.IVF(lists=1024, codec=lv.RaBitQ(4)))
    """

    lists: int | None = None
    codec: AnyCodec | None = None

    def __post_init__(self) -> None:
        _require_codec(self.codec)
        if self.lists is not None:
            _require_int("lists", self.lists, 1, _MAX_LISTS)


@dataclass(frozen=True)
class Graph:
    """A neighbour graph: the fastest method. Within a `memory` budget, it takes a lean layout.

    Args:
        degree: The number of edges per row: a multiple of 16, up to 128.

    Raises:
        InputError: If `degree` is any other value.

    Example:
        >>> index = lv.Index("cosine", lv.Graph(degree=48))
    """

    degree: int = 32

    def __post_init__(self) -> None:
        if type(self.degree) is not int or self.degree not in range(16, MAX_DEGREE + 1, 16):
            raise InputError(f"degree must be 16, 32, 48 … or {MAX_DEGREE}, got {self.degree!r}")


@dataclass(frozen=True)
class HNSW:
    """A hierarchical neighbour graph for any metric, much smaller than `Graph`.

    Args:
        m: The most neighbours that a new row links to, from 2 to 128.
        ef_construction: The beam width of the search for those neighbours, from 1 to 1,000.

    Raises:
        InputError: If `m` or `ef_construction` is out of range.

    Example:
        >>> index = lv.Index("jaccard", lv.HNSW(m=24, ef_construction=200))
    """

    m: int = 16
    ef_construction: int = 100

    def __post_init__(self) -> None:
        _require_int("m", self.m, 2, 128)
        _require_int("ef_construction", self.ef_construction, 1, 1000)


@dataclass(frozen=True)
class Forest:
    """Random-projection trees, searched through one priority queue, as in Annoy.

    Args:
        trees: The number of trees, from 1 to 1,000.

    Raises:
        InputError: If `trees` is out of range.

    Example:
        >>> index = lv.Index("manhattan", lv.Forest(trees=32))
    """

    trees: int = 16

    def __post_init__(self) -> None:
        _require_int("trees", self.trees, 1, 1000)


@dataclass(frozen=True)
class LSH:
    """Multi-probe locality-sensitive hashing by random hyperplanes.

    Args:
        tables: The number of hash tables, from 1 to 1,000.
        bits: The number of hyperplanes per table, from 1 to 32. By default, enough for 8 to 16 rows
            per bucket.

    Raises:
        InputError: If `tables` or `bits` is out of range.

    Example:
        >>> index = lv.Index("cosine", lv.LSH(tables=32, bits=12))
    """

    tables: int = 64
    bits: int | None = None

    def __post_init__(self) -> None:
        _require_int("tables", self.tables, 1, 1000)
        if self.bits is not None:
            _require_int("bits", self.bits, 1, 32)


@dataclass(frozen=True)
class KDTree:
    """Exact search in a kd-tree with median splits, for up to about 8 dimensions.

    Example:
        >>> index = lv.Index("manhattan", lv.KDTree())
    """


@dataclass(frozen=True)
class Voronoi:
    """Exact Euclidean search in up to 3 dimensions, by traversal of the Delaunay graph.

    Example:
        >>> index = lv.Index("euclidean", lv.Voronoi())
    """


Method = Flat | IVF | Graph | HNSW | Forest | LSH | KDTree | Voronoi
METHODS: dict[str, type[Method]] = {cls.__name__.lower(): cls for cls in get_args(Method)}
_ALL_METRICS = tuple(range(len(METRIC_NAMES)))
_METRICS: dict[type[Method], tuple[int, ...]] = {
    Flat: _ALL_METRICS,
    HNSW: _ALL_METRICS,
    Forest: (*DENSE, MANHATTAN, HAMMING),
    KDTree: NORMS,
    Voronoi: (EUCLIDEAN,),
}


def get_method_name(method: Method) -> str:
    return type(method).__name__.lower()


def parse_method(method: object) -> Method | None:
    """Return the settings for a method or its name, or None for "auto"."""
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]()
    if isinstance(method, str) and method == "auto":
        return None
    raise InputError(
        f"unknown method {method!r}; use auto, {', '.join(METHODS)}, or one such as HNSW(m=24)"
    )


def get_supported_metrics(method: Method) -> tuple[int, ...]:
    return DENSE if getattr(method, "codec", None) else _METRICS.get(type(method), DENSE)


def list_supported_methods(metric: Metric) -> list[str]:
    return [name for name, cls in METHODS.items() if metric.kind in get_supported_metrics(cls())]


def require_supported_metric(method: Method, metric: Metric) -> None:
    if metric.kind not in (kinds := get_supported_metrics(method)):
        name = get_method_name(method) + " with a codec" * bool(getattr(method, "codec", None))
        raise InputError(
            f"{name} does not work with {metric.name}, only with {format_metric_names(kinds)}; "
            f"for {metric.name}, use auto, {', '.join(list_supported_methods(metric))}"
        )


def require_supported_dim(method: Method | None, dim: int) -> None:
    if codec := getattr(method, "codec", None):
        codec.get_code_sizes(dim)  # raises InputError if the codec does not support `dim`
    if isinstance(method, Voronoi) and dim > 3:
        raise InputError(f"voronoi works in up to 3 dimensions, not {dim}; use auto or kdtree")
