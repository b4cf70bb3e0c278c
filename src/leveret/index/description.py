"""The dicts of `Index.describe`, which `json.dumps` accepts. Nothing here runs a kernel."""

import math
from bisect import bisect_left
from typing import Any

from leveret.index.config import Settings, select_empty_config
from leveret.index.data import IndexData
from leveret.index.maintenance import MAX_ROWS
from leveret.index.maintenance_planner import MAX_TOMBSTONE_FRACTION, RECALIBRATION_FRACTION
from leveret.index.planner import SCAN, IndexStats, plan_search
from leveret.index.request import SearchRequest
from leveret.inputs.types import Json
from leveret.methods.settings import get_method_name
from leveret.scan.float64.tree import compute_tree_bytes


def describe_method(data: IndexData | None, settings: Settings) -> dict[str, Any]:
    """Return the method, its settings, why it was selected and where the vectors are."""
    config = data.config if data else select_empty_config(settings)
    method = data.search_index.method if data and data.search_index else config.method
    values = {name: value for name, value in vars(method).items() if value is not None}
    values = {name: v if isinstance(v, int) else repr(v) for name, v in values.items()}
    return {
        "method": get_method_name(method),
        "settings": values | ({"layout": "lean"} if config.is_lean else {}),
        "reason": config.reason,
        "vectors": config.vector_location,
    }


def describe_memory(data: IndexData | None, id_bytes: int) -> dict[str, int]:
    """Return the bytes in memory by component, and their total."""
    sizes = {**(data.component_bytes if data else {}), "ids": id_bytes}
    if data and len((rows := data.rows).originals):
        sizes["float64"] = compute_tree_bytes(rows.transform.metric, len(rows), rows.vectors.dim)
        sizes["float64"] += 0 if data.config.is_on_disk else rows.originals.nbytes
    return {**sizes, "total": sum(sizes.values())}


def describe_search_plan(
    stats: IndexStats | None, method_name: str, request: SearchRequest, query_count: int
) -> dict[str, Json]:
    """Return the plan for a valid, unfiltered `request`. `stats` is None for an empty index."""
    plan = plan_search(request, stats, stats.calibration) if stats else SCAN
    is_scan, batch_size = plan.is_scan(query_count), plan.min_scan_batch_size
    return {
        "method": "scan" if is_scan else method_name,
        "effort": None if is_scan else plan.effort or None,
        "min_scan_batch_size": None if batch_size == math.inf else max(math.ceil(batch_size), 2),
        "is_reachable": not stats or stats.get_target(request)[1] <= stats.get_max_recall(request),
    }


def describe_maintenance_plan(data: IndexData | None) -> dict[str, Json]:
    """Return each count that triggers a step, beside its threshold at the current size.

    A threshold is None if the step does not apply to the index.
    """
    row_count, live_count = (len(data.rows), data.rows.live_count) if data else (0, 0)
    search_index = data.search_index if data else None
    max_changes = math.ceil(RECALIBRATION_FRACTION * live_count)
    max_rows = bisect_left(range(MAX_ROWS), True, key=data.is_outgrown) if data and row_count else 1
    return {
        "pending_rows": row_count - len(search_index) if search_index else 0,
        "merge_at": search_index.get_max_pending_rows(row_count) if search_index else None,
        "changed_rows": data.change_count if data else 0,
        "recalibrate_at": max_changes if data and data.calibration else None,
        "deleted_rows": row_count - live_count,
        "rebuild_at_deleted_rows": int(MAX_TOMBSTONE_FRACTION * row_count) + 1,
        "stored_rows": row_count,
        "rebuild_at_stored_rows": max_rows,
    }
