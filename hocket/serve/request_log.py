"""A line and a count for each request. Neither has any of its text, as an error's message may."""

import json
import logging
import re
import time
from collections import Counter, defaultdict

from hocket.engine.context import RequestContext
from hocket.serve.calls import Call

logger = logging.getLogger(__name__)

Counts = dict[str, dict[str, int]]  # by model, and then by status; "" stands for no model

_PROBES = ("/health", "/is_sleeping", "/metrics", "/stats")
_BARE = re.compile(r"[\w./:,@+-]+", re.ASCII)
_LONGEST_PATH = 100


class RequestLog:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    @property
    def counts(self) -> Counts:
        return {model: dict(counts) for model, counts in self._counts.items()}

    def record(self, call: Call, context: RequestContext, status: int, code: str | None) -> None:
        """A probe that succeeds would drown the rest, so it is not counted, and only debugged."""
        is_probe = status == 200 and call.path in _PROBES
        if not is_probe:
            self._counts[call.model][str(status)] += 1
        level = logging.DEBUG if is_probe else logging.WARNING if status >= 500 else logging.INFO
        if logger.isEnabledFor(level):
            logger.log(level, _line(call, context, status, code))


def _line(call: Call, context: RequestContext, status: int, code: str | None) -> str:
    """In logfmt."""
    fields: dict[str, object] = {
        "request_id": call.id,
        "method": call.method,
        "path": call.path[:_LONGEST_PATH],
        "model": call.model or None,
        "status": status,
        "error": code,
        "seconds": time.monotonic() - context.began,
        "queue_seconds": context.queue_seconds,
        "first_token_seconds": context.first_token_seconds,
    }
    if reasons := context.finish_reasons:
        fields["prompt_tokens"] = context.prompt_tokens
        fields["cached_tokens"] = context.cached_tokens
        fields["completion_tokens"] = context.completion_tokens
        fields["finished"] = ",".join(f"{reason}:{count}" for reason, count in reasons.items())
    return " ".join(
        f"{name}={_value(value)}" for name, value in fields.items() if value is not None
    )


def _value(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.3f}"
    return json.dumps(value) if isinstance(value, str) and not _BARE.fullmatch(value) else value
