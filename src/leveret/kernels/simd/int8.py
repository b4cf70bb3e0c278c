"""Operations on the 64 bytes of a register, with a lowering for each instruction set.

Every lowering gives the same integers for every valid input, once the bias of `dot4_code` or
`dot4_run` is subtracted. That bias is the result for code bytes of 128.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from leveret.kernels.simd.emit import (
    F32,
    I1,
    I8,
    I16,
    I32,
    apply_in_chunks,
    bitcast_lanes,
    emit_call,
    emit_diagonal_bits,
    make_constant,
    primitive,
    shuffle,
    split_halves,
)
from leveret.kernels.simd.target import has_feature
from leveret.kernels.simd.vectors import map_lanes

_X86_BITS = 512 if has_feature("avx512bw") else 256
_SIGN_BITS = 0x80808080  # of the four bytes of a word
_HAS_VNNI = has_feature("avx512vnni" if has_feature("avx512bw") else "avxvnni")
# Whether the fastest byte product is vpmaddubsw, whose sums of two products have 16 bits.
HAS_SHORT_SUMS = has_feature("avx2") and not _HAS_VNNI
# AVX2 is about twice as fast on a centred code, since nothing saturates. NEON's sdot needs one.
IS_CODE_BIASED = int(not (has_feature("dotprod") or (HAS_SHORT_SUMS and _X86_BITS == 256)))


def _emit_dot4_vnni(builder: Any, *operands: Any) -> Any:
    def emit_chunk(*words: Any) -> Any:
        return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{_X86_BITS}", words[0].type, *words)

    return apply_in_chunks(builder, _X86_BITS, emit_chunk, *operands)


def _emit_dot4_code_neon(builder: Any, *operands: Any) -> Any:
    def emit_chunk(sums: Any, code: Any, signed: Any) -> Any:
        levels = builder.xor(code, make_constant(code, _SIGN_BITS))
        pair = bitcast_lanes(builder, levels, I8), bitcast_lanes(builder, signed, I8)
        return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *pair)

    return apply_in_chunks(builder, 128, emit_chunk, *operands)


def _emit_dot4_neon(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    # u·s = (u − 128)·s − (0 − 128)·s
    zeros = make_constant(sums, 0)
    centered = _emit_dot4_code_neon(builder, sums, unsigned, signed)
    return builder.sub(centered, _emit_dot4_code_neon(builder, zeros, zeros, signed))


def _emit_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """Multiply 16-bit lanes, whose products fit 16 bits, and add each adjacent pair into a word."""
    if not has_feature("avx2"):
        products = bitcast_lanes(builder, builder.mul(left, right), I32)
        shift = make_constant(products, 16)
        low = builder.ashr(builder.shl(products, shift), shift)
        return builder.add(low, builder.ashr(products, shift))
    name = "llvm.x86.avx512.pmaddw.d.512" if _X86_BITS == 512 else "llvm.x86.avx2.pmadd.wd"

    def emit_chunk(*words: Any) -> Any:
        halves = (bitcast_lanes(builder, v, I16) for v in words)
        return emit_call(builder, name, words[0].type, *halves)

    operands = (bitcast_lanes(builder, v, I32) for v in (left, right))
    return apply_in_chunks(builder, _X86_BITS, emit_chunk, *operands)


def _emit_dot4_widened(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    # vpmaddubsw would be shorter, but it saturates on full-range bytes.
    u, s = bitcast_lanes(builder, unsigned, I16), bitcast_lanes(builder, signed, I16)
    shift = make_constant(u, 8)
    even = builder.and_(u, make_constant(u, 255)), builder.ashr(builder.shl(s, shift), shift)
    odd = builder.lshr(u, shift), builder.ashr(s, shift)
    sums = builder.add(sums, _emit_pair_products(builder, *even))
    return builder.add(sums, _emit_pair_products(builder, *odd))


def _select_dot4_emitter() -> Any:
    if _HAS_VNNI:
        return _emit_dot4_vnni
    return _emit_dot4_neon if has_feature("dotprod") else _emit_dot4_widened


@primitive
def dot4(typing: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each word of `sums` the dot product of four unsigned and four signed bytes."""
    return map_lanes(_select_dot4_emitter(), sums, unsigned, signed)


def _emit_short_products(builder: Any, unsigned: Any, signed: Any) -> Any:
    """Return the sum of each two adjacent byte products, saturated to 16 bits."""
    name = "avx512.pmaddubs.w.512" if _X86_BITS == 512 else "avx2.pmadd.ub.sw"

    def emit_chunk(*words: Any) -> Any:
        operands = (bitcast_lanes(builder, v, I8) for v in words)
        result_type = ir.VectorType(I16, _X86_BITS // 16)
        pairs = emit_call(builder, f"llvm.x86.{name}", result_type, *operands)
        return bitcast_lanes(builder, pairs, I32)

    return apply_in_chunks(builder, _X86_BITS, emit_chunk, unsigned, signed)


def _emit_short_sums(builder: Any, pairs: Any) -> Any:
    return _emit_pair_products(builder, pairs, make_constant(pairs, 0x00010001))


def _emit_dot4_int7_x86(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    pairs = _emit_short_products(builder, unsigned, signed)
    return builder.add(sums, _emit_short_sums(builder, pairs))


def _emit_dot4_code_avx2(builder: Any, sums: Any, code: Any, query_code: Any) -> Any:
    def copy_signs(*words: Any) -> Any:
        operands = [bitcast_lanes(builder, v, I8) for v in words]
        signed = emit_call(builder, "llvm.x86.avx2.psign.b", operands[0].type, *operands)
        return bitcast_lanes(builder, signed, I32)

    levels = builder.xor(code, make_constant(code, _SIGN_BITS))
    level_bytes = bitcast_lanes(builder, levels, I8)
    magnitudes = emit_call(builder, "llvm.abs.v64i8", level_bytes.type, level_bytes, I1(0))
    signed = apply_in_chunks(builder, 256, copy_signs, query_code, levels)
    return _emit_dot4_int7_x86(builder, sums, bitcast_lanes(builder, magnitudes, I32), signed)


def _select_code_emitter() -> Any:
    if IS_CODE_BIASED:
        return _select_dot4_emitter()
    return _emit_dot4_code_avx2 if HAS_SHORT_SUMS else _emit_dot4_code_neon


@primitive
def dot4_code(typing: Any, sums: Any, code: Any, query_code: Any) -> Any:
    """Apply `dot4` to query bytes ≥ −127. Unless IS_CODE_BIASED, code bytes are reduced by 128."""
    return map_lanes(_select_code_emitter(), sums, code, query_code)


@primitive
def dot4_int7(typing: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Apply `dot4` where the unsigned bytes are below 128, or the signed ones from −64 to 63."""
    emitter = _emit_dot4_int7_x86 if HAS_SHORT_SUMS else _select_dot4_emitter()
    return map_lanes(emitter, sums, unsigned, signed)


def _emit_dot4_run_x86(builder: Any, run_sums: Any, code: Any, query_code: Any) -> Any:
    pairs = _emit_short_products(builder, code, query_code)
    sums = builder.add(bitcast_lanes(builder, run_sums, I16), bitcast_lanes(builder, pairs, I16))

    def stop_reassociation(words: Any) -> Any:  # a tree of these sums would spill its registers
        floats = builder.bitcast(words, ir.VectorType(F32, words.type.count))
        name = f"llvm.arithmetic.fence.v{words.type.count}f32"
        return builder.bitcast(emit_call(builder, name, floats.type, floats), words.type)

    words = bitcast_lanes(builder, sums, I32)
    return apply_in_chunks(builder, _X86_BITS, stop_reassociation, words)


@primitive
def dot4_run(typing: Any, run_sums: Any, code: Any, query_code: Any) -> Any:
    """Apply `dot4_code` in a *run* of calls that starts from zero and ends with `finish_run`.

    If HAS_SHORT_SUMS, each half of a word is summed in 16 bits, which halves the multiplications.
    Over a run, that half's positive query bytes, and its negative ones, may then total up to 128.
    """
    emitter = _emit_dot4_run_x86 if HAS_SHORT_SUMS else _select_code_emitter()
    return map_lanes(emitter, run_sums, code, query_code)


@primitive
def finish_run(typing: Any, run_sums: Any) -> Any:
    """Return the int32 sums of a run of `dot4_run`."""
    return map_lanes(_emit_short_sums if HAS_SHORT_SUMS else lambda _, sums: sums, run_sums)


def _emit_lookup(builder: Any, tables: Any, nibbles: Any) -> Any:
    if has_feature("avx512bw"):
        bits, name = 512, "llvm.x86.avx512.pshuf.b.512"
    elif has_feature("avx2"):
        bits, name = 256, "llvm.x86.avx2.pshuf.b"
    else:
        bits, name = 128, "llvm.aarch64.neon.tbl1.v16i8" if has_feature("neon") else ""

    def emit_chunk(*words: Any) -> Any:
        table, indices = (bitcast_lanes(builder, v, I8) for v in words)
        if name:
            return bitcast_lanes(builder, emit_call(builder, name, table.type, table, indices), I32)
        entries = table
        for i in range(16):
            entry = builder.extract_element(table, builder.extract_element(indices, I32(i)))
            entries = builder.insert_element(entries, entry, I32(i))
        return bitcast_lanes(builder, entries, I32)

    return apply_in_chunks(builder, bits, emit_chunk, tables, nibbles)


@primitive
def lookup(typing: Any, tables: Any, nibbles: Any) -> Any:
    """Return, as byte i, entry `nibbles[i] & 15` of the 16-byte table number i // 16."""

    def emit(builder: Any, table: Any, words: Any) -> Any:
        return _emit_lookup(builder, table, builder.and_(words, make_constant(words, 0x0F0F0F0F)))

    return map_lanes(emit, tables, nibbles)


@primitive
def lookup_unpacked(typing: Any, tables: Any, nibbles: Any) -> Any:
    """Apply `lookup` to bytes that are below 16."""
    return map_lanes(_emit_lookup, tables, nibbles)


def _map_narrow(element: Any, operation: Callable[..., Any], *operands: Any) -> Any:
    """Apply `map_lanes` with each register of words viewed as a vector of `element`."""

    def emit(builder: Any, *registers: Any) -> Any:
        views = (bitcast_lanes(builder, register, element) for register in registers)
        return bitcast_lanes(builder, operation(builder, *views), I32)

    return map_lanes(emit, *operands)


@primitive
def transpose_bytes(typing: Any, words: Any) -> Any:
    """Move byte 16j + e to 4e + j, so that word e holds column e of the four 16-byte groups."""
    order = [i % 4 * 16 + i // 4 for i in range(64)]
    return _map_narrow(I8, lambda builder, data: shuffle(builder, data, data, order), words)


@primitive
def lookup_wide(typing: Any, table: Any, indices: Any) -> Any:
    """Return, as byte i, entry `indices[i] & 63` of a 64-byte table. It requires AVX-512 VBMI."""
    if not has_feature("avx512vbmi"):
        raise NotImplementedError("lookup_wide requires AVX-512 VBMI")
    name = "llvm.x86.avx512.permvar.qi.512"
    return _map_narrow(I8, lambda b, *args: emit_call(b, name, args[0].type, *args), table, indices)


@primitive
def extract_diagonal_bits(typing: Any, words: Any) -> Any:
    """Replace byte i with its bit i % 8."""
    return map_lanes(emit_diagonal_bits, words)


@primitive
def popcount_bytes(typing: Any, words: Any) -> Any:
    """Replace each byte with the number of its set bits."""
    return _map_narrow(I8, lambda b, data: emit_call(b, "llvm.ctpop.v64i8", data.type, data), words)


@primitive
def extract_odd_bytes(typing: Any, words: Any) -> Any:
    """Return bytes 1, 3, 5… as 16-bit numbers."""
    return _map_narrow(I16, lambda b, pairs: b.lshr(pairs, make_constant(pairs, 8)), words)


@primitive
def sum_columns(typing: Any, even: Any, odd: Any) -> Any:
    """Return, as lane i, the sum of column i over the four 16-byte groups, which must fit 16 bits.

    `even` holds columns 0, 2, 4… of each group as 16-bit numbers, and `odd` columns 1, 3, 5….
    """

    def emit(builder: Any, *registers: Any) -> Any:
        def sum_groups(register: Any) -> Any:
            halved = builder.add(*split_halves(builder, bitcast_lanes(builder, register, I16)))
            return builder.add(*split_halves(builder, halved))

        a, b = map(sum_groups, registers)
        columns = shuffle(builder, a, b, (i // 2 + i % 2 * 8 for i in range(16)))
        return builder.zext(columns, ir.VectorType(I32, 16))

    return map_lanes(emit, even, odd)
