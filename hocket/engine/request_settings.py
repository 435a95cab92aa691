"""What a checkpoint says about requests: its tokenizer, template, defaults and pooling."""

import logging
from pathlib import Path

from hocket.chat.known import check_parser_names
from hocket.chat.template import ChatTemplate
from hocket.engine.embedding import read_embedder
from hocket.engine.generation import GenerationSettings
from hocket.engine.pooling import read_pair_score
from hocket.models.encoders.families import PROCESSOR_FILES
from hocket.models.model import ModelInfo
from hocket.models.overrides import read_config
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.runtime.config import EngineConfig
from hocket.text.files import NoTokenizerError, TokenizerFiles, contents_of
from hocket.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class RequestSettings:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        other_tokenizer: Checkpoint | None = None,
        model: ModelInfo | None = None,
    ) -> None:
        """`other_tokenizer` holds the files of `config.tokenizer`. This reads files, and blocks."""
        check_parser_names(config.tool_call_parser, config.reasoning_parser)
        given_template = _read_template(config.chat_template)
        self.given_template = given_template
        files = TokenizerFiles(other_tokenizer or checkpoint, config.trust_remote_code)
        self.tokenizer: Tokenizer | None = None
        self.why_no_tokenizer = ""
        try:
            self.tokenizer = Tokenizer(files.resolve())
        except NoTokenizerError as error:
            if other_tokenizer:
                raise
            logger.warning("Only token ids work: %s", error)
            self.why_no_tokenizer = error.reason

        model_config = read_config(checkpoint, config.hf_overrides)
        encodes = bool(model and model.encoder_only)
        self.embedder = read_embedder(checkpoint, model_config, files, self.tokenizer, encodes)
        self.pair_score = (
            read_pair_score(checkpoint, model_config) if model and model.ranks_pairs else None
        )
        self.generation = GenerationSettings(
            checkpoint,
            model_config,
            config.hf_overrides or {},
            self.tokenizer,
            model.source if model else None,
            config,
        )
        self.processor_files: dict[str, bytes] = {}
        if model and model.vision and self.tokenizer:
            own = contents_of(checkpoint, sorted(checkpoint.files.intersection(PROCESSOR_FILES)))
            # Early uploads of Qwen2.5-VL name a class that transformers has since dropped.
            own = {
                name: data.replace(b"Qwen2_5_VLImage", b"Qwen2VLImage")
                for name, data in own.items()
            }
            whole_config = {"config.json": model.vision.config.encode()}
            self.processor_files = files.plain_contents() | own | whole_config
        if self.generation.refusal and not encodes and "modules.json" not in checkpoint.files:
            raise CheckpointError(self.generation.refusal)  # An embedder is of use all the same.

        self.template = None
        if self.tokenizer:
            resolved = self.tokenizer.resolved
            sources = given_template or resolved.templates or _processor_template(files.checkpoint)
            for_images = None
            if self.processor_files and not given_template:
                for_images = _processor_template(files.checkpoint).get("default")
            if "default" in sources:
                self.template = ChatTemplate(
                    sources,
                    resolved.special_tokens,
                    for_images,
                    config.default_chat_template_kwargs,
                    added=self.tokenizer.added,
                    hidden=self.tokenizer.hidden,
                    tool_call_parser=config.tool_call_parser,
                    reasoning_parser=config.reasoning_parser,
                )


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
