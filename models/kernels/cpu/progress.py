"""A flag that kernels raise as they finish pieces of work, for another thread to see.

One call of a kernel can outlast any time-out: a long prompt's attention does, on a busy host.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import types
from numba.extending import intrinsic

# Compiled code finds the flag by name, since an address would not survive in the cache on disk.
_SYMBOL = "hocket_kernel_progress"
_flag = np.zeros(1, np.int32)
binding.add_symbol(_SYMBOL, _flag.ctypes.data)


@intrinsic
def mark_progress(_: Any) -> Any:
    """For compiled code. It writes only a lowered flag, so threads keep sharing its cache line."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        flag = context.get_c_value(builder, word, _SYMBOL)
        lowered = builder.icmp_unsigned("==", builder.load_atomic(flag, "monotonic", 4), word(0))
        with builder.if_then(lowered, likely=False):
            builder.store_atomic(word(1), flag, "monotonic", 4)
        return context.get_dummy_value()

    return types.none(), emit


def take_progress() -> bool:
    """Whether any kernel of this process has marked progress since the last call."""
    raised = bool(_flag[0])
    _flag[0] = 0
    return raised
