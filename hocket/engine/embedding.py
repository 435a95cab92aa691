"""How a checkpoint embeds a text, as sentence-transformers' files record it."""

import re
import sys
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from hocket.chat.template import ChatTemplate
from hocket.engine.dense import Dense
from hocket.engine.generation import text_settings
from hocket.engine.pooling import Mode, Pooling
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.runtime.errors import ContextLengthError, InvalidRequestError
from hocket.text.files import TokenizerFiles
from hocket.text.tokenizer import Tokenizer

_OLD_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_HIDDEN_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
_READS_PARTS = re.compile(r"""content\[0\]|\.type|'type'|"type"|message\.content\[""")
_BATCHING = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors", "restore_suffix"}
_LOADING = {
    *("attn_implementation", "cache_dir", "device_map", "dtype", "local_files_only", "revision"),
    *("subfolder", "token", "torch_dtype", "trust_remote_code", "use_cache", "use_fast"),
}

_NO_PROMPTS: dict[str, str | None] = {"query": "", "document": ""}

_Length = Annotated[int, Meta(gt=0)]
_Options = dict[str, Any]


class _Module(Struct):
    type: str
    path: str = ""


class _Model(Struct):
    """config_sentence_transformers.json"""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Length | None = None


class _Transformer(Struct):
    """sentence_bert_config.json. An `_args` is the older name of the `_kwargs` after it."""

    max_seq_length: _Length | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Options] = msgspec.field(
        default_factory=lambda: {"text": _HIDDEN_STATES}
    )
    module_output_name: str = "token_embeddings"
    processing_kwargs: dict[str, _Options | None] | None = None
    tokenizer_name_or_path: str | None = None
    tokenizer_args: _Options = {}
    processor_kwargs: _Options = {}
    model_args: _Options = {}
    model_kwargs: _Options = {}
    config_args: _Options = {}
    config_kwargs: _Options = {}


class Embedder:
    """A plain checkpoint's, of the text as it is: a decoder's last token, or an encoder's mean."""

    def __init__(self, tokenizer: Tokenizer | None, is_encoder: bool) -> None:
        self._tokenizer = tokenizer
        self.is_trained = is_encoder  # so that the nearness of two vectors means something
        self.prompts: dict[str, str] = {}
        # Of an input of ids, to which nothing is added.
        self.pooling = Pooling(("mean",)) if is_encoder else Pooling()

    async def encode(
        self, field: str, text: str, prompt_name: str | None, cut: int | None
    ) -> tuple[list[int], Pooling]:
        """With `cut`, the text's end gives way so that it has at most so many tokens."""
        assert self._tokenizer
        ids, _ = await self._tokenizer.encode_cut([text], cut)
        return ids, self.pooling


class _SentenceEmbedder(Embedder):
    """Gives the vector of `SentenceTransformer.encode(text, normalize_embeddings=True)`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model_config: _Options,
        files: TokenizerFiles,
        tokenizer: Tokenizer | None,
    ) -> None:
        model = _read(checkpoint, "config_sentence_transformers.json", _Model)
        _expect("model_type", model.model_type, "SentenceTransformer")
        pooling_file, later_modules = _modules(checkpoint)
        pooling = checkpoint.settings(pooling_file)
        settings = _read(checkpoint, _transformer_file(checkpoint), _Transformer)
        _check_transformer(settings)
        modes = _modes(pooling)
        hidden_size = text_settings(model_config).get("hidden_size")
        layers = _layers(checkpoint, later_modules, hidden_size and hidden_size * len(modes))
        self.pooling = Pooling(modes, dimensions=model.truncate_dim, layers=layers)
        self.is_trained = True
        self.prompts = {name: text or "" for name, text in (_NO_PROMPTS | model.prompts).items()}
        self._prompt_name = model.default_prompt_name
        if self._prompt_name not in (None, *self.prompts):
            raise msgspec.ValidationError(
                f"default_prompt_name {self._prompt_name!r} is not among the prompts"
            )

        options = _without(settings.tokenizer_args or settings.processor_kwargs, _LOADING)
        limit = options.pop("model_max_length", settings.max_seq_length)
        if tokenizer and _without(options, _BATCHING):
            tokenizer = Tokenizer(files.resolve(options))
        if tokenizer and settings.do_lower_case:
            tokenizer = tokenizer.lower_cased()
        self._tokenizer = tokenizer
        if tokenizer is None:
            return

        self._message = settings.modality_config.get("message")
        positions = text_settings(model_config).get("max_position_embeddings")
        limit = limit or min(tokenizer.resolved.model_max_length, positions or sys.maxsize)
        self._read_processing(settings, limit)
        self._skipped: dict[str, int] = {}  # by prompt: the leading tokens that are not pooled
        if self._message is not None:
            source = self._find_template(tokenizer)
            self._template = ChatTemplate({"default": source}, tokenizer.resolved.special_tokens)
            form = self._message.get("format", "auto")
            self._in_parts = bool(_READS_PARTS.search(source)) if form == "auto" else form != "flat"
        elif not pooling.get("include_prompt", True):
            for prompt in filter(None, self.prompts.values()):
                ids = tokenizer.encode_now(prompt, self._add_special_tokens)
                # A last special token is one that would have followed the text.
                closed = ids[-1] in tokenizer.resolved.special_ids
                self._skipped[prompt] = len(ids) - 1 if closed else len(ids)

    async def encode(
        self, field: str, text: str, prompt_name: str | None, cut: int | None
    ) -> tuple[list[int], Pooling]:
        assert self._tokenizer
        prompt = self.prompts.get(prompt_name or self._prompt_name or "", "")
        cut = cut and min(cut, self._limit or cut)
        if self._message is None:
            ids, _ = await self._tokenizer.encode_cut(
                [prompt + text], cut, self._add_special_tokens
            )
        else:
            rendered = await self._render(prompt, text)
            ids, _ = await self._tokenizer.encode_cut([rendered], cut and cut + 1, False)
            if cut and len(ids) > cut:
                raise InvalidRequestError(
                    "truncate_prompt_tokens: would cut the model's chat template"
                )
        if self._limit is not None and len(ids) > self._limit:
            note = "that is its max_seq_length; truncate_prompt_tokens=-1 cuts a text to fit"
            raise ContextLengthError.of_prompt(field, self._limit, len(ids), note)
        skipped = self._skipped.get(prompt, 0)
        if skipped and len(ids) <= skipped:
            raise InvalidRequestError(f"{field}: is empty, and the model's prompt is not pooled")
        return ids, replace(self.pooling, skipped=skipped)

    def _read_processing(self, settings: _Transformer, limit: int) -> None:
        processing = settings.processing_kwargs or {}
        call = (processing.get("text") or {}) | (processing.get("common") or {})
        self._variables = _without(processing.get("chat_template") or {}, _BATCHING)
        for name in "max_length", "truncation":
            if self._message is not None and name in self._variables:
                call[name] = self._variables.pop(name)
        limit = call.pop("max_length", None) or limit
        whole = call.pop("truncation", True) in (False, "do_not_truncate")
        self._limit = None if whole else msgspec.convert(limit, int, strict=False)
        self._add_special_tokens = bool(call.pop("add_special_tokens", True))
        for name in _without(call, _BATCHING):
            raise NotImplementedError(f"{name} in processing_kwargs")

    def _find_template(self, tokenizer: Tokenizer) -> str:
        if tokenizer.resolved.sanitize_control_tokens:
            raise NotImplementedError("sanitize_control_tokens")
        templates = tokenizer.resolved.templates
        if chosen := self._variables.pop("chat_template", None):
            return templates.get(chosen) or str(chosen)
        if "default" not in templates:
            raise NotImplementedError('modality "message" without a chat template')
        return templates["default"]

    async def _render(self, prompt: str, text: str) -> str:
        turns = [("system", prompt), ("user", text)] if prompt else [("user", text)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": said}] if self._in_parts else said}
            for role, said in turns
        ]
        return await self._template.text(messages, **self._variables)


def read_embedder(
    checkpoint: Checkpoint,
    model_config: _Options,
    files: TokenizerFiles,
    tokenizer: Tokenizer | None,
    is_encoder: bool,
) -> Embedder | str:
    """Or else why the checkpoint cannot embed; it may still generate."""
    if "modules.json" not in checkpoint.files:
        return Embedder(tokenizer, is_encoder)
    try:
        return _SentenceEmbedder(checkpoint, model_config, files, tokenizer)
    except NotImplementedError as error:
        return f"the checkpoint's {error} is not supported"
    except msgspec.ValidationError as error:
        return f"the checkpoint's sentence-transformers settings are not valid: {error}"


def _read(checkpoint: Checkpoint, file: str, shape: Any, kind: type = dict) -> Any:
    try:
        return msgspec.convert(checkpoint.settings(file, kind), shape, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{file} of {checkpoint.name}: {error}") from None


def _transformer_file(checkpoint: Checkpoint) -> str:
    """Early versions named it for the architecture."""
    kinds = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
    files = [f"sentence_{kind}_config.json" for kind in kinds]
    return next(filter(checkpoint.settings, files), files[0])


def _modules(checkpoint: Checkpoint) -> tuple[str, list[tuple[str, str]]]:
    """The pooling's file, and the kind and the folder of each module that acts after it."""
    acting = []
    for module in _read(checkpoint, "modules.json", list[_Module], list):
        kind = module.type.rpartition(".")[2]
        known = kind in ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
        if not (known and module.type.startswith("sentence_transformers.")):
            raise NotImplementedError(f"module {module.type}")
        if kind == "Normalize":
            for name, value in checkpoint.settings(_config_in(module.path)).items():
                if name in ("module_input_name", "module_output_name") and value is not None:
                    _expect(f"module Normalize with {name}", value, "sentence_embedding")
        if kind != "Dropout":
            acting.append((kind, module.path))
    later = [module for module in acting[2:] if module[0] in ("Dense", "Normalize")]
    first = [module[0] for module in acting if module not in later]
    _expect("list of modules", first, ["Transformer", "Pooling"])
    model_file, pooling_file = (_config_in(folder) for _, folder in acting[:2])
    if model_file != "config.json" and model_file in checkpoint.files:
        raise NotImplementedError(f"module Transformer with its own {model_file}")
    if pooling_file not in checkpoint.files:
        raise NotImplementedError(f"module Pooling without {pooling_file}")
    return pooling_file, later


def _config_in(folder: str) -> str:
    return f"{folder}/config.json".removeprefix("/")


def _layers(
    checkpoint: Checkpoint, modules: list[tuple[str, str]], size: int | None
) -> tuple[Dense | None, ...]:
    layers = []
    for kind, folder in modules:
        layer = Dense(checkpoint, folder, size) if kind == "Dense" else None
        size = layer.outputs if layer else size
        layers.append(layer)
    return tuple(layers)


def _modes(stored: _Options) -> tuple[Mode, ...]:
    flagged = [mode for flag, mode in _OLD_FLAGS.items() if stored.get(flag)]
    modes = stored.get("pooling_mode") or flagged or "mean"
    return msgspec.convert([modes] if isinstance(modes, str) else modes, tuple[Mode, ...])


def _check_transformer(settings: _Transformer) -> None:
    _expect("transformer_task", settings.transformer_task, "feature-extraction")
    _expect("module_output_name", settings.module_output_name, "token_embeddings")
    _expect("tokenizer_name_or_path", settings.tokenizer_name_or_path, None)
    modalities = settings.modality_config
    used = modalities.get("message", modalities.get("text", {}))
    _expect("modality_config", _without(used, {"format"}), _HIDDEN_STATES)
    for group in "model_args", "model_kwargs", "config_args", "config_kwargs":
        for name in _without(getattr(settings, group), _LOADING):
            raise NotImplementedError(f"{name} in {group}")


def _expect(name: str, found: object, supported: object) -> None:
    if found != supported:
        raise NotImplementedError(f"{name} {found!r}")


def _without(options: _Options, names: set[str]) -> _Options:
    return {name: value for name, value in options.items() if name not in names}
