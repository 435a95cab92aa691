"""Chooses a replica by its load, and by the prefixes that it has been sent."""

from collections import OrderedDict
from dataclasses import dataclass, field

from hocket.actors.channel import Channel
from hocket.models.caches import PAGE_SIZE
from hocket.runtime.config import Role
from hocket.runtime.messages import Report, Request

_SLACK = 4  # requests by which a replica may always be busier than the idlest, for a hit


@dataclass(eq=False)
class Endpoint:
    """A serving replica, as the router knows it."""

    role: Role
    channel: Channel[Report]
    pages: int  # how many its prefix cache can hold
    requests: set[int] = field(default_factory=set)
    links: dict["Endpoint", int] = field(default_factory=dict)  # over which KV can come to it
    draining: bool = False
    suspicion: int = 0  # the weight of its requests that have seen a replica fail
    sent: int = 0
    # A guess at its cache: hashes of the prompt pages that it was sent, oldest first.
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def hit(self, hashes: list[int]) -> int:
        return next((i for i, page in enumerate(hashes) if page not in self.prefixes), len(hashes))

    def remember(self, hashes: list[int]) -> None:
        for page in reversed(hashes):
            self.prefixes[page] = None
            self.prefixes.move_to_end(page)
        while len(self.prefixes) > self.pages:
            self.prefixes.popitem(last=False)


def choose(endpoints: list[Endpoint], request: Request) -> Endpoint:
    """The longest hit among those that are not much busier than the idlest, then the least load."""
    if len(endpoints) == 1:
        return endpoints[0]
    hashes = _page_hashes(request)
    least_load = min(len(endpoint.requests) for endpoint in endpoints)
    most_load = least_load + max(_SLACK, least_load // 2)

    def score(endpoint: Endpoint) -> tuple[int, int, int]:
        hit = endpoint.hit(hashes)
        load = len(endpoint.requests)
        # Every chat shares a few opening tokens. They must not draw all chats to one replica.
        if load > most_load or 4 * hit < len(hashes):
            hit = 0
        return hit, -load, -endpoint.sent

    best = max(endpoints, key=score)
    best.remember(hashes)
    best.sent += 1
    return best


def _page_hashes(request: Request) -> list[int]:
    """For each full page of the prompt, a hash of it and of all before it."""
    hashes = []
    prefix_hash = hash(request.cache_salt)
    for end in range(PAGE_SIZE, len(request.prompt), PAGE_SIZE):
        prefix_hash = hash((prefix_hash, *request.prompt[end - PAGE_SIZE : end]))
        hashes.append(prefix_hash)
    return hashes
