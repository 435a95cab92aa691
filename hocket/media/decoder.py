"""The engine's side of decoding: it bounds what is under way, and remembers recent images."""

import asyncio
import hashlib
import json
import logging
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from hocket.media.messages import (
    TOO_LARGE,
    Audio,
    AudioQuestion,
    BadFileError,
    File,
    Image,
    ImageQuestion,
    Refusal,
)
from hocket.media.urls import open_url
from hocket.models.child import same_packages
from hocket.models.weights.scratch import Scratch, naming_the_disk
from hocket.processes import Processes
from hocket.runtime.config import EngineConfig
from hocket.runtime.devices.cgroups import total_memory
from hocket.runtime.errors import EngineError
from hocket.wire import MAX_FILE_BYTES

logger = logging.getLogger(__name__)

_MOST_PROCESSES = 8
_REQUESTS_A_PROCESS = 2
_BACKLOG_SHARE = 32  # of the memory, as a divisor
_REMEMBERED_BYTES = 256 << 20
_REMEMBERED_IMAGES = 256
# Black, and 224 pixels square, which whole patches fill even if it is not resized.
_TRIAL_IMAGE = (
    "data:;base64,iVBORw0KGgoAAAANSUhEUgAAAOAAAADgAQAAAAAyVldMAAAAHUlEQVR42u3BMQEAAADCoPVPbQZ/"
    "oAAAAAAAAHgMGWAAAQrTbh4AAAAASUVORK5CYII="
)
_ANSWERS = msgspec.msgpack.Decoder(Image | Audio | Refusal)


class Decoder:
    """A tiny file may become megabytes. So while open requests hold many, no more is decoded."""

    def __init__(self, config: EngineConfig, processor_files: dict[str, bytes]) -> None:
        self._hosts = frozenset(config.allowed_media_domains)
        self._scratch = Scratch() if processor_files else None
        folder = self._scratch.path if self._scratch else Path()
        for name, content in processor_files.items():
            with naming_the_disk():
                (folder / name).write_bytes(content)
        options = json.dumps(config.mm_processor_kwargs or {})
        command = [sys.executable, "-P", "-m", "hocket.media.worker", str(folder), options]
        self._processes = Processes(command, same_packages() | {"OPENBLAS_NUM_THREADS": "1"})
        count = min(max(len(os.sched_getaffinity(0)) // 2, 2), _MOST_PROCESSES)
        self._threads = ThreadPoolExecutor(count, "hocket-media")
        self._turns = asyncio.Semaphore(count * _REQUESTS_A_PROCESS)
        self._has_options = bool(config.mm_processor_kwargs)
        self._most_bytes = total_memory() // _BACKLOG_SHARE
        self._held_bytes = 0
        self._closed = False
        self.waiting = 0  # requests whose files are yet to be decoded
        self._released = asyncio.Event()
        self._images: OrderedDict[tuple[str | None, bytes], Image] = OrderedDict()
        self._images_lock = threading.Lock()

    async def try_processor(self) -> None:
        """A checkpoint whose processor fails still serves text, unless the user gave it options."""
        if self._scratch is None:
            return
        try:
            await self.image(_TRIAL_IMAGE, None)
        except BadFileError as error:
            if self._has_options:
                raise ValueError(f"mm_processor_kwargs: {error}") from None
            logger.warning("Images will be refused: %s", error)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False)
        self._processes.close()
        if self._scratch:
            self._scratch.close()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Within which one request's files are read."""
        self.waiting += 1
        try:
            async with self._turns:
                while self._held_bytes >= self._most_bytes:
                    self._released.clear()
                    await self._released.wait()
                yield
        finally:
            self.waiting -= 1

    def hold(self, nbytes: int) -> None:
        """A request with so much decoded media is open, until `release`."""
        self._held_bytes += nbytes

    def release(self, nbytes: int) -> None:
        self._held_bytes -= nbytes
        self._released.set()

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        self.hold(nbytes)
        try:
            yield
        finally:
            self.release(nbytes)

    async def image(self, url: str, cache_salt: str | None) -> Image:
        """Raises `BadFileError`, as `audio` does."""
        file = await open_url(url, self._hosts)
        return await self._on_thread(self._image, file, cache_salt)

    async def audio(self, given: bytes | str, positions: int) -> Audio:
        """Given a file's content, or its URL."""
        if isinstance(given, bytes) and len(given) > MAX_FILE_BYTES:
            raise BadFileError(TOO_LARGE)
        file = File(given) if isinstance(given, bytes) else await open_url(given, self._hosts)
        question = AudioQuestion(file, positions)
        return await self._on_thread(self._ask, question)

    async def _on_thread(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if self._closed:
            raise EngineError("the engine is closed")
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))

    def _image(self, file: File, cache_salt: str | None) -> Image:
        key = cache_salt, hashlib.sha256(file.data).digest()
        image = self._images.get(key) or self._ask(ImageQuestion(file))
        with self._images_lock:
            self._images[key] = image
            self._images.move_to_end(key)
            nbytes = sum(each.nbytes for each in self._images.values())
            while nbytes > _REMEMBERED_BYTES or len(self._images) > _REMEMBERED_IMAGES:
                nbytes -= self._images.popitem(last=False)[1].nbytes
        return image

    def _ask(self, question: ImageQuestion | AudioQuestion) -> Any:
        said = self._processes.ask(msgspec.msgpack.encode(question))
        if said is None:
            raise BadFileError("the file is damaged, or takes too much time or memory to decode")
        answer = _ANSWERS.decode(said)
        if isinstance(answer, Refusal):
            raise BadFileError(answer.reason)
        return answer
