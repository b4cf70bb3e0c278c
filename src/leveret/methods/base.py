"""The interface that every search method implements, and the policies that they share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from leveret.kernels.simd import Floats, Ints, Longs
from leveret.methods.settings import Method
from leveret.scan.candidates import CandidateLists
from leveret.store.rows import Rows
from leveret.store.vectors import Vectors

MAX_HOLDOUT_ROWS = 2000  # calibration queries: more give a tighter bound and a slower build
_MAX_HOLDOUT_FRACTION = 1 / 6  # so that most rows of a small index still take part in its build
REBUILD_GROWTH = 1.5  # geometric, so the amortised rebuild cost per row is constant
EXHAUSTIVE = 1e30  # an effort at which a method considers every row
NO_ROWS: Ints = np.zeros(0, np.int32)


def split_holdout(
    new_rows: Ints, holdout_rows: Ints, old_row_count: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Split `new_rows` into holdout rows and the rest, each in random order.

    `holdout_rows` are those among the first `old_row_count` rows. New rows are held out at the same
    rate, so that the holdout set follows drifting data.
    """
    if old_row_count:
        count = rng.binomial(len(new_rows), len(holdout_rows) / old_row_count)
    else:
        count = min(MAX_HOLDOUT_ROWS, int(len(new_rows) * _MAX_HOLDOUT_FRACTION))
    new_holdout_rows, other_rows = np.split(rng.permutation(new_rows), [count])
    return new_holdout_rows, other_rows


def get_max_pending_rows(row_count: int) -> int:
    """Return how many rows may stay unindexed, so that a copying merge costs O(1) per new row."""
    return max(128, -(-row_count // 256))


@dataclass(frozen=True)
class QueryBatch:
    """The inputs and outputs of one kernel call. A query's position in the batch is its `slot`."""

    candidate_lists: CandidateLists
    queries: Vectors
    points: Floats  # [slot][width]: the queries after the index's `Transform`
    leave_out_rows: Ints  # per slot, a row to treat as absent, or −1
    bytes_read: Longs  # per slot, receives the cost in bytes of random access
    add_noise: bool  # perturb estimates by their own standard error, for calibration
    nearest_bounds: Floats  # [slot][LANES]: see `SearchIndex.writes_nearest_bounds`
    max_bytes: float  # a method may abort a query that has read more


class SearchIndex:
    """A method built on the first `len(self)` rows. Subclasses are frozen dataclasses."""

    calibration_fraction: ClassVar[float] = 1  # of the default number of calibration queries
    is_exact: ClassVar[bool] = False  # an exact method needs no codes, effort or calibration
    # True if a search writes the LANES least upper bounds on its distances, even at a smaller k.
    writes_nearest_bounds: ClassVar[bool] = False
    scans_own_codes: ClassVar[bool] = False  # True if it implements `iter_scan`

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def method(self) -> Method:
        """The method's settings, with every default resolved."""
        raise NotImplementedError

    @property
    def component_bytes(self) -> dict[str, int]:
        """The size of each component, under the names that `describe` reports."""
        raise NotImplementedError

    def is_compatible(self, rows: Rows) -> bool:
        """Return True if a search of `rows` stays within the bounds of every array."""
        raise NotImplementedError

    def extend(self, rows: Rows, rng: np.random.Generator, threads: int) -> "SearchIndex":
        """Return an index of all `rows`. This one stays valid for its first `len(self)` rows."""
        raise NotImplementedError

    def finalize(self) -> Self:
        """Return an equivalent index that is ready to be saved."""
        return self

    def get_max_pending_rows(self, row_count: int) -> int:
        """Return how many new rows may stay unindexed before `extend` is due."""
        return get_max_pending_rows(row_count)

    def needs_rebuild(self, built_row_count: int, row_count: int) -> bool:
        """Return True if growth from `built_row_count` to `row_count` calls for a new build."""
        return row_count >= REBUILD_GROWTH * built_row_count

    def get_holdout_rows(self) -> tuple[Ints, Ints]:
        """Return distinct rows that the build did not train on, shuffled, and their duplicates."""
        raise NotImplementedError

    def reconstruct(self, rows: NDArray[np.integer]) -> Floats:
        """Return the decoded points of `rows`. Only a method with a codec implements this."""
        raise NotImplementedError

    def get_min_effort(self, k: int) -> float:
        """Return the lowest effort that calibration tries."""
        raise NotImplementedError

    def get_list_capacity(self, k: int) -> int:
        """Return the capacity of a candidate list. A query that overflows it is retried."""
        return 6 * k + 256

    def get_batch_size(self, k: int, effort: float) -> int:
        """Return the most queries per kernel call that keep the call short enough to interrupt."""
        raise NotImplementedError

    def bind(self, rows: Rows, batch: QueryBatch, effort: float) -> Callable[[], None]:
        """Return a call that fills the batch's candidate lists, to run after `begin_queries`."""
        raise NotImplementedError

    def iter_scan(self, rows: Rows, lists: CandidateLists, step_size: int) -> Iterator[int]:
        """Offer every row to `lists`, by the method's own codes. Yield each step's row count."""
        raise NotImplementedError
