"""Saving, loading and pickling."""

import copy
import errno
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from reference import (
    METHODS,
    assert_same,
    build_index,
    make_embeddings,
    make_rows_and_queries,
    search_each,
)

import leveret as lv
from leveret.serialization import archive

ROWS, QUERIES = make_rows_and_queries(8000, 50)
each_load_mode = pytest.mark.parametrize("mmap", [False, True], ids=["read", "mapped"])


@pytest.fixture(scope="module", params=METHODS)
def index(request):
    metric = "manhattan" if request.param == "kdtree" else "cosine"
    return build_index(ROWS[:6000], metric, request.param, recall=0.9, seed=5)


@pytest.fixture
def path(index, tmp_path):
    (tmp_path / "数据").mkdir()
    index.save(tmp_path / "数据" / "é x.lev")
    return tmp_path / "数据" / "é x.lev"


@each_load_mode
def test_a_loaded_index_gives_the_same_description_and_results(index, path, mmap):
    loaded = lv.load(str(path), mmap=mmap)
    assert loaded.describe() | {"audit": None} == index.describe() | {"audit": None}
    assert_same(search_each(loaded, QUERIES), search_each(index, QUERIES))


@each_load_mode
def test_adding_to_a_loaded_index_does_not_change_its_file(path, mmap):
    before, loaded = path.read_bytes(), lv.load(path, mmap=mmap)
    loaded.add(ROWS[6000:])
    assert (search_each(loaded, ROWS[6000:])[0][:, 0] == np.arange(6000, 8000)).mean() >= 0.99
    assert loaded.describe()["recall"] == 0.9
    assert path.read_bytes() == before


def test_saving_over_a_mapped_file_keeps_the_mapping_valid(index, path):
    mapped = lv.load(path, mmap=True)
    mapped.save(path)
    build_index(ROWS[:3]).save(path)
    assert_same(mapped.search(QUERIES), index.search(QUERIES))
    assert len(lv.load(path)) == 3


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_are_independent(index, clone):
    first = clone(index)
    assert_same(first.search(QUERIES), index.search(QUERIES))
    first.add(ROWS[6000])
    second = clone(first)
    first.add(ROWS[6001])
    second.add(ROWS[6002])
    np.testing.assert_array_equal([first.get(6001), second.get(6001)], ROWS[6001:6003])
    assert len(index) == 6000


def test_an_empty_index_round_trips(tmp_path):
    lv.Index("dot", lv.Graph(48), recall=1).save(tmp_path / "index")
    loaded = lv.load(tmp_path / "index", mmap=True)
    loaded.add(ROWS[:300])
    assert (loaded.metric, loaded.describe()["settings"]) == ("dot", {"degree": 48})


def test_the_file_is_a_plain_zip_of_arrays(path):
    with zipfile.ZipFile(path) as zip_file:
        assert zip_file.testzip() is None
    with np.load(path) as members:
        vectors = members["contents/rows/vectors/octets"].view(np.float32).reshape(6000, -1)
        assert json.loads(members["manifest.json"])["version"] == 5
    np.testing.assert_array_equal(vectors, ROWS[:6000])


def test_a_full_disk_leaves_the_old_file_and_nothing_else(index, path):
    resource = pytest.importorskip("resource")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="é x") as failure:
            index.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_an_interrupt_inside_a_zip_member_stays_a_keyboard_interrupt(tmp_path, monkeypatch):
    real_open = zipfile.ZipFile.open

    def open_and_interrupt(zip_file, *args, **keywords):
        real_open(zip_file, *args, **keywords).close()
        zip_file._writing = True  # as while the member is open
        raise KeyboardInterrupt

    monkeypatch.setattr(zipfile.ZipFile, "open", open_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        archive.write(tmp_path / "index", {"rows": ROWS[0]})
    assert os.listdir(tmp_path) == []


def test_saving_keeps_a_link_and_the_permissions(index, path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    index.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600


@each_load_mode
def test_a_flipped_bit_gives_an_error_or_the_same_results(tmp_path, mmap):
    index = build_index(
        make_embeddings(256, 8), method=lv.Graph(16), ids=[f"r{i}" for i in range(256)]
    )
    index.save(tmp_path / "index")
    data, rng = (tmp_path / "index").read_bytes(), np.random.default_rng(0)
    expected, refused_count = index.search(make_embeddings(9, 8), effort=9), 0
    for offset in [*rng.integers(len(data), size=300), *range(len(data) - 1300, len(data))]:
        damaged = bytearray(data)
        damaged[offset] ^= 1 << rng.integers(8)
        (tmp_path / "damaged").unlink(missing_ok=True)
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            loaded = lv.load(tmp_path / "damaged", mmap)
            assert_same(loaded.search(make_embeddings(9, 8), effort=9), expected)
        except lv.FormatError:
            refused_count += 1
    assert refused_count > 280


@each_load_mode
@pytest.mark.parametrize("size", [0, 1, 100, 500_000, -200, -1])
def test_a_truncated_file_is_refused(path, size, mmap):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(lv.FormatError, match="damaged"):
        lv.load(path, mmap)


def test_the_error_for_a_newer_format_gives_its_version(index, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 99)
        index.save(tmp_path / "index")
    with pytest.raises(lv.FormatError, match="99"):
        lv.load(tmp_path / "index")


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("contents/structure/network/edges/octets", lambda a: np.full_like(a, 0x7F)),
        ("contents/structure/network/entries/octets", lambda a: np.full_like(a, 0xFF)),
        ("contents/structure/network/entries/octets", lambda a: a[:0]),
        ("contents/structure/network/edges/bits", lambda n: 0),
        ("contents/structure/network/twins", lambda a: np.ones(300, np.int32)),
        ("contents/structure/network/projection/matrix", lambda a: np.zeros(64, np.uint8)),
        ("contents/rows/codes/octets", lambda a: a[:-64]),
        ("contents/rows/vectors/pitch", lambda n: 1 << 70),
        ("contents/rows/space/centre", lambda a: a[1:]),
        ("contents/rows/space/signs", lambda a: a.astype(np.float32)),
        ("contents/structure/network/probes", lambda a: a + 300),
        ("contents/calibration/table", lambda a: a * np.nan),
        ("ids/numbers", lambda a: np.arange(5)),
        ("settings/metric/kind", lambda n: 9),
        ("form/dim", lambda n: n + 1),
    ],
)
def test_inconsistent_fields_are_refused_despite_valid_checksums(tmp_path, field, change):
    assert_refused(build_index(ROWS[:300], method="graph"), tmp_path, field, change)


@pytest.mark.parametrize(
    ("method", "field", "change"),
    [
        ("hnsw", "layers/ground", lambda a: a + 300),
        ("hnsw", "layers/upper", lambda a: np.arange(len(a), dtype=np.int32) % 300),
        ("hnsw", "layers/entry", lambda n: 300),
        ("forest", "sorter/nodes", np.zeros_like),
        ("forest", "buckets/members", lambda a: a - 1),
        ("lsh", "sorter/bucket_bits", lambda n: n - 1),
        ("lsh", "buckets/starts", lambda a: a[::-1].copy()),
        ("kdtree", "main/boxes", np.zeros_like),
        ("kdtree", "main/leaves", np.ones_like),
        ("voronoi", "main/neighbours/members", lambda a: a + 1),
    ],
)
def test_a_search_index_with_out_of_bounds_references_is_refused(tmp_path, method, field, change):
    index = build_index(ROWS[:300, :3], method=method)
    assert_refused(index, tmp_path, f"contents/structure/{field}", change)


def assert_refused(index, tmp_path, field, change):
    index.save(tmp_path / "index")
    tree = parent = archive.read(tmp_path / "index", lambda *_: False)
    *parent_names, name = field.split("/")
    for parent_name in parent_names:
        parent = parent[parent_name]
    parent[name] = change(parent[name])
    archive.write(tmp_path / "index", tree)
    with pytest.raises(lv.FormatError, match="damaged"):
        lv.load(tmp_path / "index")
