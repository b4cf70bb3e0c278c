"""The audit mode of an index, its streams of queries, and the recall that audits have measured."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from leveret.errors import InputError
from leveret.index.filters import Filter
from leveret.kernels.simd import Doubles

MODES = "adapt", "report", "off"
_MAX_LOGGED_QUERIES = 1024  # the most recent; enough for an interval of about ±0.01
_MAX_STREAMS = 64  # one for each k and target in use
_INTERVAL_ERRORS = 1.96  # a 95% interval


def parse_audit_mode(mode: Any) -> str:
    if not (isinstance(mode, str) and mode in MODES):
        raise InputError(f'`audit` must be "adapt", "report" or "off", got {mode!r}')
    return mode


class StreamCache:
    """Streams by k and target, each valid for one version of the rows."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Hashable, Any]] = {}

    def get_stream[T](self, key: Hashable, version: Hashable, create: Callable[[], T]) -> T:
        entry = self._entries.get(key)
        if entry is None or entry[0] != version:
            if len(self._entries) >= _MAX_STREAMS:
                self._entries.clear()
            entry = self._entries[key] = version, create()
        return entry[1]


class AuditLog:
    """The recall of the most recently audited queries."""

    def __init__(self) -> None:
        self._recalls: deque[float] = deque(maxlen=_MAX_LOGGED_QUERIES)

    def record(self, recalls: Doubles) -> None:
        self._recalls.extend(recalls.tolist())

    def get_recalls(self) -> list[float]:
        return list(self._recalls)


class Auditor:
    """The audit state that the successive snapshots of one index share. It is never stored."""

    def __init__(self, mode: Any = "adapt") -> None:
        self.mode, self.log = parse_audit_mode(mode), AuditLog()
        self.clear_streams()

    def clear_streams(self) -> None:
        self.streams = StreamCache()
        self.filter_streams: WeakKeyDictionary[Filter, StreamCache] = WeakKeyDictionary()


def describe_audit(recalls: list[float]) -> dict[str, Any]:
    """Return the mean of audited `recalls` with a 95% interval, or None for both if it is empty."""
    if not (count := len(recalls)):
        return {"query_count": 0, "recall": None, "interval": None}
    # As in the Agresti–Coull interval, one extra miss and hit keep a perfect sample uncertain.
    mean, error = float(np.mean(recalls)), math.sqrt(np.var([*recalls, 0, 1]) / count)
    low, high = max(mean - _INTERVAL_ERRORS * error, 0), min(mean + _INTERVAL_ERRORS * error, 1)
    return {"query_count": count, "recall": mean, "interval": (low, high)}
