"""The disk cache of compiled kernels, which never yields stale or corrupt code.

Numba's cache watches only a kernel's file, and keeps an index apart from data files whose names
it reuses. Here an entry is one file. Its name is a digest of the sources and the target, and it
starts with a checksum of that name and its payload. Any mismatch is a cache miss. Without an entry
for its own processor, a process takes one that `leveret compile --portable` made for its lowering.
"""

import contextlib
import logging
import pickle
import re
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import config
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from leveret.kernels.simd.target import find_portable_target

_IMPORT = re.compile(rb"\nfrom (leveret[\w.]*) import (\([^)]*|.*)")
_CHECKSUM_BYTES = 16
_STALE_SECONDS = 86_400  # until then, a process of the previous version may still load its entry


@cache
def _scan_module(name: str) -> tuple[bytes, list[str]]:
    """Return the digest of a loaded module's source, and the Leveret modules that it imports."""
    module: Any = sys.modules[name]
    source = module.__loader__.get_data(module.__file__)
    imported = []
    for package, members in _IMPORT.findall(source):
        imported.append(package.decode())
        imported += [f"{package.decode()}.{m}" for m in re.findall(r"\w+", members.decode())]
    return xxh3_128_digest(source), [name for name in imported if name in sys.modules]


def list_dependencies(module_name: str) -> list[str]:
    """Return a loaded module and every Leveret module that it imports, directly or not."""
    names = {module_name}
    pending = [module_name]
    while pending:
        new_names = set(_scan_module(pending.pop())[1]) - names
        names |= new_names
        pending += new_names
    return sorted(names)


@cache
def compute_fingerprint(module_name: str) -> str | None:
    """Return a digest of every source that a module's kernels can use, or None if one is missing.

    Call it while the module is imported. Later, an upgrade may have replaced the files.
    """
    try:
        digests = [_scan_module(name)[0] for name in list_dependencies(module_name)]
    except OSError:
        return None
    return xxh3_64_hexdigest(b"".join(digests))


@cache
def log_compilation(advice: str) -> None:
    logging.getLogger("leveret").warning("leveret: compiling for this processor; %s", advice)


class KernelCache(FunctionCache):
    """The cache of one kernel. The constructor raises RuntimeError if no directory is writable."""

    def __init__(self, function: Callable[..., Any], fingerprint: str) -> None:
        super().__init__(function)
        self._stem = f"{Path(function.__code__.co_filename).stem}.{function.__name__}"
        self._fingerprint, self.is_stored = fingerprint, False

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all its library support, which doubles start-up time.
        triple, *own_target = context.codegen().magic_tuple()
        for target in filter(None, (own_target, find_portable_target())):
            with contextlib.suppress(OSError):
                data = (path := self._get_path((triple, *target))).read_bytes()
                checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
                if checksum == _compute_checksum(path, payload):
                    self.is_stored = True
                    return self._impl.rebuild(context, pickle.loads(payload))
        log_compilation("later runs reuse the result")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        path = self._get_path(result.codegen.magic_tuple())
        payload = dumps(self._impl.reduce(result))
        with contextlib.suppress(OSError):  # a full disk only costs a compilation next time
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_compute_checksum(path, payload) + payload)
            self.is_stored = True
            for entry in path.parent.glob(f"{self._stem}-*.nb[ic]"):
                age = time.time() - entry.stat().st_mtime
                if self._fingerprint not in entry.name and age > _STALE_SECONDS:
                    entry.unlink()

    def _get_path(self, machine: tuple[str, ...]) -> Path:
        versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__
        options = config.BOUNDSCHECK, config.OPT, config.ENABLE_AVX
        target = xxh3_64_hexdigest(repr((versions, options, machine)).encode())
        return Path(self.cache_path, f"{self._stem}-{self._fingerprint}-{target}.nbc")


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return xxh3_128_digest(path.name.encode() + payload)
