"""The stored schema against the classes, and the versions of pickles."""

import dataclasses
import pickle
import types
import typing

import numpy as np
import pytest

import leveret as lv
from leveret.cluster.manifest import Header, Shard
from leveret.index.snapshot import _StoredIndex
from leveret.minhash.snapshot import StoredMinHash
from leveret.serialization import schema

UNSTORED_FIELD_COUNTS = {"Rows": 2, "Calibration": 1}  # fields that are set at run time


def collect_stored_classes(cls, classes):
    if isinstance(cls, types.UnionType):
        for option in typing.get_args(cls):
            collect_stored_classes(option, classes)
    elif dataclasses.is_dataclass(cls) and cls not in classes:
        classes.add(cls)
        attributes = schema.RECORDS_BY_CLASS[cls.__name__].attributes.values()
        for field in dataclasses.fields(cls):
            if field.name in attributes:
                collect_stored_classes(field.type, classes)


def test_the_schema_lists_exactly_the_fields_of_the_stored_classes():
    classes = set()
    for root in (_StoredIndex, StoredMinHash, Header, Shard):
        collect_stored_classes(root, classes)
    assert sorted(cls.__name__ for cls in classes) == sorted(schema.RECORDS_BY_CLASS)
    for cls in classes:
        record = schema.RECORDS_BY_CLASS[cls.__name__]
        attributes = {field.name for field in dataclasses.fields(cls)}
        assert set(record.attributes.values()) <= attributes
        unstored_count = UNSTORED_FIELD_COUNTS.get(record.stored_type, 0)
        assert len(attributes) == len(record.attributes) + unstored_count


@pytest.mark.parametrize(
    "create", [lambda: lv.Index("dot"), lv.MinHashIndex, lambda: lv.Scalar().fit(np.eye(4))]
)
def test_a_pickle_of_a_newer_version_is_refused(create, monkeypatch):
    value = create()
    assert repr(pickle.loads(pickle.dumps(value))) == repr(value)
    with monkeypatch.context() as patch:
        patch.setattr("leveret.serialization.migrations.VERSION", schema.VERSION + 1)
        data = pickle.dumps(value)
    with pytest.raises(lv.FormatError, match=f"has version {schema.VERSION + 1}"):
        pickle.loads(data)
