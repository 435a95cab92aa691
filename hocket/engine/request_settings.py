"""What a checkpoint says about requests: its tokenizer, template, defaults and pooling."""

import logging
from pathlib import Path

from hocket.chat.template import ChatTemplate
from hocket.chat.tools import MARKERS
from hocket.engine.embedding import read_embedder
from hocket.engine.generation import GenerationSettings
from hocket.models.overrides import read_config
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.runtime.config import EngineConfig
from hocket.text.files import NoTokenizerError, TokenizerFiles
from hocket.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class RequestSettings:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        other_tokenizer: Checkpoint | None = None,
    ) -> None:
        """`other_tokenizer` holds the files of `config.tokenizer`. This reads files, and blocks."""
        given_template = _read_template(config.chat_template)
        files = TokenizerFiles(other_tokenizer or checkpoint, config.trust_remote_code)
        self.tokenizer: Tokenizer | None = None
        self.why_no_tokenizer = ""
        try:
            self.tokenizer = Tokenizer(files.resolve(), MARKERS)
        except NoTokenizerError as error:
            if other_tokenizer:
                raise
            logger.warning("Only token ids work: %s", error)
            self.why_no_tokenizer = error.reason

        model_config = read_config(checkpoint, config.hf_overrides)
        self.embedder = read_embedder(checkpoint, model_config, files, self.tokenizer)
        self.generation = GenerationSettings(
            checkpoint, model_config, config.hf_overrides or {}, self.tokenizer
        )
        if self.generation.refusal and "modules.json" not in checkpoint.files:
            raise CheckpointError(self.generation.refusal)  # An embedder is of use all the same.

        self.template = None
        if self.tokenizer:
            resolved = self.tokenizer.resolved
            sources = given_template or resolved.templates or _processor_template(files.checkpoint)
            if "default" in sources:
                self.template = ChatTemplate(sources, resolved.special_tokens)


def _read_template(given: str | None) -> dict[str, str]:
    if given is None:
        return {}
    if "{{" in given or "{%" in given:
        return {"default": given}
    if not Path(given).is_file():
        raise ValueError(f"chat_template {given!r} is neither a Jinja template nor a file")
    return {"default": Path(given).read_text("utf-8-sig")}


def _processor_template(checkpoint: Checkpoint) -> dict[str, str]:
    """transformers' processors read this file, though its tokenizers do not."""
    source = checkpoint.settings("chat_template.json").get("chat_template")
    return {"default": source} if isinstance(source, str) else {}
