"""Makes a prompt's token ids from a text or a chat, and truncates them if the request asks."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from hocket.chat.messages import ImagePart
from hocket.chat.replies import ReplyForm
from hocket.chat.template import ChatPrompt
from hocket.chat.tools import ChatOptions
from hocket.engine.images import place_images, read_images, with_images
from hocket.engine.inputs import Inputs
from hocket.engine.resolve import ResolvedConfig
from hocket.media.decoder import Decoder
from hocket.params import Messages
from hocket.prompts import MAX_CHARS_PER_TOKEN, check_ids
from hocket.runtime.errors import ContextLengthError, InvalidRequestError
from hocket.runtime.messages import EncoderInput, Layout

# A prompt that is only counted, or truncated, may be as large as a context of this length allows.
UNFITTED_TOKENS = 1 << 17

_Rows = TypeVar("_Rows", list[int], np.ndarray)


@dataclass(frozen=True, kw_only=True)
class Tokenising:
    """What a request says about its prompt's tokens."""

    add_special_tokens: bool | None = None
    keep: int | None = None  # at most so many of them
    side: str | None = None  # that gives way; None is the left, but spares the tokenizer's BOS
    must_fit: bool = True  # the context, as it is given
    cache_salt: str | None = None

    def truncated(self, rows: _Rows) -> _Rows:
        if self.keep is None:
            return rows
        return rows[: self.keep] if self.side == "right" else rows[-self.keep :]


@dataclass(frozen=True)
class ChatIds:
    ids: list[int]
    form: ReplyForm
    encoder_inputs: list[EncoderInput] = field(default_factory=list)
    layout: Layout | None = None


class PromptIds:
    """Whether the ids fit the context is for `Inputs.prompt_ids` to say."""

    def __init__(self, resolved: ResolvedConfig, inputs: Inputs, media: Decoder) -> None:
        self._inputs = inputs
        self._media = media
        self._model = resolved.model
        self._template = resolved.request_settings.template
        self._max_images = resolved.config.max_images
        self._why_no_images = resolved.unsupported.images

    def tokenising(self, given: dict[str, Any]) -> Tokenising:
        """From a generation's checked params."""
        context = self._inputs.max_tokens
        keep = given.get("truncate_prompt_tokens")
        if keep == -1:
            has_own_decoder = self._model and self._model.source
            needs_room = given.get("max_tokens") != 0 and not has_own_decoder
            keep = max(context - 1, 1) if needs_room else context
        elif keep and keep > context:
            raise InvalidRequestError(
                f"truncate_prompt_tokens: at most the context's {context}, or -1 for what fits"
            )
        return Tokenising(
            add_special_tokens=given.get("add_special_tokens"),
            keep=keep,
            side=given.get("truncation_side"),
            must_fit=keep is None,
            cache_salt=given.get("cache_salt"),
        )

    async def of_prompt(self, prompt: Any, how: Tokenising) -> Any:
        """Ids that are neither made nor truncated here are returned unchecked."""
        if not isinstance(prompt, str):
            return how.truncated(check_ids("prompt", prompt)) if how.keep else prompt
        self._check_text("prompt", prompt, how)
        tokenizer = self._inputs.need_tokenizer("prompt")
        ids = await self._encode("prompt", prompt, how, how.add_special_tokens is not False)
        # A prompt that its caller made with the chat template brings the BOS with it.
        has_two = ids[:2] == [tokenizer.bos_id, tokenizer.bos_id] and tokenizer.adds_bos
        if has_two and how.add_special_tokens is None:
            del ids[0]
        return how.truncated(ids)

    async def of_chat(
        self, messages: Messages, options: ChatOptions, bound: bool, how: Tokenising
    ) -> ChatIds:
        """`bound` says that a grammar holds the whole reply."""
        prompt = await self._render(messages, options, bound, how)
        self._check_text("messages", prompt.text, how)
        if not prompt.images:
            return ChatIds(await self._chat_ids(prompt.text, how), prompt.form)
        assert self._model and self._model.vision
        images = await read_images(prompt.images, self._media, self._inputs, how.cache_salt)
        ids = await self._chat_ids(with_images(prompt.text, images), how)
        rows = sum(each.rows for image in images for each in image.inputs)
        if how.keep and ids.count(images[0].token) < rows:
            raise InvalidRequestError("truncate_prompt_tokens: would cut off some of an image")
        return ChatIds(ids, prompt.form, *place_images(ids, images, self._model.vision))

    def _most_tokens(self, how: Tokenising) -> int:
        context = self._inputs.max_tokens
        return context if how.must_fit else max(context, UNFITTED_TOKENS)

    def _check_text(self, name: str, text: str, how: Tokenising) -> None:
        self._inputs.check_text(name, text, self._most_tokens(how) * MAX_CHARS_PER_TOKEN)

    async def _render(
        self, messages: Messages, options: ChatOptions, bound: bool, how: Tokenising
    ) -> ChatPrompt:
        tokenizer = self._inputs.need_tokenizer("messages")
        if self._template is None:
            raise InvalidRequestError(
                "messages: the model has no chat template; "
                "send a completion, or start the engine with chat_template"
            )
        if tokenizer.resolved.sanitize_control_tokens:
            raise InvalidRequestError("messages: sanitize_control_tokens is not supported")
        max_tokens = self._most_tokens(how)
        max_chars = max_tokens * MAX_CHARS_PER_TOKEN
        try:
            return await self._template.prompt(
                messages, options, bound, max_tokens, max_chars, self._check_images
            )
        except ContextLengthError as error:  # The template does not know the context's length.
            cause = str(error).rpartition(" tokens. ")[2]
            raise self._inputs.too_long("messages", None, cause) from None

    def _check_images(self, images: list[ImagePart]) -> None:
        if reason := self._why_no_images:
            place = images[0].place
            raise InvalidRequestError(f"messages: images are not supported: {reason} (in {place})")
        if len(images) > self._max_images:
            raise InvalidRequestError(
                f"messages: has {len(images)} images; {self._max_images} are allowed"
            )

    async def _chat_ids(self, text: str, how: Tokenising) -> list[int]:
        """A template writes its own special tokens."""
        ids = await self._encode("messages", text, how, bool(how.add_special_tokens))
        return how.truncated(ids)

    async def _encode(self, name: str, text: str, how: Tokenising, special: bool) -> list[int]:
        """With a side, the result has tokens to spare, so that special ones are cut as any are."""
        tokenizer = self._inputs.need_tokenizer(name)
        limit = how.keep
        if limit and how.side:
            limit += tokenizer.special_count + 1
        ids, _ = await tokenizer.encode_cut([text], limit, special, keep_end=how.side != "right")
        return ids
