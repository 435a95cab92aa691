"""A request that has been checked, and the scheduler's requests that it becomes."""

import asyncio
import hashlib
from collections.abc import Awaitable, Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import cast

import msgspec

from hocket.chat.replies import ReplyForm
from hocket.engine.pooling import PairScore, Pooling
from hocket.models.adapters.adapter import Adapter
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import EncoderInput, Layout, Request, Sampling
from hocket.text.tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 1 << 23  # over all the choices of one request
MAX_TOTAL_LOGPROBS = 1 << 22  # the same, alternatives included; for prompts and replies each
MAX_EMBEDS_BYTES = 1 << 30  # the same
MAX_MEDIA_BYTES = 1 << 30  # the same


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """One loading of an adapter. The shards keep it for as long as this object lives."""

    name: str
    number: int  # by which steps name it; never reused
    adapter: Adapter = field(repr=False)


@dataclass(frozen=True)
class Job:
    """A valid request, with every default filled in."""

    prompt: list[int]
    max_tokens: int = 0
    fills_context: bool = False  # with a reply of `max_tokens`
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    n: int = 1
    stops: list[str] = field(default_factory=list)
    stops_from: int = 0  # none of `stops` may end within so many tokens
    stop_token_ids: frozenset[int] = frozenset()  # of the sampling's `stop_ids`, those not an EOS
    shows_stop: bool = False  # the text ends with the stop string or token
    skip_special_tokens: bool = True
    starts_text: bool = False  # SentencePiece's mark of a first word is then no space
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    pooling: Pooling | PairScore | None = None
    grammar: str | None = None
    embeds: bytes = b""
    form: ReplyForm = field(default_factory=ReplyForm)
    layout: Layout | None = None
    encoder_inputs: list[EncoderInput] = field(default_factory=list)
    priority: int = 0
    lora: LoadedAdapter | None = None
    # If it was begun elsewhere: each choice's tokens so far, or None for one that has ended.
    generated: list[list[int] | None] | None = None

    @property
    def open_choices(self) -> Sequence[int]:
        if self.generated is None:
            return range(self.n)
        return [index for index, tokens in enumerate(self.generated) if tokens is not None]

    @property
    def prompt_len(self) -> int:
        """As its caller sees it. With an encoder-decoder, the decoder's own prompt follows."""
        return (self.layout and self.layout.source_len) or len(self.prompt)

    @property
    def shown_prompt(self) -> list[int]:
        return [] if self.embeds else self.prompt[: self.prompt_len]

    @property
    def media_bytes(self) -> int:
        """Of one choice, which travels with its own copy."""
        return sum(len(each.data) for each in self.encoder_inputs)

    def hidden(self, tokenizer: Tokenizer) -> Set[int]:
        """The tokens that add nothing to its text. Nor does a stop token, unless `shows_stop`."""
        return tokenizer.hidden - self.form.shown_ids if self.skip_special_tokens else frozenset()

    def after_source(self, source: EncoderInput, ids: list[int]) -> "Job":
        """With this job's prompt as the decoder's. `ids` are those of a text, or empty."""
        layout = Layout(source_len=source.rows)
        prompt = ids + [0] * (layout.decoder_start - len(ids)) + self.prompt
        return replace(
            self, prompt=prompt, layout=layout, encoder_inputs=[source], starts_text=True
        )

    def request(
        self, request_id: int, index: int, weights_version: int = 0, group: int | None = None
    ) -> Request:
        digest = hashlib.blake2b(b"%x %x" % (self.seed, index), digest_size=8).digest()
        key = int.from_bytes(digest[:4]), int.from_bytes(digest[4:])
        sampling = msgspec.structs.replace(self.sampling, key=key)
        adapter = self.lora.number if self.lora else 0
        # KV from other weights must never hit. The caller's salt cannot reach before the space.
        salt = f"{weights_version}+{adapter}" if adapter else f"{weights_version}"
        if self.cache_salt is not None:
            salt += f" {self.cache_salt}"
        return Request(
            request_id,
            self.prompt,
            self.max_tokens,
            sampling,
            self.prompt_logprobs,
            salt,
            self.pooling.span(len(self.prompt)) if self.pooling else None,
            generated=(self.generated and self.generated[index]) or [],
            grammar=self.grammar,
            embeds=self.embeds,
            layout=self.layout,
            encoder_inputs=self.encoder_inputs,
            priority=self.priority,
            group=group,
            adapter=adapter,
        )


def check_size(jobs: Sequence[Job]) -> None:
    """Each choice has its own copy of its prompt, and of the prompt's logprobs."""
    sizes = [(job.n * len(job.prompt), job.prompt_logprobs) for job in jobs]
    if sum(tokens for tokens, _ in sizes) > MAX_PROMPT_TOKENS:
        raise InvalidRequestError(f"n: all choices' prompts may have {MAX_PROMPT_TOKENS} tokens")
    if _logprobs(sizes) > MAX_TOTAL_LOGPROBS:
        raise InvalidRequestError(
            f"prompt_logprobs: a request may have {MAX_TOTAL_LOGPROBS} in all"
        )
    replies = [(job.n * job.max_tokens, job.sampling.logprobs) for job in jobs]
    if _logprobs(replies) > MAX_TOTAL_LOGPROBS:
        raise InvalidRequestError(
            f"logprobs: a request may have {MAX_TOTAL_LOGPROBS} in all, with their alternatives; "
            "lower n, max_tokens or the number of alternatives"
        )
    if sum(job.n * len(job.embeds) for job in jobs) > MAX_EMBEDS_BYTES:
        raise InvalidRequestError(
            f"prompt: all choices' embeddings may have {MAX_EMBEDS_BYTES} bytes"
        )
    if sum(job.n * job.media_bytes for job in jobs) > MAX_MEDIA_BYTES:
        raise InvalidRequestError(
            f"n: all choices' images may have {MAX_MEDIA_BYTES} bytes, once resized"
        )


def _logprobs(sizes: list[tuple[int, int | None]]) -> int:
    """Of runs of tokens, each with its number of alternatives or None."""
    return sum(tokens * (top + 1) for tokens, top in sizes if top is not None)


async def check_all(field: str, checks: Iterable[Awaitable[Job]]) -> list[Job]:
    return cast(list[Job], await check_each(field, checks, keep_errors=False))


async def check_each(
    field: str, checks: Iterable[Awaitable[Job]], keep_errors: bool
) -> list[Job | InvalidRequestError]:
    jobs: list[Job | InvalidRequestError] = []
    for check in checks:
        try:
            jobs.append(await check)
        except InvalidRequestError as error:
            if not keep_errors:
                raise type(error)(f"{error} (in {field}[{len(jobs)}])") from None
            jobs.append(error)
        await asyncio.sleep(0)  # Other callers' streams go on during a long list.
    return jobs


def accepted(job: Job | InvalidRequestError) -> Job:
    if isinstance(job, InvalidRequestError):
        raise job
    return job
