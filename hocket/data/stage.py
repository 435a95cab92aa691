"""The actor of a stage. Ray Data calls it on several threads, with a batch on each."""

import threading
import weakref

import pyarrow as pa

from hocket.data.background import Background
from hocket.data.recipe import Recipe
from hocket.data.runner import running
from hocket.runtime.config import EngineConfig

_CLOSING_SECONDS = 20


class HocketStage:
    """It blocks, since Ray Data would stall an async one's loop whenever its reader is slow."""

    def __init__(self, config: EngineConfig, recipe: Recipe) -> None:
        self._recipe = recipe
        self._columns = recipe.columns()
        self._one_at_a_time = threading.Lock()  # The user's functions need not be thread-safe.
        self._background = Background(running(config, recipe.task))
        # Ray Data drops the stage when its actor ends in good order.
        weakref.finalize(self, self._background.close, _CLOSING_SECONDS)

    def __call__(self, batch: pa.Table) -> pa.Table:
        with self._one_at_a_time:
            prepared = self._recipe.prepare(batch)
        runner = self._background.value
        outcomes = self._background.run(runner.run([each.request for each in prepared]))
        with self._one_at_a_time:
            results = [
                self._recipe.finish(each, outcome, self._columns)
                for each, outcome in zip(prepared, outcomes, strict=True)
            ]
            return self._columns.append(batch, results)
