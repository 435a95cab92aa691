"""The steps that run one text through a shard with no scheduler, in pools made for it alone."""

from collections.abc import Iterator

from hocket.models.caches import pages_for
from hocket.runtime.cache.groups import PADDING_BLOCK, CacheGroup
from hocket.runtime.messages import Admission, Sampling, Step

_SLOT = 0


class Passage:
    def __init__(self, groups: tuple[CacheGroup, ...], text: list[int], step_tokens: int) -> None:
        self._text = text
        self._step_tokens = step_tokens
        self.blocks = [group.ring or pages_for(len(text)) for group in groups]
        self._entries = [
            (group, index) for group, count in enumerate(self.blocks) for index in range(count)
        ]

    def steps(self) -> Iterator[Step]:
        length = len(self._text)
        for start in range(0, length, self._step_tokens):
            step = Step(-1, slots=[_SLOT], counts=[min(self._step_tokens, length - start)])
            if not start:
                step.admissions.append(Admission(_SLOT, self._text, 0, length, Sampling()))
                step.pages = [(group, _SLOT, index, index + 1) for group, index in self._entries]
            yield step

    def no_pages(self) -> list[tuple[int, int, int, int]]:
        """What leaves the tables as they were."""
        return [(group, _SLOT, index, PADDING_BLOCK) for group, index in self._entries]
