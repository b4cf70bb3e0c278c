"""An immutable snapshot of the rows of an index."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from leveret.kernels.bitset import count_set_bits, find_unset_rows
from leveret.kernels.simd import LANES, Bytes, Doubles, Ints, Longs
from leveret.metrics import BINARY
from leveret.store.device import Device
from leveret.store.int8_codes import Codes, Transform
from leveret.store.vectors import Vectors

_MAX_SELECTED_FRACTION = 0.7  # above it, a sequential scan of all rows beats random access
_MAX_GATHERED_FRACTION, _MAX_GATHERED_BYTES = 1 / 8, 16 << 20  # so that the copy stays in cache
ALL_ROWS: Ints = np.zeros(0, np.int32)  # as `selected_rows`
NO_DOUBLES: Doubles = np.zeros(0)


@dataclass(frozen=True)
class Rows:
    """The vectors, codes and tombstones of an index. A later `Rows` may share their memory.

    Rows are only ever appended. A method that compresses rows itself needs no 8-bit codes for them,
    and perhaps no vectors. So `codes` and `vectors` may each hold only the last rows.

    Rows that need float64 have an `origin`. `vectors` are then rounded offsets from it, and
    `originals` holds the rows themselves, unless the vectors were dropped. See `store.precision`.
    """

    count: int
    vectors: Vectors
    transform: Transform
    codes: Codes
    tombstones: Bytes  # a bitset of the rows that no search may return
    device: Device | None = None
    origin: Doubles = field(default_factory=lambda: NO_DOUBLES)
    originals: Doubles = field(default_factory=lambda: NO_DOUBLES)  # [row][dim]
    # Data derived from a prefix of the rows. It is shared until the rows are renumbered.
    derived: dict[Any, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.count

    @cached_property
    def live_count(self) -> int:
        return self.count - count_set_bits(self.tombstones)

    @property
    def has_vectors(self) -> bool:
        return len(self.vectors) == self.count

    @property
    def is_float64(self) -> bool:
        return len(self.origin) > 0

    @property
    def first_coded_row(self) -> int:
        return self.count - len(self.codes)

    @property
    def scoring_matrix(self) -> Bytes:
        """Return the bytes by which each row is scored: its code or, with no codes, its vector."""
        if self.transform.width:
            return self.codes.matrix
        return self.vectors.data.reshape(len(self), -1)

    @property
    def selected_rows(self) -> Ints:
        """Return the rows that a scan must read, or ALL_ROWS if reading all is faster."""
        return ALL_ROWS

    @property
    def gathered_codes(self) -> Codes | None:
        """Return a contiguous copy of the codes of `selected_rows`, if one is worth caching."""
        return None

    @property
    def scan_bytes(self) -> int:
        """Return the number of bytes that an exact search reads for one query."""
        total_bytes = len(self.vectors.data if self.first_coded_row else self.codes.data)
        return total_bytes * (len(self.selected_rows) or self.count) // self.count

    def restrict_to(self, allowed: Longs) -> "Rows":
        """Return a view with all other rows deleted. `allowed` may repeat or name deleted rows."""
        mask = np.zeros(self.count, bool)
        mask[allowed] = True
        tombstones = ~np.packbits(mask, bitorder="little")
        tombstones[: len(self.tombstones)] |= self.tombstones
        tombstones[-1] &= 255 >> -self.count % 8
        values = self._get_fields()
        values["tombstones"] = tombstones
        return _FilteredRows(**values)

    def mark_reused(self) -> "Rows":
        """Return these filtered rows marked as searched repeatedly, which enables caching."""
        return _ReusedRows(**self._get_fields())

    def _get_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELD_NAMES}

    def get_vectors_from(self, row: int) -> Vectors:
        return self.vectors.slice_rows(len(self.vectors) - (self.count - row), len(self.vectors))

    def encode_from(self, row: int, threads: int, on_disk: bool = False) -> "Rows":
        """Return a copy in which all rows from `row` on have codes. `codes` must start at `row`."""
        if not self.transform.width:
            return self
        codes = self.codes.extend(self.transform, self.get_vectors_from(row), threads, on_disk)
        return replace(self, codes=codes)

    def is_valid(self) -> bool:
        width, is_binary = self.transform.width, self.transform.metric in BINARY
        return (
            len(self.codes) <= len(self.vectors) <= self.count
            and (self.vectors.dim <= width or width == len(self.codes) == 0)
            and (width > 0 or self.has_vectors)
            and (not is_binary or self.vectors.itemsize == 1)
            and width == self.codes.width <= max(self.vectors.pitch, LANES) + LANES
            and not np.unpackbits(self.tombstones, bitorder="little")[self.count :].any()
            and len(self.origin) in (0, 0 if is_binary else self.vectors.dim)
            and len(self.originals) == self.count * len(self.origin) * self.has_vectors
        )


_FIELD_NAMES = [row_field.name for row_field in fields(Rows)]


class _FilteredRows(Rows):
    @cached_property
    def selected_rows(self) -> Ints:
        if self.live_count > _MAX_SELECTED_FRACTION * self.count:
            return ALL_ROWS
        return find_unset_rows(self.tombstones, self.count).astype(np.int32)


class _ReusedRows(_FilteredRows):
    @cached_property
    def gathered_codes(self) -> Codes | None:
        limit = min(_MAX_GATHERED_FRACTION * self.count, _MAX_GATHERED_BYTES / self.codes.stride)
        rows = self.selected_rows
        return self.codes.select(rows) if 0 < len(rows) <= limit else None
