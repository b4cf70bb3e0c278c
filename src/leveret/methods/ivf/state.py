"""The parameters and buffers of an IVF search, for one batch of queries."""

import math

import numpy as np
from numpy import float32, int32, uint8

from leveret.codecs.scorer import count_weights
from leveret.kernels.jit import inline
from leveret.kernels.memory import allocate, round_up
from leveret.kernels.simd import LANES, Bytes, Floats, Ints, Longs, Struct, slice_span
from leveret.kernels.tables import BLOCK_ROWS, GROUP_BLOCKS, NIBBLE_SIGNS, RUN_BYTES
from leveret.methods.base import QueryBatch
from leveret.methods.ivf.layout import InvertedLists
from leveret.scan.candidates import CandidateLists
from leveret.store.rows import Rows

VISIT, START, COUNT = range(3)
_MAX_CHUNK_ENTRIES = 1024  # a longer chunk would be scanned with a staler cutoff
_CHUNK_BYTES = 1 << 14  # so that a chunk stays in the L1 cache for every query that visits it
_PREFETCH_BYTES = 4096  # of prefix blocks ahead of the scan
# More near lists let a hard query probe further, and each costs every query an exact distance.
_NEAR_LISTS_PER_PROBE, _MIN_NEAR_LISTS = 3, 4
# These divide `nprobe` between lists that every query scans and those that pass the gap test.
_MIN_NPROBE_FRACTION, _GAP_FACTOR, _GAP_EXPONENT = 0.25, 0.35, 0.62
_MARGIN_FRACTION = 0.65  # of the confidence: a candidate and the cutoff each have a margin
_NOISE = np.random.default_rng(0).standard_normal(4096, float32)


class ProbeParams(Struct):
    """The constants of a search at one effort."""

    metric: int
    nprobe: int  # the typical number of lists that a query scans
    min_nprobe: int  # the number that it scans whatever its k-th distance
    gap_factor: float32  # see `routing`
    confidence: float32  # standard errors allowed on a prefix's estimate
    margin: float32  # standard errors allowed on a full code's; 0 if nothing is re-ranked
    noise: Floats  # standard normal values that perturb estimates, or empty
    rerank_bytes: int  # per candidate
    prefetch_distance: int  # blocks
    chunk_size: int  # entries


class QueryBuffers(Struct):
    """Per slot: the fields of `QueryBatch`, and the weights and lookup table that score codes."""

    points: Floats
    leave_out_rows: Ints
    bytes_read: Longs
    weights: Floats  # [slot][weight_count]
    weight_count: int
    tables: Bytes  # [slot][table_bytes]
    table_bytes: int
    table_units: Floats


class NearLists(Struct):
    """Per slot, the lists that it may scan: the `target_count` nearest, and any that might be.

    A *visit* is an index into `list_indices` and `scores`, and so names a query and a list.
    """

    target_count: int
    capacity_bits: int  # a visit's slot is `visit >> capacity_bits`
    counts: Ints
    list_indices: Ints
    scores: Floats  # ‖q − c‖², or −2⟨q, c⟩ under dot
    probed_scores: Floats  # per slot, the score up to which its lists have been selected


class RoundVisits(Struct):
    """The visits of one round, as a linked list for each inverted list."""

    list_bitset: Ints  # the lists that have a visit
    list_indices: Ints  # the same lists, in ascending order
    last: Ints  # per list, its last visit or −1
    previous: Ints  # per visit, the previous visit to the same list or −1


class ChunkCandidates(Struct):
    """The entries of one chunk that passed the prefix scan, and have yet to be scored."""

    header: Longs  # VISIT, START and COUNT
    offsets: Ints  # entry indices minus START
    estimates: Floats
    scales: Floats

    @staticmethod
    def create() -> "ChunkCandidates":
        capacity = _MAX_CHUNK_ENTRIES + 3 * LANES
        floats = allocate(capacity, float32), allocate(capacity, float32)
        return ChunkCandidates(np.zeros(3, np.int64), allocate(capacity, int32), *floats)


class Scratch(Struct):
    """Buffers that the queries use in turn."""

    nibble_signs: Floats  # the constant NIBBLE_SIGNS
    rotation: Floats  # for `write_weights`
    sign_table: Bytes  # the lookup table for 1-bit codes
    lower_bounds: Floats  # per list, on its centroid's score
    selected: Ints  # indices of lists, blocks or entries that passed a test
    unpacked: Bytes  # the current chunk, if several queries visit it
    sums: Ints  # the table sums of `unpacked`
    current: ChunkCandidates
    pending: ChunkCandidates
    rows: Ints  # to be offered, each with the interval midpoint ± error
    midpoints: Floats
    errors: Floats


class IVFSearchState(Struct):
    """Everything that `search_ivf` reads and writes."""

    lists: InvertedLists
    tombstones: Bytes
    candidates: CandidateLists
    params: ProbeParams
    queries: QueryBuffers
    near: NearLists
    visits: RoundVisits
    scratch: Scratch


def create_search_state(
    lists: InvertedLists, rows: Rows, batch: QueryBatch, nprobe: float, confidence: float
) -> IVFSearchState:
    entries, codebook = lists.entries, lists.entries.codebook
    list_count, slot_count = len(lists.centroids), len(batch.leave_out_rows)
    nprobe = min(nprobe, list_count / _MIN_NPROBE_FRACTION)
    target_count, capacity = compute_near_sizes(list_count, nprobe)
    weight_count, table_bytes = count_weights(codebook), 32 * round_up(codebook.fast_scan_prefix, 4)
    chunk_blocks = _CHUNK_BYTES // (entries.block_bytes or BLOCK_ROWS * entries.stride) + 1
    chunk_blocks = min(round_up(chunk_blocks, GROUP_BLOCKS), _MAX_CHUNK_ENTRIES // BLOCK_ROWS)
    rerank_bytes = rows.vectors.pitch * rows.vectors.itemsize * rows.has_vectors
    params = ProbeParams(
        metric=rows.transform.metric,
        nprobe=math.ceil(nprobe),
        min_nprobe=round(_MIN_NPROBE_FRACTION * nprobe),
        gap_factor=float32(_GAP_FACTOR * nprobe**_GAP_EXPONENT),
        confidence=float32(confidence),
        margin=float32(_MARGIN_FRACTION * confidence if rerank_bytes else 0),
        noise=_NOISE if batch.add_noise else _NOISE[:0],
        rerank_bytes=rerank_bytes,
        prefetch_distance=_PREFETCH_BYTES // max(entries.block_bytes, 1) + 1,
        chunk_size=BLOCK_ROWS * chunk_blocks,
    )
    queries = QueryBuffers(
        points=batch.points,
        leave_out_rows=batch.leave_out_rows,
        bytes_read=batch.bytes_read,
        weights=allocate(slot_count * weight_count, float32),
        weight_count=weight_count,
        tables=allocate(slot_count * table_bytes, uint8),
        table_bytes=table_bytes,
        table_units=allocate(slot_count, float32),
    )
    near = NearLists(
        target_count=target_count,
        capacity_bits=capacity.bit_length() - 1,
        counts=allocate(slot_count, int32),
        list_indices=allocate(slot_count * capacity, int32),
        scores=allocate(slot_count * capacity, float32),
        probed_scores=allocate(slot_count, float32),
    )
    visits = RoundVisits(
        list_bitset=allocate(list_count // 32 + 1, int32),
        list_indices=allocate(list_count, int32),
        last=np.full(list_count, -1, int32),
        previous=allocate(slot_count * capacity, int32),
    )
    can_unpack = slot_count > 1 and table_bytes <= 2 * RUN_BYTES
    scratch = Scratch(
        nibble_signs=NIBBLE_SIGNS,
        rotation=allocate(2 * codebook.width, float32),
        sign_table=allocate(4 * codebook.width, uint8),
        lower_bounds=allocate(list_count + 2 * LANES, float32),
        selected=allocate(max(list_count, _MAX_CHUNK_ENTRIES) + 2 * LANES, int32),
        unpacked=allocate(chunk_blocks * table_bytes * can_unpack, uint8),
        sums=allocate(_MAX_CHUNK_ENTRIES, int32),
        current=ChunkCandidates.create(),
        pending=ChunkCandidates.create(),
        rows=allocate(_MAX_CHUNK_ENTRIES + 1, int32),
        midpoints=allocate(_MAX_CHUNK_ENTRIES + 1, float32),
        errors=allocate(_MAX_CHUNK_ENTRIES + 1, float32),
    )
    return IVFSearchState(
        lists, rows.tombstones, batch.candidate_lists, params, queries, near, visits, scratch
    )


def compute_near_sizes(list_count: int, nprobe: float) -> tuple[int, int]:
    """Return the target count of a query's near lists, and their capacity, a power of two."""
    target_count = math.ceil(_NEAR_LISTS_PER_PROBE * min(nprobe, list_count)) + _MIN_NEAR_LISTS
    target_count = min(target_count, list_count)
    return target_count, 1 << (min(2 * target_count + 200, list_count) + LANES).bit_length()


@inline
def get_weights(queries: QueryBuffers, slot: int) -> Floats:
    return slice_span(queries.weights, slot * queries.weight_count, queries.weight_count)


@inline
def get_table(queries: QueryBuffers, slot: int) -> Bytes:
    return slice_span(queries.tables, slot * queries.table_bytes, queries.table_bytes)
