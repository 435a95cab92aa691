"""What a checkpoint says about requests: its tokenizer, template, defaults and pooling."""

import logging
from typing import Any

import msgspec

from hocket.chat.template import ChatTemplate, find_templates
from hocket.chat.tools import MARKERS
from hocket.models.checkpoint import Checkpoint, CheckpointError
from hocket.models.pooling import read_pooling
from hocket.params import check_fields
from hocket.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_FROM_GENERATION_CONFIG = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}


class Profile:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None) -> None:
        """This reads files, and blocks."""
        self.tokenizer = tokenizer = Tokenizer.load(checkpoint, MARKERS)
        self.pooling = read_pooling(checkpoint)
        self.template = None
        sources = find_templates(checkpoint, chat_template)
        if tokenizer is None:
            logger.warning("%s has no tokenizer.json: only token ids work", checkpoint.name)
        elif "default" in sources:
            self.template = ChatTemplate(sources, tokenizer.special_tokens)

        stored = checkpoint.settings("generation_config.json")
        defaults = {ours: stored.get(theirs) for theirs, ours in _FROM_GENERATION_CONFIG.items()}
        if stored.get("do_sample") is False:
            defaults["temperature"] = 0
        eos = stored.get("eos_token_id", checkpoint.settings("config.json").get("eos_token_id"))
        try:
            self.defaults: dict[str, Any] = {"temperature": 1.0} | check_fields(defaults)
            listed = msgspec.convert(eos if isinstance(eos, list) else [eos], list[int | None])
        except ValueError as error:
            raise CheckpointError(f"generation_config.json of {checkpoint.name}: {error}") from None
        listed.append(tokenizer.eos_id if tokenizer else None)
        self.eos = frozenset(token for token in listed if token is not None and token >= 0)
