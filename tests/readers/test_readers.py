"""`lv.read` and `read_records`, on clean, irregular and corrupt files of every format."""

import csv
import datetime
import json
import mmap
import struct
import sys
import tracemalloc
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import write_hdf5

import leveret as lv
from leveret.readers import archives, matrix
from leveret.readers.tables import read_records

ROWS = np.random.default_rng(0).standard_normal((90, 12)).astype(np.float32)
BYTE_ROWS = np.random.default_rng(1).integers(0, 256, ROWS.shape, np.uint8)
IDS = [f"{row:03}" for row in range(len(ROWS))]
METADATA = [{"year": 1990 + row, "title": f'é, "{row}"'} for row in range(len(ROWS))]
ID_AND_METADATA = pd.DataFrame(METADATA).assign(id=IDS)
WIDE = pd.concat([ID_AND_METADATA, pd.DataFrame(ROWS).add_prefix("x")], axis=1)
LISTS = ID_AND_METADATA.assign(embedding=ROWS.tolist())


def encode_vecs(rows):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in rows)


MATRICES = {
    "a.npy": (ROWS, np.save),
    "columns.npy": (ROWS.astype(">f8", order="F"), np.save),
    "bits.npy": (ROWS > 0, np.save),
    "a.npz": (ROWS, np.savez),
    "columns.npz": (np.asfortranarray(BYTE_ROWS), np.savez_compressed),
    "a.fvecs": (ROWS, lambda path, rows: path.write_bytes(encode_vecs(rows))),
    "a.bvecs": (BYTE_ROWS, lambda path, rows: path.write_bytes(encode_vecs(rows))),
    "a.ivecs": (BYTE_ROWS.astype("<i4"), lambda path, rows: path.write_bytes(encode_vecs(rows))),
    **{
        f"a.{suffix}": (
            rows,
            lambda p, r: p.write_bytes(struct.pack("<II", *r.shape) + r.tobytes()),
        )
        for suffix, rows in {
            "fbin": ROWS,
            "u8bin": BYTE_ROWS,
            "i8bin": BYTE_ROWS.view("i1"),
        }.items()
    },
    "a.hdf5": (ROWS, lambda path, rows: write_hdf5(path, {"train": rows, "test": rows[:2]})),
    "packed.h5": (
        BYTE_ROWS,
        lambda path, rows: write_hdf5(path, {"in/group": rows}, compression="gzip"),
    ),
    "packed.parquet": (
        BYTE_ROWS,
        lambda path, rows: pq.write_table(pa.table({"v": [*rows]}), path),
    ),
    "bits.parquet": (ROWS > 0, lambda path, rows: pd.DataFrame(rows).to_parquet(path)),
    "headless.csv": (ROWS, lambda path, rows: np.savetxt(path, rows, delimiter=",")),
    "pandas.csv": (ROWS, lambda path, rows: pd.DataFrame(rows).to_csv(path, index=False)),
    "bits.csv": (ROWS > 0, lambda path, rows: pd.DataFrame(rows).to_csv(path, index=False)),
    "bare.jsonl": (ROWS, lambda p, rows: p.write_text("\n".join(map(json.dumps, rows.tolist())))),
}
TABLES = {
    "wide.csv": lambda path: WIDE.to_csv(path, index=False),
    "european.csv": lambda path: WIDE.to_csv(path, index=False, sep=";", decimal=","),
    "lists.tsv": lambda path: LISTS.to_csv(path, index=False, sep="\t"),
    "wide.parquet": lambda path: WIDE.to_parquet(path, row_group_size=25),
    "lists.parquet": lambda path: LISTS.to_parquet(path, row_group_size=25),
    "lists.jsonl": lambda p: LISTS.to_json(p, orient="records", lines=True, double_precision=15),
    "sorted.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps(row, sort_keys=True) for row in WIDE.to_dict("records"))
    ),
}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_keeps_its_values_and_dtype_in_any_row_range(name):
    rows, write = MATRICES[name]
    write(Path(name), rows)
    vectors, ids, metadata = lv.read(name)
    assert (vectors.dtype, ids, metadata) == (rows.dtype, None, None)
    assert np.array_equal(vectors, rows)
    assert lv.count_rows(name) == len(rows)
    assert np.array_equal(lv.read(name, start=70, stop=999).vectors, rows[70:])
    assert len(lv.read(name, start=200).vectors) == 0


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_vectors_ids_and_metadata_in_any_row_range(name):
    TABLES[name](Path(name))
    assert lv.count_rows(name) == len(ROWS)
    for start, stop in [(0, None), (20, 77)]:
        vectors, ids, metadata = lv.read(name, start=start, stop=stop)
        assert np.array_equal(vectors.astype(np.float32), ROWS[start:stop])
        assert (ids.tolist(), metadata) == (IDS[start:stop], METADATA[start:stop])


def test_an_index_accepts_a_dataset_unless_ids_would_be_lost():
    np.savez("a.npz", embeddings=ROWS, ids=IDS)
    write_hdf5("a.h5", {"a": BYTE_ROWS, "b": ROWS, "names": np.array(IDS, object)})
    assert lv.read("a.npz", start=7).ids[0] == "007"
    assert lv.read("a.h5", vector_column="b", id_column="names").ids.tolist() == IDS
    index = lv.Index("dot")
    with pytest.raises(lv.InputError, match=r"pass \.vectors and \.ids"):
        index.add(lv.read("a.npz"))
    index.add(lv.read("a.h5", vector_column="b"))
    assert np.array_equal(index.get(7), ROWS[7])


CLEAN = "id,x,y\n007,1.5,2\n8,3,4.25\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n8", "\n,,\n8") + ",,\n",
        "Exported points\n\n" + CLEAN,
        CLEAN.replace("\n", ",\n"),
        '"id", x , y\n"007", 1.5 ,"2"\n"8",3, 4.25',
    ],
)
def test_csv_dialect_variants_give_the_same_result(text):
    vectors, ids, _ = lv.read(write_file("a.csv", text))
    assert (vectors.tolist(), ids.tolist()) == ([[1.5, 2], [3, 4.25]], ["007", "8"])


def test_a_first_row_is_a_header_only_if_it_has_no_lists():
    rows = 'a,"[1, 2]",\nb,"[3, 4]",\n'
    for text in (rows.replace(",\n", "\n"), "name,v,\n" + rows):
        assert lv.read(write_file("a.csv", text)).vectors.tolist() == [[1, 2], [3, 4]]


def test_a_column_is_numeric_only_if_every_cell_is():
    lines = [f"{row},{row}.10,{row},{row},true,2024-01-02,0.5" for row in range(9000)]
    text = "\n".join(["id,version,zip,n,ok,day,x", *lines, "007,1.10,02134,,FALSE,2024-01-03,1"])
    first, *_, last = read_records(write_file("a.csv", text), id_column="version")
    assert list(first.values()) == ["0", "0.10", "0", 0, True, "2024-01-02", 0.5]
    assert list(last.values()) == ["007", "1.10", "02134", None, False, "2024-01-03", 1]
    assert lv.read("a.csv", vector_column="x", stop=2).ids.tolist() == ["0", "1"]


@pytest.mark.parametrize("other", [{"t": '"v": [7]'}, {"in": {"v": [7, 8]}}, {"n": 2**70}])
def test_the_arrow_json_path_preserves_other_fields(other):
    lines = [json.dumps(other | {"v": row}) for row in ROWS.tolist()]
    vectors, _, metadata = lv.read(write_file("a.jsonl", "\r\n".join(lines)))
    assert np.array_equal(vectors, ROWS)
    assert metadata == [other] * len(ROWS)


def test_records_are_json_compatible():
    day = datetime.datetime(2024, 1, 2)
    row = {"at": day, "price": Decimal("1.50"), "raw": b"\0", "in": {"x": [np.nan]}, "id": "007"}
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    expected = {
        "at": day.isoformat(),
        "price": 1.5,
        "raw": "AA==",
        "in": {"x": [None]},
        "id": "007",
    }
    assert list(read_records("a.parquet")) == [expected]
    assert list(read_records(write_file("a.jsonl", '\ufeff{"a": NaN}\r\n\r\n'))) == [{"a": None}]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("doc_id,x,y\n5,1,2\n5,3,4\n", "doc_id"),
        ("sku,x,y\n17,0.5,2\n3,1.5,4\n", "sku"),
        ("sku,x0,x1\n17,0.5,2\n3,1.5,4\n", "sku"),
        (",x,y\n0,1,2\n1,3,4\n", "Unnamed: 0"),
        ("17,0.5,2.5\n3,1.5,4.5\n", "0"),
        ("1,9,2\n2,3,4\n3,7,1\n", "0"),
        ("9,2,80512\n3,4,70333\n", "2"),
    ],
)
def test_numeric_ids_are_never_taken_for_a_coordinate(text, column):
    with pytest.raises(lv.InputError, match=f"'{column}' looks like ids.*--id-column"):
        lv.read(write_file("a.csv", text))
    assert lv.read("a.csv", id_column=column).vectors.shape[1] == 2
    assert lv.read("a.csv", vector_column="*").vectors.shape[1] == 3


def test_names_paths_and_cells_are_taken_literally():
    Path("s3:", "k=v").mkdir(parents=True)
    write_file("s3:/k=v/a1.csv", "id,v\nother,[9 9]\n")
    sql_injection = "'); DROP TABLE t; --"
    write_file("s3:/k=v/a[1]*.csv", f'id,"{sql_injection}"\n#1,"[1. 2.\n 3.]"\n\'b\',"{{4,5,6}}"\n')
    vectors, ids, metadata = lv.read("s3://k=v/a[1]*.csv", vector_column=sql_injection)
    assert (vectors.tolist(), ids.tolist()) == ([[1, 2, 3], [4, 5, 6]], ["#1", "'b'"])
    assert metadata is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,y\n1,2\n3,4\n5,6,7\n", "line 4: expected 2 cells, and found 3"),
        ("a.csv", "id,x,y\n1,2,3\n4,5\n6,7,8\n", "line 3: expected 3 cells"),
        ("a.csv", "Points,,\n" + CLEAN, "line 1 is a title"),
        ("a.csv", "x,y\n1,2\n3,n/a\n5,6\n", "line 3: 'n/a' in the column 'y' is not a number"),
        ("a.csv", "x,y\n1,2\n3,\n", "row 1 has a missing value in the column 'y'"),
        ("a.csv", "0.5,NA\n1.5,2.5\n3.5,4.5\n", "'NA' among numbers"),
        ("a.csv", "x;y\n1.5;1,234\n2.5;5,678\n", "'1,234' in the column 'y'"),
        ("a.csv", "007,0.5,1.5\n008,2.5,3.5\n", "'007'.*--id-column"),
        ("a.csv", "0,5;1,5;2,5;3,5;4,5\n" * 3, "'5;1' instead of a number"),
        ("a.csv", "x,x\n1,2\n", "two columns named 'x'"),
        ("a.csv", "id,x\n1,2\n,3\n", "row 1 has no id"),
        ("a.csv", "x0,x1,year\n0.5,1.5,2020\n2.5,3.5,2020\n", "'year' may or may not"),
        ("a.csv", "a,b\n[1 2],[3 4]\n", "'a', 'b' could each be the vectors"),
        ("a.csv", "id,v\n1,[1 2]\n2,[3 x]\n", "row 1 has 'x' instead of a number"),
        ("a.csv", "name,year\nAda,1815\n", "'year' may or may not"),
        ("a.csv", "a,b,v\n1.5,2.5,[1. ... 2.]\n", "'...' instead of a number"),
        ("a.csv", "name\nAda\n", "no column holds numbers"),
        ("a.csv", b"x,t\n1,caf\xe9\n", "not UTF-8"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v": [3]}', "row 1 has width 1, not 2"),
        ("a.jsonl", '{"v": [1, 2]}\n' * 64 + '{"v": [3]}', "row 64 has width 1, not 2"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v": [3, null]}', "row 1 has a missing value"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v": [3, "4"]}', "row 1 has '4' instead of a number"),
        ("a.jsonl", '{"v": [1, 2]}\n\n{"v": [3', "line 3 .* not JSON"),
        ("a.parquet", "PAR1", "as Parquet"),
        ("a.fbin", struct.pack("<II", 2**32 - 1, 128), "truncated"),
        ("a.fbin", struct.pack("<II", 1, 2**31), "width 2,147,483,648"),
        ("a.fvecs", struct.pack("<i", -5), "not a matrix"),
        ("a.fvecs", encode_vecs(ROWS)[:-1], "truncated in row 89"),
        ("a.bvecs", encode_vecs([BYTE_ROWS[0, :4], BYTE_ROWS[1]]), "row 1 declares width 12"),
        ("a.xlsx", "", "ends in one of .npy"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_invalid_file_raises_a_one_line_error_with_the_cause(name, content, message):
    with pytest.raises(lv.LeveretError, match=message) as caught:
        lv.read(write_file(name, content))
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5", "long.npy"])
def test_oversized_headers_are_rejected_without_allocating(name):
    with open("a.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 128)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy")
    if name == "a.h5":
        write_hdf5(name, {"train": None}, shape=(10**12, 128), dtype="f4", chunks=(8, 128))
    write_file("long.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff")
    read = lv.read
    tracemalloc.start()
    try:
        with pytest.raises(lv.FormatError, match=r"truncated|cannot fit|too long"):
            read(name)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name", ["a.npy", "a.npz", "columns.npz", "a.fvecs", "a.u8bin", "a.hdf5", "packed.parquet"]
)
def test_truncation_is_rejected_and_corruption_never_crashes(name):
    rows, write = MATRICES[name]
    write(Path(name), rows[:3])
    data, rng = Path(name).read_bytes(), np.random.default_rng(0)
    for size in rng.integers(1, len(data), 20) | 1:  # odd, so never at the end of a row
        with pytest.raises(lv.FormatError):
            lv.read(write_file(name, data[: min(size, len(data) - 1)]))
    for _ in range(0 if name.endswith("5") else 100):  # libhdf5 can hang on a corrupt file
        corrupt = bytearray(data)
        corrupt[rng.integers(len(data))] = rng.integers(256)
        try:
            vectors = lv.read(write_file(name, bytes(corrupt))).vectors
        except lv.LeveretError:
            continue
        assert vectors.nbytes <= 8 * len(data)
        assert not name.endswith(".npz") or np.array_equal(vectors, rows[:3])


def test_a_large_matrix_spills_to_disk(monkeypatch):
    monkeypatch.setattr(matrix, "MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(archives, "_BLOCK_BYTES", 500)
    np.savez_compressed("a.npz", ROWS)
    vectors = lv.read("a.npz").vectors
    assert np.array_equal(vectors, ROWS)
    assert isinstance(vectors.base.base, mmap.mmap)


@pytest.mark.parametrize(("module", "name"), [("duckdb", "a.csv"), ("pyarrow", "a.parquet")])
def test_a_missing_extra_gives_the_install_line(module, name, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(lv.MissingExtraError, match="pip install duckdb pyarrow"):
        lv.read(write_file(name, CLEAN))
    assert lv.read(write_file("a.jsonl", "[1, 2]")).vectors.tolist() == [[1, 2]]


@pytest.mark.parametrize("id_type", [int, str])
@pytest.mark.parametrize(
    "extra_fields", [{}, {"note": [{"v": [1]}]}, {"id": 2**63 - 1}, {"id": 0.5}]
)
@pytest.mark.parametrize("metadata", [True, False])
def test_json_lines_results_do_not_depend_on_arrow(id_type, extra_fields, metadata, monkeypatch):
    records = [{"id": id_type(n), "v": row} for n, row in enumerate(ROWS.tolist())]
    records[80] = {**extra_fields, **records[80], **extra_fields}
    name = write_file("a.jsonl", "\n".join(map(json.dumps, records)))

    def read_outcome():
        try:
            vectors, ids, actual_metadata = lv.read(name, metadata=metadata)
        except lv.InputError as error:
            return str(error)
        return vectors.tolist(), ids.tolist(), actual_metadata

    with_arrow = read_outcome()
    monkeypatch.setattr("leveret.readers.jsonl.find_spec", lambda _: None)
    assert with_arrow == read_outcome()


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("missing", [None, np.nan])
def test_numbered_parquet_columns_that_are_empty_are_metadata(statistics, missing):
    empty = {f"x{n}": pa.array([missing] * len(ROWS), pa.float64()) for n in range(5)}
    table = pa.table({"id": np.arange(len(ROWS), dtype=np.uint8), "v": [*ROWS]} | empty)
    pq.write_table(table, "a.parquet", row_group_size=25, write_statistics=statistics)
    vectors, ids, metadata = lv.read("a.parquet")
    np.testing.assert_array_equal(vectors, ROWS)
    np.testing.assert_array_equal(ids, np.arange(len(ROWS)), strict=True)
    assert metadata == [dict.fromkeys(empty)] * len(ROWS)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("note", ["plain", "", 'a "b", c', "1.5,2.5"])
@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ",", "lineterminator": "\r\n"}])
def test_a_wide_csv_keeps_every_row_and_column(quoting, note, options):
    rows = np.tile(ROWS, 4)
    frame = pd.DataFrame(rows).add_prefix("x").assign(id=range(len(rows)), note=note)
    frame.to_csv("a.csv", index=False, quoting=quoting, encoding="utf-8-sig", **options)
    vectors, ids, metadata = lv.read("a.csv")
    np.testing.assert_array_equal(vectors, rows)
    assert ids.tolist() == list(range(len(rows)))
    assert {item["note"] or "" for item in metadata} == {note}


@pytest.mark.parametrize("row_with_metadata", [0, 1500, 300_000])
def test_json_lines_keep_each_rows_metadata_when_most_rows_have_none(tmp_path, row_with_metadata):
    lines = [f'{{"id": {row}, "v": [{row % 9}, 1.5]}}\n' for row in range(300_001)]
    lines[row_with_metadata] = lines[row_with_metadata].replace("}", ', "tag": "a"}\n')
    (tmp_path / "rows.jsonl").write_text("".join(lines))
    dataset = lv.read(tmp_path / "rows.jsonl")
    assert dataset.ids.tolist() == list(range(300_001)) and len(dataset.metadata) == 300_001
    assert [row for row, item in enumerate(dataset.metadata) if item] == [row_with_metadata]
