"""What a checkpoint says about requests: its tokenizer, template, defaults and pooling."""

from pathlib import Path

from hocket.chat.template import ChatTemplate
from hocket.chat.tools import MARKERS
from hocket.engine.embedding import read_embedder
from hocket.engine.generation import GenerationSettings
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.text.tokenizer import Tokenizer


class RequestSettings:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None) -> None:
        """This reads files, and blocks."""
        given = None if chat_template is None else {"default": _read_template(chat_template)}
        self.tokenizer = tokenizer = Tokenizer.load(checkpoint, MARKERS)
        self.embedder = read_embedder(checkpoint, tokenizer)
        self.generation = GenerationSettings(checkpoint, tokenizer)
        self.eos = self.generation.eos
        if self.generation.refusal and "modules.json" not in checkpoint.files:
            raise CheckpointError(self.generation.refusal)  # An embedder is of use all the same.

        self.template = None
        if tokenizer:
            sources = given or tokenizer.resolved.templates or _processor_templates(checkpoint)
            if "default" in sources:
                self.template = ChatTemplate(sources, tokenizer.resolved.special_tokens)


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    if not Path(given).is_file():
        raise ValueError(f"chat_template {given!r} is neither a Jinja template nor a file")
    return Path(given).read_text("utf-8-sig")


def _processor_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """transformers' processors read this file, though its tokenizers do not."""
    source = checkpoint.settings("chat_template.json").get("chat_template")
    return {"default": source} if isinstance(source, str) else {}
