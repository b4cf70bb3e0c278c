"""Every lowering that this processor can run gives the same integers and reads the same files."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import simd_check
from reference import build_index, make_rows_and_queries

import leveret as lv
from leveret.kernels.simd.target import has_feature

AVX2 = ["avx2", "fma", "f16c"]
TARGETS = {
    "plain": [],
    "avx2": AVX2,
    "avx2-vnni": [*AVX2, "avxvnni"],
    "avx512": [*AVX2, "avx512f", "avx512bw"],
    "avx512-vnni": [*AVX2, "avx512f", "avx512bw", "avx512vnni"],
}
RUNNABLE = [name for name, features in TARGETS.items() if all(map(has_feature, features))]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processors")
    rows, queries = make_rows_and_queries(5000, 200, dim=270)
    build_index(rows.astype(np.float16), "cosine", "graph").save(directory / "graph")
    build_index(rows, "euclidean", "graph", memory="2MB").save(directory / "lean")
    method = lv.IVF(codec=lv.TurboQuant(3))
    build_index(rows, "dot", method, keep_vectors=False).save(directory / "ivf")
    np.save(directory / "queries.npy", queries)
    return directory


def test_byte_operations_match_numpy():
    simd_check.check_operations()


@pytest.mark.parametrize("target", RUNNABLE)
def test_every_runnable_target_agrees_with_the_host(directory, target):
    overrides = {
        "NUMBA_CPU_NAME": "x86-64" if platform.machine() in ("x86_64", "AMD64") else "generic",
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in TARGETS[target]),
    }
    command = [sys.executable, simd_check.__file__, directory]
    process = subprocess.run(command, env=os.environ | overrides, capture_output=True, text=True)
    assert process.stdout.strip() == target, process.stderr
    expected = simd_check.run_searches(directory)
    with np.load(directory / "results.npz") as actual:
        assert (actual["exact_batch"] == expected["exact_batch"]).all()
        assert (actual["exact_single"] == expected["exact_single"]).all()
        # Without fused multiply-add, floats round differently and a traversal may diverge.
        for name in ("graph", "lean", "ivf"):
            assert (actual[name] == expected[name]).mean() >= (0.98 if target == "plain" else 1)
