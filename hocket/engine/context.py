"""What all the sequences of one caller's request share, and what became of them."""

import random
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

_GROUPS = random.Random()  # The program's own generator may be seeded alike in every call.


@dataclass(slots=True)
class RequestContext:
    group: int = field(default_factory=partial(_GROUPS.getrandbits, 63))
    fingerprint: str | None = None  # if set, it runs on no other
    began: float = field(default_factory=time.monotonic)
    # Since `began`, for its first sequence.
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    # Over the sequences that have ended.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: Counter[str] = field(default_factory=Counter)
