"""Sends each request to a replica, from prefill to decode, and on again when its replica fails.

It remembers each request's tokens, so any replica can take it up. It has no clock and never waits.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from hocket.actors.routing.affinity import Endpoint, choose
from hocket.runtime.errors import EngineError, FatalRequestError, InvalidRequestError
from hocket.runtime.messages import (
    Abort,
    Arrived,
    CancelMove,
    Move,
    Output,
    Refusal,
    Request,
    Reserved,
    Started,
)

# A request gets a strike when its replica fails, and loses them all after a few more tokens.
# With 2 it shares a replica with few other suspects, and with 3 it is the only one there.
# With 4, its last try, nothing joins it: a newcomer's fault would be taken for its own.
_CLEARING_TOKENS = 4
_MAX_SUSPICION = 16
_SUSPICION = (0, 0, 1, _MAX_SUSPICION, _MAX_SUSPICION + 1)  # by strikes; one more fails it
_MAX_FAILURES_IN_A_ROW = 12  # without any progress: the fault is not one request's


@dataclass(frozen=True)
class Withdraw:
    """Takes a request off its replica, until a `Resubmit` or an `Abort`."""

    id: int


@dataclass(frozen=True)
class Resubmit:
    """It keeps its strikes, or frequent updates would let it fail replicas for ever."""

    earlier_id: int
    request: Request


RouterCommand = Request | Abort | Withdraw | Resubmit


class Listener(Protocol):
    def deliver(self, outputs: list[Output]) -> None: ...

    def started(self, report: Started) -> None: ...

    def reject(self, request_id: int, error: Exception) -> None: ...


@dataclass(slots=True)
class _Route:
    request: Request
    generated: list[int] = field(default_factory=list)
    endpoint: Endpoint | None = None  # where its next token will come from
    source: Endpoint | None = None  # where its KV waits to be moved
    link: tuple[Endpoint, int] | None = None  # over which its KV is moving
    strikes: int = 0
    cleared_at: int = 0

    @property
    def prompt_id(self) -> int:
        """The same for all choices of one prompt, which share its list of tokens."""
        return id(self.request.prompt)


class RequestRouter:
    listener: Listener

    def __init__(self, resumable: bool, link_broke: Callable[[Endpoint, Endpoint], None]) -> None:
        """Unless `resumable`, a request that has had a token cannot go on elsewhere."""
        self._resumable = resumable
        self._link_broke = link_broke
        self.endpoints: list[Endpoint] = []
        self._routes: dict[int, _Route] = {}
        self._pending: dict[int, _Route] = {}  # with no replica to go to just now
        self._withdrawn: dict[int, _Route] = {}
        self._failures_in_a_row = 0
        self.unavailable: EngineError | None = None
        self.handoffs = 0
        self.migrations = 0

    def __len__(self) -> int:
        return len(self._routes) + len(self._withdrawn)

    @property
    def waiting(self) -> int:
        return len(self._pending) + len(self._withdrawn)

    def send(self, command: RouterCommand) -> None:
        match command:
            case Request():
                self._add(_Route(command, command.generated.copy()))
            case Resubmit(earlier_id, request):
                route = _Route(request, request.generated.copy())
                if earlier := self._withdrawn.pop(earlier_id, None):
                    route.strikes = earlier.strikes
                    route.cleared_at = earlier.cleared_at
                self._add(route)
            case Withdraw(request_id) if request_id in self._routes:
                self._withdrawn[request_id] = self._routes[request_id]
                self._erase(self._routes[request_id], abort=True)
            case Abort(request_id) if request_id in self._routes:
                self._erase(self._routes[request_id], abort=True)
            case Abort(request_id):
                self._withdrawn.pop(request_id, None)

    def _add(self, route: _Route) -> None:
        self._routes[route.request.id] = route
        self._dispatch(route)

    def attach(self, endpoint: Endpoint) -> None:
        self.endpoints.append(endpoint)
        if endpoint.role != "prefill":
            self.unavailable = None
        self.dispatch_pending()

    def detach(self, endpoint: Endpoint, cause: BaseException) -> None:
        """The replica is gone. Nothing more may be received from it."""
        self.endpoints.remove(endpoint)
        for other in self.endpoints:
            other.links.pop(endpoint, None)
        lost = [self._routes[request_id] for request_id in sorted(endpoint.requests)]
        if lost and not self._is_repeat(lost):
            self._failures_in_a_row += 1
        for route in lost:
            if route.source is endpoint:
                route.source = None
                if route.endpoint:
                    route.endpoint.channel.send(CancelMove(route.request.id))
                continue
            route.endpoint = None
            route.link = None
            if route.strikes < len(_SUSPICION) - 1 or not endpoint.may_run_aborted:
                route.strikes += 1
            route.cleared_at = len(route.generated) + _CLEARING_TOKENS
            self._pending[route.request.id] = route
            if route.strikes == len(_SUSPICION):
                self._failures_in_a_row = 0  # The failures' cause is found.
                reason = f"the request keeps failing its replica: {cause}"
                self._fail(route, reason, FatalRequestError)
            elif route.generated and not self._resumable:
                self._fail(route, str(cause))
            else:
                self.migrations += 1
        self._queue_siblings_behind(lost)
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            self._fail_pending(f"every replica fails at its first work: {cause}")
        self.dispatch_pending()

    def _is_repeat(self, lost: list[_Route]) -> bool:
        """Whether another choice of one of these prompts has failed more often already."""
        most: Counter[int] = Counter()
        for route in self._routes.values():
            most[route.prompt_id] = max(most[route.prompt_id], route.strikes)
        return any(route.strikes < most[route.prompt_id] for route in lost)

    def _queue_siblings_behind(self, lost: list[_Route]) -> None:
        """One choice is tried to its last strike, or else each would take its own replicas."""
        prompt_ids = {route.prompt_id for route in lost}
        siblings = [route for route in self._pending.values() if route.prompt_id in prompt_ids]
        for route in sorted(siblings, key=lambda route: -route.strikes):
            self._pending[route.request.id] = self._pending.pop(route.request.id)

    def give_up(self, error: EngineError) -> None:
        """No replica can be started. Requests fail until one is attached."""
        self.unavailable = error
        self._fail_pending(str(error))

    def receive(
        self, endpoint: Endpoint, report: list[Output] | Reserved | Arrived | Refusal | Started
    ) -> None:
        if isinstance(report, list):
            self._take_outputs(endpoint, report)
            return
        if isinstance(report, Started):
            self.listener.started(report)
            return
        route = self._routes.get(report.id)
        if route is None or route.endpoint is not endpoint:
            return
        if isinstance(report, Refusal):
            self._erase(route, abort=False)
            kind = InvalidRequestError if report.invalid else FatalRequestError
            self.listener.reject(report.id, kind(report.message))
        elif isinstance(report, Reserved):
            self._move(route, endpoint, report.first_page)
        elif route.link:
            source, link = route.link
            route.link = None
            if report.whole:
                self.handoffs += 1
            elif endpoint.links.get(source) == link:
                self._link_broke(source, endpoint)

    def _take_outputs(self, endpoint: Endpoint, outputs: list[Output]) -> None:
        live = []
        for output in outputs:
            route = self._routes.get(output.id)
            if route is None or route.endpoint is not endpoint:
                continue
            live.append(output)
            if output.finish_reason or output.token is None:
                self._erase(route, abort=False)
                continue
            route.generated.append(output.token)
            if route.strikes and len(route.generated) >= route.cleared_at:
                endpoint.suspicion -= _SUSPICION[route.strikes]
                route.strikes = 0
                self._failures_in_a_row = 0
                self.dispatch_pending()
            if endpoint.role == "prefill":
                endpoint.suspicion -= _SUSPICION[route.strikes]
                route.endpoint = None
                route.source = endpoint
                self._dispatch(route)
                self.dispatch_pending()
        if live:  # Signs of life come even before the engine has started, and has a listener.
            endpoint.may_run_aborted = False
            self.listener.deliver(live)

    def _dispatch(self, route: _Route) -> None:
        """With no prefill replica at hand, a decode replica computes the prompt itself."""
        if self.unavailable:
            self._fail(route, str(self.unavailable))
            return
        request = route.request
        weight = _SUSPICION[route.strikes]
        tolerated = max(0, _MAX_SUSPICION - weight)
        able = [
            each for each in self.endpoints if not each.draining and each.suspicion <= tolerated
        ]
        prefills = [] if route.source else [each for each in able if each.role == "prefill"]
        choices = prefills or [each for each in able if each.role != "prefill"]
        if not choices:
            self._pending[request.id] = route
            return
        self._pending.pop(request.id, None)
        rank = choose(choices, request)
        endpoint = route.endpoint = rank.endpoint
        endpoint.add(request.id, rank)
        endpoint.suspicion += weight
        if route.source not in endpoint.links:
            self._release_source(route)
        placed = replace(
            request,
            generated=route.generated,
            incoming=route.source is not None,
            attention_rank=rank.number,
        )
        endpoint.channel.send(placed)

    def dispatch_pending(self) -> None:
        """By priority, since the first to arrive start before a scheduler has seen the rest."""
        for route in sorted(self._pending.values(), key=lambda route: route.request.priority):
            self._dispatch(route)

    def _move(self, route: _Route, endpoint: Endpoint, first_page: int) -> None:
        """Both sides hear of moves in one order, which is the order of their collectives."""
        source = route.source
        request_id = route.request.id
        if source is None:
            return  # It has died, and the endpoint has been told.
        if source not in endpoint.links:
            self._release_source(route)
            endpoint.channel.send(CancelMove(request_id))
            return
        link = endpoint.links[source]
        route.source = None
        route.link = (source, link)
        for side, other in (source, endpoint), (endpoint, source):
            side.channel.send(Move(request_id, link, first_page, other.requests[request_id].number))
        source.remove(request_id)

    def _release_source(self, route: _Route) -> None:
        if route.source:
            route.source.remove(route.request.id)
            route.source.channel.send(Abort(route.request.id))
            route.source = None

    def _erase(self, route: _Route, abort: bool) -> None:
        request_id = route.request.id
        del self._routes[request_id]
        self._pending.pop(request_id, None)
        self._release_source(route)
        if not abort:
            self._failures_in_a_row = 0
        if route.endpoint:
            route.endpoint.remove(request_id)
            route.endpoint.suspicion -= _SUSPICION[route.strikes]
            if abort:
                route.endpoint.channel.send(Abort(request_id))
                route.endpoint.may_run_aborted = True
            if _SUSPICION[route.strikes]:
                self.dispatch_pending()

    def _fail(self, route: _Route, reason: str, kind: type[EngineError] = EngineError) -> None:
        self._erase(route, abort=True)
        self.listener.reject(route.request.id, kind(reason))

    def _fail_pending(self, reason: str) -> None:
        for route in list(self._pending.values()):
            self._fail(route, reason)
