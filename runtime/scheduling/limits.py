"""What a scheduler is told of its replica."""

from dataclasses import dataclass, field

from hocket.runtime.cache.groups import FULL, CacheGroup
from hocket.runtime.cache.sizes import PoolSizes
from hocket.runtime.scheduling.speculation import DraftPolicy
from hocket.runtime.scheduling.split import SplitPolicy


@dataclass(frozen=True, kw_only=True)
class Limits:
    """No request may be longer than `pools.pages` hold, so the oldest one can always finish."""

    pools: PoolSizes
    groups: tuple[CacheGroup, ...] = (FULL,)
    step_tokens: int
    steps_in_flight: int = 2
    split: SplitPolicy = field(default_factory=SplitPolicy)
    drafts: DraftPolicy | None = None
    stages: int = 1
    attention_ranks: int = 1  # all else holds for each of them
    max_loras: int = 0  # adapters in one step
    prefix_caching: bool = True
    image_rows: int = 0  # that the shards keep encoded
    sparse_replies: bool = False
    prefill_only: bool = False  # after one token, a sequence waits for its KV to be moved
