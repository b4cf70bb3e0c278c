"""Build the data of an index from its vectors, and calibrate it."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from leveret.index.calibration import ALGORITHM_VERSION
from leveret.index.calibrator import DEFAULT_K, calibrate
from leveret.index.config import IndexConfig, Settings, make_ivf_alternative
from leveret.index.cost import MAX_IVF_COST_RATIO, CostModel
from leveret.index.data import IndexData
from leveret.kernels import bitset
from leveret.kernels.simd import Bytes, Doubles
from leveret.methods.base import MAX_HOLDOUT_ROWS
from leveret.methods.graph.index import BaseGraphIndex, GraphIndex
from leveret.methods.lean_graph.selection import is_lean_as_fast
from leveret.search.searcher import SearchDevice
from leveret.store.device import Device
from leveret.store.float64_rows import round_rows
from leveret.store.int8_codes import Codes, Transform
from leveret.store.rows import Rows
from leveret.store.vectors import Vectors

_MAX_TEMPORARY_CODE_BYTES = 1 << 26  # larger ones go to disk
_MIN_SIMULATED_ROWS = 1024  # with fewer, the last calibration beats simulated ground truth


class BuildContext(NamedTuple):
    """The settings of a write, and the resources that it may use."""

    settings: Settings
    threads: int
    device: Device | None
    defers_curves: bool = False  # see `deferred_curves`


def build_index_data(
    config: IndexConfig,
    vectors: Vectors,
    sample: Vectors | None,
    context: BuildContext,
    tombstones: Bytes = bitset.EMPTY,
) -> IndexData:
    """Return a calibrated index of `vectors`. With method "auto", IVF may replace a slow graph."""
    settings, device = context.settings, context.device
    rng = default_rng(settings.seed)
    if config.has_codes(settings.metric):
        transform = Transform.fit(vectors, settings.metric.kind, rng, settings.keep_vectors)
    else:
        transform = Transform.create_identity(settings.metric)
    codes = Codes.allocate(0, transform.width)
    rows = Rows(len(vectors), vectors, transform, codes, tombstones, device)
    fastest_config, coded_rows = config, rows
    if settings.method is None and config.index_class is GraphIndex:
        coded_rows = rows.encode_from(0, context.threads)
        if is_lean_as_fast(coded_rows.codes, default_rng(settings.seed)):
            fastest_config = replace(config, is_lean=True, keeps_codes=True)
    data = _build_with_config(fastest_config, coded_rows, sample, rng, context)
    data = replace(data, planned_config=config)
    if settings.method is None and (graph_cost := _get_cost_to_beat(data, settings.recall)):
        ivf_data = _build_with_config(make_ivf_alternative(config), rows, sample, rng, context)
        if _estimate_index_cost(ivf_data, settings.recall) < MAX_IVF_COST_RATIO * graph_cost:
            return replace(ivf_data, planned_config=config)
    return data


def _get_cost_to_beat(data: IndexData, recall: float) -> float | None:
    """Return the cost of a query if `data` is a graph for which IVF is worth a trial, else None.

    A graph's cost rises steeply on hard data or at a high `recall` target.
    """
    if recall == 1 or not isinstance(graph := data.search_index, BaseGraphIndex):
        return None
    costs = CostModel.from_rows(data.rows)
    graph_cost = min(_estimate_index_cost(data, recall), costs.scan_cost)
    if not costs.is_ivf_worth_building(graph_cost, data.rows.transform.width):
        return None
    # On under-resolved rows, IVF meets the target only on average and misses it in some clusters.
    is_under_resolved = isinstance(graph, GraphIndex) and graph.is_under_resolved(data.rows)
    return None if is_under_resolved else graph_cost


def _estimate_index_cost(data: IndexData, recall: float) -> float:
    estimate = data.calibration and data.calibration.estimate_effort(DEFAULT_K, recall)
    return estimate[1] if estimate else math.inf


def _build_with_config(
    config: IndexConfig, rows: Rows, sample: Vectors | None, rng: Generator, context: BuildContext
) -> IndexData:
    threads = context.threads
    # The codes of a lean graph's build are as large as the graph, which has a budget.
    on_disk = config.drops_codes and len(rows) * rows.codes.stride > _MAX_TEMPORARY_CODE_BYTES
    needs_codes = rows.first_coded_row > 0 and not config.codec
    coded_rows = rows.encode_from(0, threads, on_disk) if needs_codes else rows
    search_index = config.build_search_index(coded_rows, rng, threads)
    kept_rows = drop_redundant_data(coded_rows, config)
    if isinstance(rows.device, SearchDevice):
        rows.device.upload(kept_rows, search_index)
    data = IndexData(config, config, kept_rows, len(rows), search_index, None, 0, sample)
    # Vectors that will be dropped may not fit on the device, so the CPU scans them.
    return recalibrate(data, threads, replace(coded_rows, device=None), context.defers_curves)


def drop_redundant_data(rows: Rows, config: IndexConfig) -> Rows:
    """Return `rows` without the codes and vectors that a search index of all of them replaces."""
    if config.drops_codes:
        rows = replace(rows, codes=Codes.allocate(0, rows.transform.width))
    if not config.keeps_vectors:
        rows = replace(rows, vectors=Vectors.allocate(0, rows.vectors.dim, 1))
    return rows


def with_float64(data: IndexData, origin: Doubles, originals: Doubles) -> IndexData:
    """Return `data`, which was built on offsets from `origin`, with its float64 `originals`."""
    return replace(data, rows=replace(data.rows, origin=origin, originals=originals))


def make_sample(queries: NDArray[Any], metric: int, origin: Doubles, threads: int) -> Vectors:
    """Return calibration `queries` as float32 offsets from `origin`, which may be empty."""
    if len(origin):
        queries = round_rows(queries, metric, origin, is_query=True)
    return Vectors.allocate(0, queries.shape[1], 4).extend(queries, threads)


def calibrate_on_queries(data: IndexData, queries: NDArray[Any], threads: int) -> IndexData:
    """Return `data` calibrated on a sample of `queries`, which it keeps for later calibrations."""
    sample = make_sample(queries, data.rows.transform.metric, data.rows.origin, threads)
    sample = sample.select(default_rng(0).permutation(len(sample))[:MAX_HOLDOUT_ROWS])
    return recalibrate(replace(data, sample_queries=sample), threads)


def recalibrate(
    data: IndexData, threads: int, full_rows: Rows | None = None, defers_curves: bool = False
) -> IndexData:
    """Return `data` with new recall curves. `full_rows` still has the data that it dropped."""
    rows, search_index = data.rows, data.search_index
    if search_index is None or search_index.is_exact:
        return data
    if full_rows is None and not rows.has_vectors and rows.live_count < _MIN_SIMULATED_ROWS:
        return replace(data, change_count=0)
    eager_ks: set[int] | None = set() if defers_curves else None
    if (old := data.calibration) and old.deferred:  # a k that is in use must not pause again
        eager_ks = old.ks | old.deferred.measured.keys()
    arguments = rows, search_index, data.sample_matrix, threads, data.miss_ratio, full_rows
    curves = calibrate(*arguments, eager_ks=eager_ks)
    return replace(data, calibration=curves, change_count=0)


def upgrade_calibration(data: IndexData, threads: int) -> IndexData:
    """Return `data` with a calibration for the current search algorithms."""
    if (old := data.calibration) is None or old.algorithm_version == ALGORITHM_VERSION:
        return data
    upgraded = recalibrate(data, threads)
    if data.rows.has_vectors:
        return upgraded
    # These curves were measured while vectors existed, and IVF's efforts have not changed since.
    rule = upgraded.calibration.rule if upgraded.calibration else None
    return replace(data, calibration=replace(old, rule=rule, algorithm_version=ALGORITHM_VERSION))
