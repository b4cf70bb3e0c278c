"""The actors of an open index, and scatter-gather calls to its shards.

Ray restarts an actor that dies. This module selects a replica, hedges to another one, and times
out. A call may take any time while its actor responds to heartbeats.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from leveret.cluster import runtime
from leveret.cluster.errors import ClusterError, ShardUnavailableError
from leveret.cluster.manifest import Shard
from leveret.cluster.packing import INLINE_BYTES
from leveret.cluster.server import ShardServer
from leveret.cluster.storage import Storage
from leveret.kernels.locks import ReentrantLock

_POLL_SECONDS = 0.05  # trades failover latency against the driver's CPU time
_MIN_POLLS = 10  # before a timeout, so that a replica that has recovered can respond
_HEDGE_DELAY_SECONDS = 0.5  # without a heartbeat; a shorter delay duplicates more requests
_MAX_FAILURES = 8  # per replica in one call, since the call itself may crash the actor


class _Replica:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self.actor, self._lock = ray, actor, ReentrantLock()
        self._pending_heartbeat: Any = None
        self.unresponsive_since: float | None = None
        self.response_count = 0  # to heartbeats and to calls

    def record_response(self) -> None:
        with self._lock:
            self._pending_heartbeat = self.unresponsive_since = None
            self.response_count += 1

    def is_unresponsive(self) -> bool:
        """Return True if the replica should get no calls, which would queue until it recovers."""
        return self.unresponsive_since is not None and self.poll_heartbeat() > _HEDGE_DELAY_SECONDS

    def poll_heartbeat(self) -> float:
        """Return the seconds for which a heartbeat has had no response. This never blocks."""
        with self._lock:
            now = time.monotonic()
            if self._pending_heartbeat is None:
                method = self.actor.acknowledge_heartbeat.options(concurrency_group="heartbeat")
                self._pending_heartbeat = method.remote()
                self.unresponsive_since = self.unresponsive_since or now
            elif self._ray.wait([self._pending_heartbeat], timeout=0)[0]:
                heartbeat, self._pending_heartbeat = self._pending_heartbeat, None
                with contextlib.suppress(self._ray.exceptions.RayError):
                    self._ray.get(heartbeat)
                    self.unresponsive_since, self.response_count = None, self.response_count + 1
            return now - (self.unresponsive_since or now)


class _ShardRequest:
    """A call to one shard, which is retried until one of its replicas responds."""

    def __init__(self, replicas: list[_Replica], send: Callable[[Any], Any]) -> None:
        self._replicas, self._send = replicas, send
        self._failed_at: dict[_Replica, int] = {}  # `response_count` at the last failure
        self._failure_count = self._poll_count = 0
        self.in_flight: dict[runtime.ObjectRef, _Replica] = {}
        self._send_to_next_replica()

    def record_failure(self, ref: runtime.ObjectRef) -> None:
        replica = self.in_flight.pop(ref)
        self._failed_at[replica] = replica.response_count
        self._failure_count += 1

    def poll(self, timeout: float) -> bool:
        """Retry or hedge if necessary. Return False once the request has failed or timed out."""
        if self._failure_count >= _MAX_FAILURES * len(self._replicas):
            return False
        downtimes = {replica: replica.poll_heartbeat() for replica in self._replicas}
        if all(downtimes[replica] > _HEDGE_DELAY_SECONDS for replica in self.in_flight.values()):
            self._send_to_next_replica()
        # An outage that began before this call may have ended, which takes a few polls to detect.
        self._poll_count += 1
        return min(downtimes.values()) <= timeout or self._poll_count < _MIN_POLLS

    def _send_to_next_replica(self) -> None:
        for replica in self._replicas:
            has_recovered = replica.response_count > self._failed_at.get(replica, -1)
            is_idle = replica not in self.in_flight.values()
            if has_recovered and is_idle and not replica.is_unresponsive():
                self.in_flight[self._send(replica.actor)] = replica
                return


class ReplicaPool:
    """The `ShardServer` actors of one handle. Each is started on first use."""

    def __init__(
        self,
        storage: Storage,
        replicas: int,
        mmap: bool,
        timeout: float,
        options: dict[str, Any],
        audit: str,
    ) -> None:
        self._ray, self._storage, self._mmap = runtime.connect(), storage, mmap
        self._audit = audit
        self._replica_count, self.timeout, self._actor_options = replicas, timeout, options
        remote = self._ray.remote(concurrency_groups={"heartbeat": 1}, enable_task_events=False)
        self._actor_class, errors = remote(ShardServer), self._ray.exceptions
        self._retryable_errors = (
            errors.RayActorError,
            errors.ObjectLostError,
            errors.OutOfMemoryError,
            errors.NodeDiedError,
        )
        self._replicas: dict[int, list[_Replica]] = {}
        self._lock, self._round_robin, self._is_closed = ReentrantLock(), itertools.count(), False

    def retain_shards(self, shards: Sequence[Shard]) -> None:
        """Release the actors of all other shards. Ray stops each once no call refers to it."""
        with self._lock:
            numbers = {shard.number for shard in shards}
            self._replicas = {n: self._replicas[n] for n in numbers & self._replicas.keys()}

    def close(self) -> None:
        with self._lock:
            replicas, self._replicas, self._is_closed = self._replicas, {}, True
        for replica in itertools.chain(*replicas.values()) if self._ray.is_initialized() else ():
            self._ray.kill(replica.actor)

    def require_open(self) -> None:
        if self._is_closed:
            raise ClusterError(f"the index at {self._storage} is closed")

    def preload_shards(self, shards: Sequence[Shard]) -> None:
        """Start loading each shard on all of its replicas, without blocking."""
        for shard in shards:
            for replica in self._get_replicas(shard):
                replica.actor.load.remote(shard)

    def call_shards(
        self, shards: Sequence[Shard], method: Callable[..., Any], *args: Any, partial: bool = False
    ) -> dict[int, Any]:
        """Call the `ShardServer` `method` on each shard, and return the results by shard number.

        They are in the order of `shards`. With `partial`, all but one may be missing.
        """
        ray, offset = self._ray, next(self._round_robin) % self._replica_count
        # Ray would store a large argument again for each actor.
        shared = [ray.put(x) if getattr(x, "nbytes", 0) > INLINE_BYTES else x for x in args]
        name = method.__name__

        def start_request(shard: Shard) -> _ShardRequest:
            replicas = self._get_replicas(shard)
            order = replicas[offset:] + replicas[:offset]
            return _ShardRequest(order, lambda actor: getattr(actor, name).remote(shard, *shared))

        with runtime.translate_errors(ray):
            results = self._gather_responses({s.number: start_request(s) for s in shards})
        missing = [shard for shard in shards if shard.number not in results]
        if missing and not (partial and results):
            names = ", ".join(f"shard {shard.number} ({shard.file})" for shard in missing)
            raise ShardUnavailableError(
                f"no response from {names} of {self._storage} in timeout={self.timeout:g} s: "
                "its actors keep crashing, or no node has the resources to run one",
                tuple(shard.number for shard in missing),
            )
        return {s.number: results[s.number] for s in shards if s.number in results}

    def _gather_responses(self, requests: dict[int, _ShardRequest]) -> dict[int, Any]:
        ray, results, timeout = self._ray, {}, _HEDGE_DELAY_SECONDS
        while requests:
            shard_numbers = {ref: n for n, request in requests.items() for ref in request.in_flight}
            start_time, refs = time.monotonic(), list(shard_numbers)
            try:  # all shards usually respond, and one `get` for all of them is fastest
                ready = dict(zip(refs, ray.get(refs, timeout=timeout), strict=True))
            except (ray.exceptions.GetTimeoutError, *self._retryable_errors):
                ready = {}
                for ref in ray.wait(refs, num_returns=len(refs), timeout=0)[0]:
                    try:
                        ready[ref] = ray.get(ref)
                    except self._retryable_errors:
                        requests[shard_numbers[ref]].record_failure(ref)
            for ref, result in ready.items():
                if request := requests.pop(shard_numbers[ref], None):
                    results[shard_numbers[ref]] = result
                    request.in_flight[ref].record_response()
            if requests:
                self.require_open()
                requests = {n: r for n, r in requests.items() if r.poll(self.timeout)}
                timeout = _POLL_SECONDS
                time.sleep(max(start_time + _POLL_SECONDS / 5 - time.monotonic(), 0))
        return results

    def _get_replicas(self, shard: Shard) -> list[_Replica]:
        with self._lock:
            self.require_open()
            if shard.number not in self._replicas:
                # An actor reserves memory, to fit its node, but no core, so as to block no task.
                resources = {"num_cpus": 0, "memory": 0 if self._mmap else shard.memory_bytes}
                options = {**resources, "scheduling_strategy": "SPREAD", "max_restarts": -1}
                start = self._actor_class.options(**options | self._actor_options).remote
                self._replicas[shard.number] = [
                    _Replica(self._ray, start(self._storage, self._mmap, self._audit))
                    for _ in range(self._replica_count)
                ]
            return self._replicas[shard.number]
