"""Call a kernel or a C function by its address, which is then not part of the compiled caller."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from leveret.kernels.simd.emit import I1, I32, I64, primitive
from leveret.kernels.simd.spans import Span, get_pointer

MAX_ARG_WORDS = 16  # every call passes this many; a kernel that needs more is called from Python


@primitive
def call_compiled(typing: Any, address: Any, args_type: Span) -> Any:
    """Call the kernel at `address` with a span of argument words, and return its boolean result.

    The kernel takes only integers, structs and spans. Unused words are harmless, because the caller
    cleans the stack in every supported calling convention.
    """

    def emit(context: Any, builder: Any, address: Any, args: Any) -> Any:
        locate = partial(get_pointer, context, builder, args_type, args)
        words = [builder.load(locate(I64(i), I64)) for i in range(MAX_ARG_WORDS)]
        # Numba passes pointers to the result and to the exception before the arguments.
        outputs = [cgutils.alloca_once_value(builder, I64(0)) for _ in range(2)]
        signature = ir.FunctionType(I32, [value.type for value in outputs + words])
        builder.call(builder.inttoptr(address, signature.as_pointer()), outputs + words)
        return builder.trunc(builder.load(outputs[0]), I1)

    return types.boolean, emit


@primitive
def call_native(typing: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function at `address` with three integers or pointers, and ignore its result."""

    def emit(context: Any, builder: Any, address: Any, *words: Any) -> None:
        signature = ir.FunctionType(I32, [I64] * len(words))
        builder.call(builder.inttoptr(address, signature.as_pointer()), words)

    return types.void, emit
