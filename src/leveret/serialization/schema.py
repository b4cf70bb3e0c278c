"""The one stored schema: every record and field that files and pickles hold.

A name is written `stored`, or `stored=current` where the class or attribute is now called something
else. To rename one in the code, change only the right side. Any other change here is a new format:
raise `VERSION`, add a step to `migrations`, and add a sample to tests/stored.
"""

from typing import Any, NamedTuple

VERSION = 5


class Record(NamedTuple):
    """How one dataclass is stored. Attributes that it does not list take their defaults."""

    stored_type: str
    class_name: str
    attributes: dict[str, str]  # by stored field name


def _split_name(name: str) -> tuple[str, str]:
    stored, _, current = name.partition("=")
    return stored, current or stored


def _declare(name: str, fields: str) -> Record:
    return Record(*_split_name(name), dict(map(_split_name, fields.split())))


RECORDS = [
    _declare("_Stored=_StoredIndex", "settings form=vector_format ids contents=data audit"),
    _declare("Settings", "metric method recall memory keep_vectors seed"),
    _declare("Metric", "kind power"),
    _declare("Flat", "codec"),
    _declare("RaBitQ", "bits exact"),
    _declare("TurboQuant", "bits unbiased"),
    _declare("PQ", "subspaces bits rotate"),
    _declare("Scalar", "bits"),
    _declare("IVF", "lists codec"),
    _declare("Graph", "degree"),
    _declare("HNSW", "m ef_construction"),
    _declare("Forest", "trees"),
    _declare("LSH", "tables bits"),
    _declare("KDTree", ""),
    _declare("Voronoi", ""),
    _declare("Form=VectorFormat", "is_binary dim booleans=unpacked_width"),
    _declare("StoredIds", "count unused=next_id numbers=integers strings omitted_count"),
    _declare(
        "Contents=IndexData",
        "planned=planned_config choice=config rows fitted=built_row_count structure=search_index "
        "calibration changes=change_count sample=sample_queries",
    ),
    _declare(
        "Choice=IndexConfig",
        "method reason vectors=vector_location copies=assignment_count is_lean keeps_codes",
    ),
    _declare("Rows", "count vectors space=transform codes dead=tombstones origin originals"),
    _declare("Vectors", "dim pitch itemsize octets=data"),
    _declare("Space=Transform", "metric power width scale centre=center signs"),
    _declare("Codes", "width stride octets=data"),
    _declare("BuiltGraph=GraphIndex", "network=graph effort_scale"),
    _declare(
        "Network=GraphData",
        "edges entries=entry_points router projection twins=next_duplicate probes=holdout_rows",
    ),
    _declare("Router", "centroids starts entry_points"),
    _declare("LeanGraphIndex", "graph effort_scale"),
    _declare("LeanGraphData", "nodes entry_points router projection next_duplicate holdout_rows"),
    _declare("Nodes", "width degree sign_bytes record_bytes signs records"),
    _declare("Edges", "bits blocks=blocks_per_node octets=data"),
    _declare("Projection", "bits step matrix"),
    _declare("BuiltLists=IVFIndex", "asked=config lists=inverted_lists"),
    _declare(
        "Lists=InvertedLists",
        "entries starts centres=centroids signposts=centroid_codes copies=assignment_count "
        "head_error=prefix_error error",
    ),
    _declare("Entries", "book=codebook block_bytes stride heads=prefix_blocks records"),
    _declare(
        "Codebook",
        "kind width bits size=code_bytes head=fast_scan_prefix signs matrix low step remap starts "
        "centroids",
    ),
    _declare("BuiltHnsw=HNSWIndex", "asked=config layers effort_scale"),
    _declare(
        "Layers",
        "m entry=top_node outposts=entry_points ground=base_layer firsts=upper_starts "
        "upper=upper_layers twins=next_duplicate probes=holdout_rows",
    ),
    _declare(
        "BuiltBuckets=VotingIndex",
        "count=row_count sorter=partitioner buckets held_out=holdout_rows",
    ),
    _declare("Trees=ProjectionTrees", "ceiling=max_norm_sq roots nodes"),
    _declare(
        "Planes=Hyperplanes", "tables=table_count bits bucket_bits width turns=rotation_count signs"
    ),
    _declare("Buckets", "starts members"),
    _declare("BuiltExact=SpatialIndex", "main recent=delta"),
    _declare("Tree=WideKDTree", "dim start stop leaves boxes levels=level_starts"),
    _declare("Diagram=DelaunayGraph", "dim sites neighbours=neighbors copies=duplicates"),
    _declare("Calibration", "table optimism=miss_ratio rule algorithm_version"),
    _declare("StoppingRule", "table center scale weights max_level whitening spread sample_count"),
    _declare("StoredMinHash", "scheme ids items"),
    _declare(
        "Scheme",
        "threshold recall by_words=is_word_level size=shingle_size ignore_case bands=band_count "
        "band_size fewest_agreeing=min_sketch_matches multipliers",
    ),
    _declare("Items", "octets=data starts keys=band_keys sketches"),
    _declare(
        "Header",
        "generation settings form=vector_format text_ids=has_string_ids unused=next_id capacity "
        "unguided=uncalibrated_count",
    ),
    _declare(
        "Shard",
        "number file seal=checksum rows=row_count memory=memory_bytes method "
        "vectors=vector_location is_added=is_mergeable is_calibrated deleted=deleted_count "
        "deleted_file=tombstone_file guide_file=calibration_file",
    ),
]
RECORDS_BY_CLASS = {record.class_name: record for record in RECORDS}

# What a reader needs in a tree before it has built the records.
MINHASH_ROOT_TYPE = "StoredMinHash"
_VECTOR_PATHS = "contents/rows/vectors/octets", "contents/rows/originals"


def is_on_disk(tree: dict[str, Any], path: str) -> bool:
    """Return True if the array at `path` of an index's tree holds vectors that stay on disk."""
    return path in _VECTOR_PATHS and tree["contents"]["choice"]["vectors"] == "disk"
