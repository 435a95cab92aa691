"""Chooses a replica's attention rank by its load, and by the prefixes that it has been sent."""

from collections import OrderedDict
from dataclasses import dataclass, field

from hocket.actors.channel import Channel
from hocket.models.caches import PAGE_SIZE
from hocket.runtime.cache.tree import Scope
from hocket.runtime.config import Role
from hocket.runtime.messages import Report, Request

_SLACK = 4  # requests by which a rank may always be busier than the idlest, for a hit


@dataclass(eq=False)
class AttentionRank:
    """What takes a request: it has its own sequences, and its own prefix cache."""

    endpoint: "Endpoint"
    number: int
    pages: int  # how many its prefix cache can hold
    requests: set[int] = field(default_factory=set)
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


class Endpoint:
    """A serving replica, as the router knows it."""

    def __init__(self, role: Role, channel: Channel[Report], pages: int, ranks: int = 1) -> None:
        self.role = role
        self.channel = channel
        self.ranks = [AttentionRank(self, number, pages) for number in range(ranks)]
        self.requests: dict[int, AttentionRank] = {}
        self.links: dict[Endpoint, int] = {}  # over which KV can come to it
        self.draining = False
        self.suspicion = 0  # the weight of its requests that have seen a replica fail
        # No output has come since an abort. A failure now may be the aborted request's fault.
        self.may_run_aborted = False

    def add(self, request_id: int, rank: AttentionRank) -> None:
        self.requests[request_id] = rank
        rank.requests.add(request_id)

    def remove(self, request_id: int) -> None:
        self.requests.pop(request_id).requests.remove(request_id)


def choose(endpoints: list[Endpoint], request: Request) -> AttentionRank:
    """The longest hit among those that are not much busier than the idlest, then the least load."""
    ranks = [rank for endpoint in endpoints for rank in endpoint.ranks]
    if len(ranks) == 1:
        return ranks[0]
    hashes = _page_hashes(request)
    least_load = min(len(rank.requests) for rank in ranks)
    most_load = least_load + max(_SLACK, least_load // 2)

    def score(rank: AttentionRank) -> tuple[int, int, int, int]:
        hit = rank.hit(hashes)
        load = len(rank.requests)
        # Every chat shares a few opening tokens. They must not draw all chats to one rank.
        if load > most_load or 4 * hit < len(hashes):
            hit = 0
        return hit, -load, -len(rank.endpoint.requests), -rank.sent

    best = max(ranks, key=score)
    best.remember(hashes)
    best.sent += 1
    return best


def _page_hashes(request: Request) -> list[int]:
    """For each full page of the prompt, a hash of it and of all before it."""
    hashes = []
    prefix_hash = hash(request.cache_salt)
    inputs = Scope.of(request).inputs
    for page, end in enumerate(range(PAGE_SIZE, len(request.prompt), PAGE_SIZE)):
        prefix_hash = hash((prefix_hash, inputs.get(page), *request.prompt[end - PAGE_SIZE : end]))
        hashes.append(prefix_hash)
    return hashes
