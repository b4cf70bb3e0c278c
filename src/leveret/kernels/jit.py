"""The compilation decorators: `kernel` is called from Python, `inline` and `routine` by kernels.

A function's annotations are its only signature. It is compiled on first use, runs without the
GIL, allocates nothing and checks no bounds.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numpy import float32

from leveret.kernels.cache import KernelCache, compute_fingerprint, log_compilation
from leveret.kernels.simd.spans import DTYPES
from leveret.kernels.simd.structs import check_argument, to_numba_type
from leveret.kernels.threads import call_interruptibly

_OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_OPTIONS |= {"no_rewrites": True}

if hasattr(os, "register_at_fork"):  # a child forked during a compilation could never compile
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@atexit.register
def _wait_for_compiler() -> None:
    """Let a compilation that outlived Ctrl-C end before the interpreter destroys LLVM."""
    with global_compiler_lock:
        pass


def _list_parameter_types(function: Callable[..., Any]) -> list[Any]:
    return [hint for name, hint in function.__annotations__.items() if name != "return"]


class _Dispatcher(CPUDispatcher):
    """A dispatcher with one signature, to which a calling kernel's arguments are converted."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(function, targetoptions=_OPTIONS | options)
        self.parameter_types = _list_parameter_types(function)

    def compile_once(self) -> Any:
        with global_compiler_lock:
            if not self.overloads:
                self.compile(tuple(map(to_numba_type, self.parameter_types)))
                self.disable_compile()
            return next(iter(self.overloads.values())).entry_point

    def get_call_template(self, args: Any, keywords: Any) -> Any:
        self.compile_once()
        return super().get_call_template(args, keywords)


class Kernel[**P, R]:
    """A compiled function whose arguments are checked against its annotations."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._source, self.__doc__ = function, function.__doc__
        self._fingerprint = compute_fingerprint(function.__module__)
        self.parameter_types = _list_parameter_types(function)
        self._entry: Callable[..., R] | None = None
        self.address = 0  # of the machine code, once `entry` has been read

    @property
    def entry(self) -> Callable[..., R]:
        """Return the compiled function, which checks no arguments. The first access compiles it."""
        if self._entry is not None:
            return self._entry
        # Ctrl-C inside Numba or LLVM would leak their locks, so they run off the main thread.
        if global_compiler_lock.is_locked():  # by this thread, so another one would deadlock
            return self._compile()
        return call_interruptibly(self._compile)

    def compile(self) -> None:
        """Compile the function, or load it from the cache, unless that has been done."""
        _ = self.entry

    @property
    def is_cached(self) -> bool:
        """Return True if the compiled function was loaded from the disk cache or written to it."""
        return self._entry is not None and getattr(self._dispatcher._cache, "is_stored", False)

    def _compile(self) -> Callable[..., R]:
        with global_compiler_lock:
            if self._entry is None:
                self._dispatcher = self._create_dispatcher()  # which owns the machine code
                # A kernel cannot run as Python, and Numba's overloads obey this setting.
                is_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
                try:
                    entry = self._dispatcher.compile_once()
                finally:
                    config.DISABLE_JIT = is_disabled
                (result,) = self._dispatcher.overloads.values()
                self.address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
                self._entry = entry
            return self._entry

    def _create_dispatcher(self) -> _Dispatcher:
        dispatcher = _Dispatcher(self._source, nogil=True)
        if self._fingerprint is None:
            log_compilation("install the package with its source files to keep the result")
            return dispatcher
        try:
            dispatcher._cache = KernelCache(self._source, self._fingerprint)
        except RuntimeError:
            log_compilation("set NUMBA_CACHE_DIR to a writable directory to keep the result")
        return dispatcher

    def __call__(self, *args: P.args, **keywords: P.kwargs) -> R:
        return (self._entry or self.entry)(*map(check_argument, self.parameter_types, args))

    def bind(self, *args: Any) -> "BoundKernel[R]":
        """Return the kernel with `args` checked once and fixed. Later arguments are unchecked."""
        call = BoundKernel(self.entry, *map(check_argument, self.parameter_types, args))
        call.kernel, call.original_args = self, args
        return call

    @property
    def can_fail(self) -> bool:
        """Return True if the kernel returns a bool, where False stops a chain."""
        return self._source.__annotations__["return"] is bool


class BoundKernel[R](partial[R]):
    """A kernel with fixed arguments."""

    kernel: Kernel[..., R]
    original_args: tuple[Any, ...]  # keeps alive the structs whose addresses are in `args`

    def to_words(self) -> list[int] | None:
        """Return the arguments as machine words, or None if one is a float."""
        words = []
        for annotation, value in zip(self.kernel.parameter_types, self.args, strict=True):
            if annotation in (float, float32):
                return None
            words += [value.ctypes.data, value.size] if annotation in DTYPES else [value]
        return words


def bind_arguments[R](call: Callable[..., R], *args: Any) -> Callable[[], R]:
    """Return `partial(call, *args)`, as a `BoundKernel` if `call` is one."""
    if isinstance(call, BoundKernel):
        return call.kernel.bind(*call.original_args, *args)
    return partial(call, *args)


def kernel[**P, R](function: Callable[P, R]) -> Kernel[P, R]:
    """Compile `function` for callers in Python, with a disk cache."""
    return Kernel(function)


def list_kernels(module_names: Iterable[str]) -> list[Kernel[..., Any]]:
    """Return the distinct kernels among the globals of some loaded modules."""
    values = (value for name in module_names for value in vars(sys.modules[name]).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, Kernel)))


def routine[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` for calls from kernels, where it is too large to inline."""
    return cast(Callable[P, R], _Dispatcher(function, no_cpython_wrapper=True))


def inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` to be inlined into the kernels that call it."""
    return cast(Callable[P, R], _Dispatcher(function, forceinline=True, no_cpython_wrapper=True))
