"""Lines of the log that name their model, since several may share a process."""

import logging
from typing import Any


class ModelLog(logging.LoggerAdapter[logging.Logger]):
    """A record above DEBUG is one line. None keeps an error, whose frames may hold a KV pool."""

    def __init__(self, logger: logging.Logger, model: str) -> None:
        super().__init__(logger)
        self._model = model

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        text = f"{self._model}: {str(msg) % args if args else msg}"
        if level > logging.DEBUG:
            text = " ".join(text.split())
        self.logger.log(level, "%s", text, **kwargs, stacklevel=2)
