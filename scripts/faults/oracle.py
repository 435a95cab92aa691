"""Compares streams with an engine that nothing disturbs."""

from dataclasses import dataclass, replace
from itertools import groupby

from faults.scenarios import ADAPTERS, TOKENS, Scenario
from hocket import Chunk, Engine, Result
from hocket.actors.tasks import together
from hocket.chat.tools import read_options

_LOGPROB_TOLERANCE = 1e-3


class Fault(Exception):
    """The engine has broken a promise."""


@dataclass(frozen=True)
class Reply:
    index: int  # of its request
    adapter: int | None
    tokens: int  # that it asked for
    result: Result


@dataclass(frozen=True)
class _Question:
    """How a request goes on from these tokens."""

    weights: int
    index: int
    adapter: int | None
    earlier: tuple[int, ...]


class Oracle:
    def __init__(self, scenario: Scenario, engine: Engine) -> None:
        self._scenario = scenario
        self._engine = engine
        self._weights = 0
        self._answers: dict[_Question, Result] = {}

    async def load_adapters(self) -> None:
        for number in range(ADAPTERS):
            tensors, config = self._scenario.adapter(number)
            await self._engine.load_lora(str(number), tensors, config=config)

    async def check(self, replies: list[Reply], weights_of: dict[int, int]) -> None:
        """A reply that an update has cut is compared part by part, each on its own version."""
        parts = [(reply, *part) for reply in replies for part in _parts(reply, weights_of)]
        for weights in self._weights, 1 - self._weights:
            new = {question for _, question, _ in parts if question.weights == weights}
            if new := new - self._answers.keys():
                await self._use(weights)
                await together(*map(self._answer, new))
        for reply, question, stop in parts:
            _compare(reply, question, stop, self._answers[question])
        # The others will hardly come again, and would look like a leak.
        self._answers = {key: answer for key, answer in self._answers.items() if not key.earlier}

    async def _use(self, weights: int) -> None:
        if weights != self._weights:
            await self._engine.update_weights(self._scenario.folder(weights))
            self._weights = weights

    async def _answer(self, question: _Question) -> None:
        lora = None if question.adapter is None else str(question.adapter)
        prompt, params = self._scenario.request(question.index, lora)
        job = await self._engine.validator.prompt(prompt, params, read_options({}))
        resumed = replace(job, generated=[list(question.earlier)])
        chunks: list[Chunk] = [chunk async for chunk in self._engine.run([resumed], patient=True)]
        logprobs = [entry for chunk in chunks for entry in chunk.logprobs or []]
        self._answers[question] = Result.of(chunks)
        self._answers[question].logprobs = logprobs


def _parts(reply: Reply, weights_of: dict[int, int]) -> list[tuple[_Question, int]]:
    """Each with the place in the reply at which it ends."""
    result = reply.result
    if not len(result.token_ids) == len(result.logprobs) == reply.tokens:
        raise Fault(f"request {reply.index} has lost or doubled tokens: {result}")
    parts = []
    start = 0
    for version, tokens in groupby(result.token_versions):
        earlier = tuple(result.token_ids[:start])
        start += len(list(tokens))
        parts.append((_Question(weights_of[version], reply.index, reply.adapter, earlier), start))
    return parts


def _compare(reply: Reply, question: _Question, stop: int, answer: Result) -> None:
    result = reply.result
    start = len(question.earlier)
    for place in range(start, stop):
        got = result.logprobs[place]
        wanted = answer.logprobs[place - start]
        is_same = result.token_ids[place] == got.token_id == wanted.token_id
        if not (is_same and abs(got.logprob - wanted.logprob) < _LOGPROB_TOLERANCE):
            raise Fault(f"token {place} of {question} is {got}, not {wanted}")
    if stop == TOKENS and result.text != answer.text:
        raise Fault(f"the text of {question} is {result.text!r}, not {answer.text!r}")
