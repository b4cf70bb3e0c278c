"""Damage to a stored file is detected, at every version of the format."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xxhash

import leveret as lv
from leveret.serialization import archive

STORED = Path(__file__).parents[1] / "stored"
each_load_mode = pytest.mark.parametrize("is_mapped", [False, True], ids=["read", "mapped"])


def read_manifest(path):
    with zipfile.ZipFile(path) as zip_file:
        return json.loads(zip_file.read("manifest.json"))


def iter_arrays(tree):
    for value in tree.values():
        if isinstance(value, dict):
            yield from [value] if "checksum" in value else iter_arrays(value)


@each_load_mode
@pytest.mark.parametrize("is_resaved", [False, True], ids=["stored", "resaved"])
@pytest.mark.parametrize("name", ["index-1-flat", "index-2-graph", "minhash-1", "minhash-2"])
def test_two_flipped_sign_bits_in_any_array_are_detected(tmp_path, name, is_resaved, is_mapped):
    path = shutil.copyfile(STORED / f"{name}.lev", tmp_path / "index")
    if is_resaved:
        archive.write(path, archive.read(path, lambda *_: False))
    tree = read_manifest(path)["tree"]
    arrays = [array for array in iter_arrays(tree) if array["length"] > 16]
    assert len(arrays) >= 3
    for number, array in enumerate(arrays):
        data = bytearray(path.read_bytes())
        data[array["offset"] + 7] ^= 0x80
        data[array["offset"] + 15] ^= 0x80
        (damaged_path := tmp_path / f"damaged-{number}").write_bytes(data)
        with pytest.raises(lv.FormatError, match=r"the checksum of .* does not match"):
            archive.read(damaged_path, lambda *_: is_mapped)


def test_the_checksums_are_as_documented(tmp_path):
    data = np.random.default_rng(0).integers(256, size=9 << 20, dtype=np.uint8)
    archive.write(tmp_path / "file", {"data": data, "empty": data[:0], "text": "é"})
    manifest = read_manifest(tmp_path / "file")
    digests = [xxhash.xxh3_64_digest(data[start << 20 :][: 4 << 20]) for start in (0, 4, 8)]
    assert manifest["tree"]["data"]["checksum"] == xxhash.xxh3_64_hexdigest(b"".join(digests))
    assert manifest["tree"]["empty"]["checksum"] == xxhash.xxh3_64_hexdigest(b"")
    checksum = manifest.pop("checksum")
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert (manifest["version"], checksum) == (5, xxhash.xxh3_64_hexdigest(text.encode()))


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["tree"].update(count=2),
        lambda manifest: manifest.update(version=2),
        lambda manifest: manifest.pop("checksum"),
    ],
)
def test_a_changed_manifest_is_detected_despite_a_valid_zip_crc(tmp_path, change):
    archive.write(path := tmp_path / "file", {"count": 1})
    change(manifest := read_manifest(path))
    with zipfile.ZipFile(path, "w") as zip_file:
        zip_file.writestr("manifest.json", json.dumps(manifest))
    with pytest.raises(lv.FormatError, match="checksum of the manifest"):
        archive.read(path, lambda *_: False)
