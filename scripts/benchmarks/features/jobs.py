"""What is timed, and what comes back, in the same terms for every interface."""

import msgspec

from hocket import SamplingParams


class Job(msgspec.Struct):
    """Its prompts are all sent at once."""

    prompts: list[list[int]]
    params: SamplingParams | None  # None asks for embeddings


class Reply(msgspec.Struct, kw_only=True):
    text: str = ""
    tokens: int = 0
    logprobs: list[float] = []  # of the prompt after its first token, if asked for, and the reply
    embedding: list[float] = []


class Outcome(msgspec.Struct):
    replies: list[Reply]
    seconds: float
    first_token_seconds: float | None = None  # until every stream had begun
