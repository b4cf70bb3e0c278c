"""Check the byte operations against NumPy, and search saved indexes, on the current target.

    python simd_check.py DIRECTORY

DIRECTORY holds `graph`, `ivf` and `queries.npy`. The results go to `results.npz` there.
"""

import sys
from pathlib import Path

import numpy as np

import leveret as lv
from leveret.kernels.jit import kernel
from leveret.kernels.simd import (
    Bytes,
    Floats,
    Ints,
    compress,
    count_true,
    dot4,
    dot4_code,
    dot4_int7,
    dot4_run,
    extract_diagonal_bits,
    extract_odd_bytes,
    finish_run,
    gather_transposed,
    get_instruction_set,
    load,
    load_bits,
    load_float16,
    lookup,
    popcount_bytes,
    splat,
    store,
    sum_columns,
)


@kernel
def apply_byte_operations(
    left: Bytes, right: Bytes, products: Ints, entries: Bytes, columns: Ints
) -> None:
    for i in range(0, len(left), 64):
        a, b = load(left, i), load(right, i)
        store(products, i >> 2, dot4(splat(np.int32, -7), a, b))
        store(entries, i, lookup(a, b))
        store(columns, i >> 2, sum_columns(a & 0x00FF00FF, extract_odd_bytes(a)))


@kernel
def unpack_bits(packed: Bytes, bits: Bytes, diagonals: Bytes) -> None:
    for i in range(0, len(packed), 64):
        store(bits, i, load_bits(packed, i >> 3))
        store(diagonals, i, extract_diagonal_bits(load(packed, i)))


@kernel
def multiply_and_count(code: Bytes, query_code: Bytes, products: Ints, bit_counts: Bytes) -> None:
    for i in range(0, len(code), 64):
        bias = dot4_code(splat(np.int32, 0), 0x80808080, load(query_code, i))
        store(products, i >> 2, dot4_code(0 - bias, load(code, i), load(query_code, i)))
        store(bit_counts, i, popcount_bytes(load(code, i)))


@kernel
def multiply_int7(unsigned: Bytes, signed: Bytes, products: Ints) -> None:
    for i in range(0, len(unsigned), 64):
        sums = dot4_int7(splat(np.int32, 5), load(unsigned, i), load(signed, i))
        store(products, i >> 2, sums)


@kernel
def multiply_runs(code: Bytes, query_code: Bytes, products: Ints) -> None:
    for start in range(0, len(code), 512):
        sums = bias = splat(np.int32, 0)
        for i in range(start, start + 512, 64):
            sums = dot4_run(sums, load(code, i), load(query_code, i))
            bias = dot4_run(bias, 0x80808080, load(query_code, i))
        store(products, start >> 5, finish_run(sums) - finish_run(bias))


@kernel
def transpose_rows(source: Bytes, rows: Ints, target: Bytes) -> None:
    gather_transposed(source, rows, 128, target)


@kernel
def select_positive(values: Ints, selected: Ints) -> int:
    count = 0
    for i in range(0, len(values), 16):
        lanes = load(values, i)
        store(selected, count, compress(lanes > 0, lanes))
        count += count_true(lanes > 0)
    return count


@kernel
def widen_float16(halves: Bytes, floats: Floats) -> None:
    for i in range(0, len(floats), 16):
        store(floats, i, load_float16(halves, 2 * i))


def check_operations():
    rng = np.random.default_rng(0)
    extremes = rng.choice(np.uint8([0, 127, 128, 255]), (2, 64 * 500))
    left, right = np.hstack([extremes, rng.integers(0, 256, (2, 64 * 500), np.uint8)])
    products, columns = np.empty((2, len(left) // 4), np.int32)
    entries = np.empty_like(left)
    apply_byte_operations(left, right, products, entries, columns)
    assert (products == (left.astype(int) * right.view(np.int8)).reshape(-1, 4).sum(1) - 7).all()
    expected = np.take_along_axis(left.reshape(-1, 16), right.reshape(-1, 16) & 15, 1)
    assert (entries == expected.ravel()).all()
    assert (columns == left.reshape(-1, 4, 16).sum(1).ravel()).all()

    query_code = right.view(np.int8).clip(-127)
    multiply_and_count(left, query_code.view(np.uint8), products, entries)
    assert (products == ((left.astype(int) - 128) * query_code).reshape(-1, 4).sum(1)).all()
    assert (entries == np.bitwise_count(left)).all()

    multiply_int7(left, (query_code >> 1).view(np.uint8), products)
    assert (products == (left.astype(int) * (query_code >> 1)).reshape(-1, 4).sum(1) + 5).all()

    # The largest totals that a run allows: 16 levels of 8, or of −8, with codes of 255.
    code, levels = left[: 512 * 120].copy(), rng.integers(-8, 9, 512 * 120).astype(np.int8)
    code[:1024], levels[:512], levels[512:1024] = 255, 8, -8
    multiply_runs(code, levels.view(np.uint8), products[: 16 * 120])
    expected = ((code.astype(int) - 128) * levels).reshape(-1, 8, 16, 4).sum((1, 3))
    assert (products[: 16 * 120] == expected.ravel()).all()

    rows, transposed = rng.integers(0, 500, 16, np.int32), np.empty(768, np.uint8)
    transpose_rows(left, rows, transposed)
    lines = left.reshape(-1, 128)[rows, :64].reshape(16, 4, 16)
    assert (transposed == lines.transpose(2, 1, 0)[:12].ravel()).all()

    all_masks = np.arange(1 << 16)[:, None] >> np.arange(16) & 1
    values = (all_masks * rng.integers(1, 1 << 31, all_masks.shape)).astype(np.int32).ravel()
    selected = np.empty_like(values)
    assert np.array_equal(selected[: select_positive(values, selected)], values[values > 0])

    bits, diagonals = np.empty((2, len(left)), np.uint8)
    unpack_bits(left, bits, diagonals)
    assert (bits == np.unpackbits(left, count=len(left), bitorder="little")).all()
    assert (diagonals == left >> np.arange(len(left)) % 8 & 1).all()

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    floats = np.empty(len(halves), np.float32)
    widen_float16(halves.view(np.uint8), floats)
    assert (floats == halves).all()


def run_searches(directory):
    index, queries = lv.load(directory / "graph"), np.load(directory / "queries.npy")
    return {
        "graph": index.search(queries, effort=30).ids,
        "lean": lv.load(directory / "lean").search(queries, effort=30).ids,
        "ivf": lv.load(directory / "ivf").search(queries, effort=8).ids,
        "exact_batch": index.search(queries, recall=1).ids,
        "exact_single": index.search(queries[0], recall=1).ids,
    }


if __name__ == "__main__":
    check_operations()
    np.savez(Path(sys.argv[1]) / "results.npz", **run_searches(Path(sys.argv[1])))
    print(get_instruction_set())
