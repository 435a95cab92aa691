"""`LLM`: an `Engine` for code that blocks, in a script, a notebook or any number of threads."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import partial, wraps
from numbers import Integral
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from hocket.background import Background
from hocket.bulk import Progress
from hocket.chat.tools import ChatArguments
from hocket.engine import Engine
from hocket.engine.streams import PauseMode
from hocket.engine.updates import Source
from hocket.params import AnyPrompt, ManyParams, Messages, is_conversation
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import InvalidRequestError

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Engine, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["LLM", P], T]:
    @wraps(method)
    def call(self: "LLM", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._background.call(method(self._engine, *args, **kwargs))

    return call


def _of_engine(name: str) -> Any:
    async def read(engine: Engine) -> Any:
        return getattr(engine, name)

    return property(_blocking(read), doc=getattr(Engine, name).__doc__)


class LLM:
    """Takes `EngineConfig`'s fields, and starts at once.

    It closes with its `with` block or `close`, when nothing refers to it, or when the main thread
    ends.
    """

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **settings: Any) -> None:
        if not isinstance(model, EngineConfig):
            model = EngineConfig(os.fspath(model), **settings)
        elif settings:
            raise TypeError("give an EngineConfig or settings, not both")
        self.config = model
        self._background = Background(Engine(model))
        self._engine = self._background.value
        self._finalizer = weakref.finalize(self, self._background.close)
        # Closing needs thread pools, which refuse work by the time that `atexit` runs.
        threading._register_atexit(self._finalizer)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End other threads' calls with `EngineError`, and give back every actor and device."""
        self._background.close()

    def generate(
        self,
        prompts: "AnyPrompt | Iterable[AnyPrompt]",
        params: ManyParams = None,
        *,
        return_exceptions: bool = False,
        progress: Progress = True,
        **chat: Unpack[ChatArguments],
    ) -> list[Any]:
        """A `Result` for each prompt or conversation, in order. One alone gives a list of one."""
        work = self._engine.complete(
            _listed(prompts), params, return_exceptions=return_exceptions, progress=progress, **chat
        )
        return self._request(work)

    complete = generate

    def chat(
        self, messages: Messages | Iterable[Messages], params: ManyParams = None, **options: Any
    ) -> list[Any]:
        """`generate`, for conversations alone."""
        conversations = _listed(messages)
        if not all(map(is_conversation, conversations)):
            raise InvalidRequestError("messages: expected a list of messages, or several lists")
        return self.generate(conversations, params, **options)

    def embed(self, inputs: Any, *, progress: Progress = True, **options: Any) -> list[Any]:
        """A vector of length 1 for each input, in order."""
        work = self._engine.embed(_listed(inputs), progress=progress, **options)
        return self._request(work)

    def update_weights(self, source: Source, mode: PauseMode = "wait", **options: Any) -> int:
        """As `Engine.update_weights`."""
        return self._send(partial(self._engine.update_weights, mode=mode, **options), source)

    def load_lora(self, name: str, source: Source, **options: Any) -> None:
        """As `Engine.load_lora`."""
        self._send(partial(self._engine.load_lora, name, **options), source)

    def _request(self, work: Coroutine[Any, Any, T]) -> T:
        if self._engine.sleeping:  # With one thread, nothing would ever end the wait.
            logger.warning("The engine sleeps, so this call waits until another thread wakes it")
        return self._background.call(work)

    def _send(self, work: Callable[[Source], Coroutine[Any, Any, T]], source: Source) -> T:
        """A generator of tensors runs on the caller's thread."""
        if isinstance(source, Iterator):
            from hocket.models.weights.trainer_streams import in_stream_order

            return self._background.feed(work, in_stream_order(source))
        return self._background.call(work(source))

    unload_lora = _blocking(Engine.unload_lora)
    sleep = _blocking(Engine.sleep)
    wake_up = _blocking(Engine.wake_up)
    rerank = _blocking(Engine.rerank)
    transcribe = _blocking(Engine.transcribe)
    add_replica = _blocking(Engine.add_replica)
    remove_replica = _blocking(Engine.remove_replica)
    stats = _blocking(Engine.stats)
    info = _of_engine("info")
    loras = _of_engine("loras")
    sleeping = _of_engine("sleeping")
    missing_weights = _of_engine("missing_weights")
    ready = _of_engine("ready")
    weights = _of_engine("weights")
    fingerprint = _of_engine("fingerprint")


def _listed(prompts: Any) -> list[Any]:
    """Reads them on the caller's thread. What is not a prompt is left for the engine to name."""
    if isinstance(prompts, str | bytes | dict) or not isinstance(prompts, Iterable):
        return [prompts]
    kind = str(getattr(prompts, "dtype", ""))
    axes = getattr(prompts, "ndim", 0)
    if ("int" in kind and axes == 1) or ("float" in kind and axes == 2):  # ids, or embeddings
        return [prompts]
    listed = list(prompts)
    is_one = is_conversation(listed) or (listed and isinstance(listed[0], Integral))
    return [listed] if is_one else listed
