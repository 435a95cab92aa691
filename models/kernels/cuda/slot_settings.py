"""How Triton kernels read a row's `SlotSettings`."""

import triton
import triton.language as tl

from hocket.models.kernels.sampling import SlotSettings

_WIDTH = tl.constexpr(len(SlotSettings._fields))


def _column(name: str) -> tl.constexpr:
    return tl.constexpr(SlotSettings._fields.index(name))


KEY0 = _column("key0")
KEY1 = _column("key1")
NOISY = _column("noisy")
TEMPERATURE = _column("temperature")
TOP_K = _column("top_k")
TOP_P = _column("top_p")
LOG_MIN_P = _column("log_min_p")
PRESENCE = _column("presence")
FREQUENCY = _column("frequency")
REPETITION = _column("repetition")
OWN_START = _column("own_start")
PROMPT_LEN = _column("prompt_len")


@triton.jit
def settings_of(settings: tl.tensor, slots: tl.tensor, row: tl.tensor) -> tl.tensor:
    return settings + tl.load(slots + row) * _WIDTH


@triton.jit
def real(own: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(own + COLUMN).to(tl.float32)


@triton.jit
def whole(own: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(own + COLUMN).to(tl.int64)
