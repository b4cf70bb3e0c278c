"""The types and operations of kernels: spans, structs and vectors. Only this package emits LLVM."""

from leveret.kernels.simd.compression import compress
from leveret.kernels.simd.int8 import (
    HAS_SHORT_SUMS,
    IS_CODE_BIASED,
    dot4,
    dot4_code,
    dot4_int7,
    dot4_run,
    extract_diagonal_bits,
    extract_odd_bytes,
    finish_run,
    lookup,
    lookup_unpacked,
    lookup_wide,
    popcount_bytes,
    sum_columns,
    transpose_bytes,
)
from leveret.kernels.simd.spans import (
    Bytes,
    Doubles,
    Floats,
    Ints,
    Longs,
    prefetch,
    slice_span,
    view_as,
)
from leveret.kernels.simd.structs import Struct
from leveret.kernels.simd.target import get_instruction_set
from leveret.kernels.simd.transfer import (
    gather,
    load,
    load_bits,
    load_broadcast,
    load_float16,
    load_many,
    load_signed,
    load_unsigned,
    store,
    store_low_bytes,
    store_rows,
)
from leveret.kernels.simd.transposition import TRANSPOSED_LINES, gather_transposed
from leveret.kernels.simd.vectors import (
    LANES,
    FloatLanes,
    IntLanes,
    Mask,
    add_registers,
    convert,
    count_true,
    deinterleave,
    fabs,
    find_first_set,
    fma,
    from_bits,
    interleave,
    iota,
    maximum,
    minimum,
    popcount,
    reduce_max,
    reduce_min,
    reduce_sum,
    shift_in,
    splat,
    to_bitmask,
    to_bits,
    where,
)
