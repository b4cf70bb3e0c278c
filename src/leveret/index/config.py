"""Select a method, a codec and a location for the vectors, within the memory budget if any."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Protocol

from numpy.random import Generator

from leveret.codecs.base import get_padded_width
from leveret.codecs.rabitq import RaBitQ
from leveret.errors import InputError
from leveret.inputs import validation
from leveret.kernels.hash_table import BYTES_PER_KEY
from leveret.methods.base import get_max_pending_rows
from leveret.methods.ivf.index import IVFIndex, estimate_ivf_bytes
from leveret.methods.lean_graph.index import LeanGraphIndex
from leveret.methods.registry import INDEX_CLASSES, AnySearchIndex
from leveret.methods.settings import (
    HNSW,
    IVF,
    AnyCodec,
    Flat,
    Graph,
    KDTree,
    Method,
    get_method_name,
    parse_method,
    require_supported_metric,
)
from leveret.metrics import BINARY, DENSE, NORMS, Metric, format_metric_names
from leveret.scan.float64.tree import compute_tree_bytes
from leveret.store.int8_codes import HEADER_BYTES
from leveret.store.rows import Rows
from leveret.store.vectors import compute_pitch

_MIN_GRAPH_ROWS = 8000  # below it, a graph's speed does not repay its build and its inexactness
_MIN_GRAPH_DIM = 3  # in fewer dimensions, neighbours are too close for 1-bit codes to order
# In fewer dimensions, a lean graph saves little, and its 1-bit codes are too noisy to beat IVF.
_MIN_LEAN_DIM, _MIN_AUTO_LEAN_DIM = 96, 192
_MIN_LEAN_DEGREE = 16
_MIN_HNSW_ROWS, _MIN_BINARY_HNSW_ROWS = 1000, 16_000  # from which it is 3 times as fast as a scan
_MAX_KDTREE_DIM = 8  # a kd-tree prunes ever less as dimensions are added
_MIN_GPU_IVF_ROWS = 200_000  # not measured; trades an exact scan against a build
_MAX_GPU_DIM = 8192  # the documented limit of the GPU backend
_MIN_BUILD_ROWS = 256  # fewer are too few to train and calibrate on, and fast to scan
_MIN_CODES_ONLY_ROWS = 1024  # centroids and codebooks that are trained on these are final
_INTEGER_ID_BYTES = 8 + BYTES_PER_KEY  # the id, and its share of the lookup table
_HEADROOM_FRACTION = 1 / 128  # of a budget, or every upsert would force a rebuild
_MAX_BITS_WITH_RERANK = 4  # more would barely shorten the list of rows to re-rank
_MAX_BITS = 8  # the limit of RaBitQ
_REQUESTED_REASON = "it was requested"


@dataclass(frozen=True)
class Settings:
    """The validated arguments of `Index`."""

    metric: Metric
    method: Method | None  # None for "auto"
    recall: float
    memory: int | None
    keep_vectors: bool
    seed: int

    @staticmethod
    def parse(
        metric: Any, method: Any, recall: Any, memory: Any, keep_vectors: Any, seed: Any
    ) -> "Settings":
        """Return the settings for a caller's arguments, or raise InputError."""
        metric, method = Metric.parse(metric), parse_method(method)
        recall = validation.check_recall(recall)
        memory = None if memory is None else validation.parse_byte_count(memory)
        keep_vectors = validation.check_bool(keep_vectors, "keep_vectors")
        seed = validation.check_integer(seed, "seed", 0)
        if method is not None:
            require_supported_metric(method, metric)
        if not keep_vectors:
            if method and type(method) in INDEX_CLASSES:
                name = get_method_name(method)
                raise InputError(
                    f"keep_vectors=False works with auto, flat and ivf, not with {name}"
                )
            _require_dense_metric(metric, "keep_vectors=False")
            if recall == 1:
                raise InputError("recall=1 is exact search, which needs keep_vectors=True")
        return Settings(metric, method, recall, memory, keep_vectors, seed)

    def is_valid(self) -> bool:
        if self.method is not None:
            require_supported_metric(self.method, self.metric)
        return 0 < self.recall <= 1 and self.seed >= 0


@dataclass(frozen=True)
class DataShape:
    """The sizes that determine how much memory an index takes."""

    row_count: int
    dim: int
    itemsize: int
    sample_bytes: int = 0  # of the calibration queries
    is_float64: bool = False  # True if float64 originals are kept too
    id_bytes: float = 0  # per row; 0 while every id equals its row number

    def with_stored_ids(self) -> "DataShape":
        """Return the shape after a compaction or an upsert, when ids differ from row numbers."""
        return replace(self, id_bytes=max(self.id_bytes, _INTEGER_ID_BYTES))


class _IndexClass(Protocol):
    """A value of `INDEX_CLASSES`. Its `method` is an instance of the key that maps to it."""

    @property
    def is_exact(self) -> bool: ...
    def build(self, method: Any, rows: Rows, rng: Generator, threads: int, /) -> AnySearchIndex: ...
    def estimate_max_bytes(self, method: Any, row_count: int, dim: int, /) -> int: ...


@dataclass(frozen=True)
class IndexConfig:
    """The method that was selected for some rows, and where their vectors are."""

    method: Method  # with its codec, if it has inverted lists
    reason: str = field(compare=False)
    vector_location: str = "memory"  # or "disk" or "none"
    assignment_count: int = 1  # the number of inverted lists that each row is in
    is_lean: bool = False  # the layout of a graph
    keeps_codes: bool = False  # beside a lean graph, for fast exact scans

    @property
    def codec(self) -> AnyCodec | None:
        return getattr(self.method, "codec", None)

    @property
    def index_class(self) -> _IndexClass | None:
        """None for `Flat` and `IVF`, which build inverted lists if they have a codec."""
        return LeanGraphIndex if self.is_lean else INDEX_CLASSES.get(type(self.method))

    @property
    def drops_codes(self) -> bool:
        """True if the search index has codes of its own, so only pending rows keep int8 codes."""
        return (self.is_lean and not self.keeps_codes) or self.codec is not None

    @property
    def keeps_vectors(self) -> bool:
        return self.vector_location != "none"

    @property
    def is_on_disk(self) -> bool:
        return self.vector_location == "disk"

    def has_codes(self, metric: Metric) -> bool:
        """Return True if rows get int8 codes."""
        return metric.kind in DENSE and not (self.index_class and self.index_class.is_exact)

    def build_search_index(self, rows: Rows, rng: Generator, threads: int) -> AnySearchIndex | None:
        """Return the method's search index of `rows`, or None if the method is an exact scan."""
        if isinstance(method := self.method, Flat | IVF) and method.codec:
            return IVFIndex.build(method, rows, self.assignment_count, rng, threads)
        return self.index_class.build(method, rows, rng, threads) if self.index_class else None

    def estimate_max_bytes(self, metric: Metric, shape: DataShape) -> int:
        """Return an upper bound on the memory of an index of `shape`."""
        method, row_count, dim = self.method, shape.row_count, shape.dim
        pending_count = min(get_max_pending_rows(row_count), row_count)
        vector_count = {"memory": row_count, "disk": 0, "none": pending_count}[self.vector_location]
        size = vector_count * compute_pitch(dim, shape.itemsize) * shape.itemsize
        if shape.is_float64 and self.keeps_vectors:
            size += 8 * vector_count * dim + compute_tree_bytes(metric.kind, row_count, dim)
        size += shape.sample_bytes + math.ceil(row_count * shape.id_bytes)
        size += row_count // 8  # tombstones
        code_count = (pending_count if self.drops_codes else row_count) * self.has_codes(metric)
        size += (code_count + 2) * (get_padded_width(dim) + HEADER_BYTES)  # 2 for the padding
        if isinstance(method, Flat | IVF) and method.codec:
            size += estimate_ivf_bytes(method, row_count, dim, self.assignment_count)
        elif self.index_class:
            size += self.index_class.estimate_max_bytes(method, row_count, dim)
        return size

    def is_valid(self) -> bool:
        is_known_location = self.vector_location in ("memory", "disk", "none")
        is_valid_layout = not self.is_lean or isinstance(self.method, Graph)
        return is_known_location and is_valid_layout and self.assignment_count in (1, 2)


def select_config(
    settings: Settings, shape: DataShape, current: IndexConfig | None = None
) -> IndexConfig:
    """Return the fastest config that fits the budget and that `current` can be converted to.

    Raises InputError, with the smallest budget that would suffice, if none fits.
    """
    if settings.keep_vectors:
        configs = list(_iter_vector_configs(settings, shape))
    else:
        configs = list(_iter_codes_only_configs(settings.method, shape, current))
    if (budget := settings.memory) is None:
        return configs[0]
    metric, budget_text = settings.metric, _format_bytes(budget, math.floor)
    padded_shape = replace(shape, row_count=math.ceil(shape.row_count * (1 + _HEADROOM_FRACTION)))
    for required_shape, (rank, config) in product((padded_shape, shape), enumerate(configs)):
        if config.estimate_max_bytes(metric, required_shape) <= budget:
            reason = f"it is the best that fits in {budget_text}"
            return replace(config, reason=reason) if rank else config
    updated_shape = padded_shape.with_stored_ids()
    min_bytes = min(config.estimate_max_bytes(metric, updated_shape) for config in configs)
    min_text = _format_bytes(min_bytes, math.ceil)
    raise InputError(
        f"{shape.row_count:,} rows of width {shape.dim} do not fit in {budget_text}; the least "
        f"that would do, with deletes and upserts, is memory={min_text!r}"
    )


def adapt_to_gpu(settings: Settings, shape: DataShape) -> Settings:
    """Return `settings` with a method that runs on a GPU, or raise InputError."""
    method = settings.method
    _require_dense_metric(settings.metric, "a GPU")
    if method and not (isinstance(method, Flat | IVF) and isinstance(method.codec, RaBitQ | None)):
        raise InputError(
            f"{method} has no GPU form; use auto, flat or ivf, with RaBitQ or no codec"
        )
    if shape.dim > _MAX_GPU_DIM:
        raise InputError(f"a GPU supports a width of up to {_MAX_GPU_DIM:,}, not {shape.dim:,}")
    is_flat = settings.keep_vectors and not settings.memory and shape.row_count < _MIN_GPU_IVF_ROWS
    return replace(settings, method=method or (Flat() if is_flat else IVF()))


def select_empty_config(settings: Settings) -> IndexConfig:
    return select_config(replace(settings, memory=None), DataShape(0, 1, 4))


def make_ivf_alternative(graph_config: IndexConfig) -> IndexConfig:
    """Return the IVF config to compare with a graph. It is smaller, so it fits the same budget."""
    reason = "it was measured to reach the recall target at a lower cost than a graph"
    method = IVF(codec=RaBitQ(_MAX_BITS_WITH_RERANK))
    return IndexConfig(
        method, reason, graph_config.vector_location, 1 if graph_config.drops_codes else 2
    )


def _require_dense_metric(metric: Metric, feature: str) -> None:
    if metric.kind not in DENSE:
        names = format_metric_names(DENSE)
        raise InputError(f"{feature} works with {names}, not with {metric.name}")


def _format_bytes(size: int, rounding: Callable[[float], int]) -> str:
    """Return `size` with three significant digits and a decimal unit, such as "1.25MB"."""
    power = min((len(str(size)) - 1) // 3, 4)
    unit = 10 ** max(len(str(size)) - 3, 0)
    return f"{rounding(size / unit) * unit / 1000**power:g}{['', 'k', 'M', 'G', 'T'][power]}B"


def _list_codec_variants(method: Flat | IVF, max_bits: int) -> list[Flat | IVF]:
    if method.codec is not None:
        return [method]
    return [replace(method, codec=RaBitQ(bits)) for bits in range(max_bits, 0, -1)]


def _iter_vector_configs(settings: Settings, shape: DataShape) -> Iterator[IndexConfig]:
    """Yield the configs that keep vectors, fastest first. Vectors on disk are the last resort."""
    preferred, family = _select_without_budget(settings, shape), settings.method or IVF()
    min_lean_dim = _MIN_LEAN_DIM if settings.method else _MIN_AUTO_LEAN_DIM
    for location in ("memory", "disk"):
        if not isinstance(preferred.method, IVF):
            yield replace(preferred, vector_location=location)
        if isinstance(graph := preferred.method, Graph) and shape.dim >= min_lean_dim:
            yield replace(preferred, vector_location=location, is_lean=True)
            if location == "disk" and settings.method is None:
                sparse = replace(graph, degree=_MIN_LEAN_DEGREE)
                yield replace(preferred, method=sparse, vector_location=location, is_lean=True)
        if settings.metric.kind not in DENSE:
            method = preferred.method if settings.method else Flat()
            yield IndexConfig(method, preferred.reason, location)
        elif shape.row_count >= _MIN_BUILD_ROWS and isinstance(family, Flat | IVF):
            variants = _list_codec_variants(family, _MAX_BITS_WITH_RERANK)
            if isinstance(family, IVF):
                yield IndexConfig(variants[0], preferred.reason, location, assignment_count=2)
            for variant in variants[:1] if location == "memory" else variants:
                yield IndexConfig(variant, preferred.reason, location)


def _iter_codes_only_configs(
    method: Method | None, shape: DataShape, current: IndexConfig | None
) -> Iterator[IndexConfig]:
    """Yield the configs for `keep_vectors=False`, most accurate first."""
    variants = _list_codec_variants(method if isinstance(method, Flat | IVF) else IVF(), _MAX_BITS)
    reason = _REQUESTED_REASON if method else "it is the default with keep_vectors=False"
    configs = [IndexConfig(variant, reason, "none") for variant in variants]
    if current is not None and not current.keeps_vectors:  # dropped bits cannot be restored
        yield from [current, *configs[configs.index(current) + 1 :]]
        return
    if shape.row_count < _MIN_CODES_ONLY_ROWS:
        yield IndexConfig(Flat(), f"vectors are kept until there are {_MIN_CODES_ONLY_ROWS:,} rows")
    if shape.row_count >= _MIN_BUILD_ROWS:
        yield from configs


def _select_without_budget(settings: Settings, shape: DataShape) -> IndexConfig:
    method, metric = settings.method, settings.metric.kind
    if method not in (None, Flat()) and shape.row_count < _MIN_BUILD_ROWS:
        return IndexConfig(Flat(), f"the method is built once there are {_MIN_BUILD_ROWS} rows")
    if method is not None:
        return IndexConfig(method, _REQUESTED_REASON)
    if is_low_dimensional := metric in NORMS and shape.dim <= _MAX_KDTREE_DIM:
        min_rows = _MIN_BUILD_ROWS
    elif metric in DENSE:
        min_rows = _MIN_GRAPH_ROWS
    else:
        min_rows = _MIN_BINARY_HNSW_ROWS if metric in BINARY else _MIN_HNSW_ROWS
    if shape.row_count < min_rows:
        reason = f"under {min_rows:,} rows, a scan is fast, exact and needs no build"
        return IndexConfig(Flat(), reason)
    if is_low_dimensional:
        reason = f"up to {_MAX_KDTREE_DIM} dimensions, a kd-tree is fast, exact and cheap to build"
        return IndexConfig(KDTree(), reason)
    if metric in DENSE and shape.dim < _MIN_GRAPH_DIM:
        reason = f"under {_MIN_GRAPH_DIM} dimensions, neighbours are too close for short codes"
        return IndexConfig(Flat(), reason)
    reason = f"from {min_rows:,} rows, a graph is faster than a scan"
    return IndexConfig(Graph() if metric in DENSE else HNSW(), reason)
