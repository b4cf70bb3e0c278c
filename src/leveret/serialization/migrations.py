"""Migrate the tree of an earlier file or pickle to the current schema."""

from typing import Any

import numpy as np

from leveret.errors import FormatError
from leveret.serialization.schema import VERSION

_NO_EDGES = {"type": "Edges", "bits": 32, "blocks": 1, "octets": np.zeros(0, np.uint8)}
_NO_ROUTER = {"centroids": _NO_EDGES, "starts": np.zeros(1, np.int32), "entry_points": _NO_EDGES}
# By version: the fields that it added to each stored type, with their values in earlier trees.
_ADDED_FIELDS: dict[int, dict[str, dict[str, Any]]] = {
    2: {},  # it added a field that version 4 dropped
    3: {
        "BuiltGraph": {"effort_scale": 1.0},
        "BuiltHnsw": {"effort_scale": 1.0},
        "Rows": {"origin": np.zeros(0), "originals": np.zeros(0)},
        "StoredIds": {"omitted_count": 0},
    },
    4: {"_Stored": {"audit": "adapt"}, "Calibration": {"rule": None, "algorithm_version": 1}},
    5: {
        "Choice": {"is_lean": False, "keeps_codes": False},
        "Network": {"router": {"type": "Router", **_NO_ROUTER}},
    },
}


def migrate_tree(tree: Any, version: int) -> Any:
    """Return a tree of schema `version` as a tree of the current one. Arrays are shared."""
    for step in range(version + 1, VERSION + 1):
        tree = _add_fields(tree, _ADDED_FIELDS[step])
    return tree


def make_pickle_state(tree: Any) -> dict[str, Any]:
    """Return `tree` with its schema version, for `__getstate__`."""
    return {"version": VERSION, "tree": tree}


def read_pickle_state(state: dict[str, Any]) -> Any:
    """Return the current tree for a pickled state. Raises FormatError if its version is newer."""
    if "version" not in state:  # a bare tree of version 1 or 2; no step overwrites a field
        return migrate_tree(state, 1)
    if (version := state["version"]) > VERSION:
        raise FormatError(f"the pickle has version {version}; this Leveret reads 1 to {VERSION}")
    return migrate_tree(state["tree"], version)


def _add_fields(tree: Any, fields_by_type: dict[str, dict[str, Any]]) -> Any:
    if not isinstance(tree, dict):
        return tree
    children = {name: _add_fields(child, fields_by_type) for name, child in tree.items()}
    return fields_by_type.get(tree.get("type", ""), {}) | children
