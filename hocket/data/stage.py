"""The actor of a stage. Ray Data calls it on several threads, with a batch on each."""

import threading
import weakref
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa
import ray

from hocket.actors.hosts.ray_internals import is_driver
from hocket.background import Background
from hocket.data.ray_internals import actor_context
from hocket.data.recipe import Recipe
from hocket.data.runner import running
from hocket.data.seeds import row_seeds
from hocket.data.tasks import Request
from hocket.runtime.config import EngineConfig

T = TypeVar("T")

_CLOSING_SECONDS = 20
_WATCH_SECONDS = 0.5


class HocketStage:
    """It blocks, since Ray Data would stall an async one's loop whenever its reader is slow."""

    def __init__(self, config: EngineConfig, recipe: Recipe) -> None:
        self._seed = config.seed
        self._recipe = recipe
        self._columns = recipe.columns()
        self._one_at_a_time = threading.Lock()  # The user's functions need not be thread-safe.
        self._background = Background(running(config, recipe.task, owns_process=_in_worker()))
        # The engine must end before Ray's worker does. The stage itself may outlast that worker,
        # since the traceback of any row's error holds it.
        owner = actor_context() or self
        self._close = weakref.finalize(owner, self._background.close, _CLOSING_SECONDS)

    def __call__(self, batch: pa.Table) -> pa.Table:
        with self._one_at_a_time:
            prepared = self._recipe.prepare(batch)
        requests = [each.request for each in prepared]
        if self._seed is not None:
            requests = [
                replace(request, seed=seed) if isinstance(request, Request) else request
                for request, seed in zip(requests, row_seeds(self._seed, batch), strict=True)
            ]
        work = self._background.submit(self._background.value.run(requests))
        outcomes = _unless_cancelled(work)
        with self._one_at_a_time:
            results = [
                self._recipe.finish(each, outcome, self._columns)
                for each, outcome in zip(prepared, outcomes, strict=True)
            ]
            return self._columns.append(batch, results)


def _unless_cancelled(work: Future[T]) -> T:
    """Ray only flags a cancelled call, and keeps the actor and its devices while one is open."""
    while not wait([work], _WATCH_SECONDS).done:
        if _is_cancelled():
            work.cancel()
            break
    return work.result()


def _is_cancelled() -> bool:
    """Ray refuses the question outside a worker."""
    return _in_worker() and ray.get_runtime_context().is_canceled()


def _in_worker() -> bool:
    return ray.is_initialized() and not is_driver()
