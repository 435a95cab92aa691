"""Times a job through `Engine` or `Client`, OpenAI's HTTP API, or a batch file."""

import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.features.jobs import Job, Outcome, Reply
from benchmarks.harness.batches import run_batch, write_requests
from benchmarks.harness.servers import session
from benchmarks.harness.turns import timed
from hocket import Client, Engine, Result, SamplingParams
from hocket.actors.tasks import together

_COMPLETIONS = "/v1/completions"
_EMBEDDINGS = "/v1/embeddings"


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]


class _Choice(msgspec.Struct):
    text: str
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int = 0


class _Embedding(msgspec.Struct):
    embedding: list[float]


class _Body(msgspec.Struct):
    """A whole reply of either route, or one event of a stream."""

    choices: list[_Choice] = []
    data: list[_Embedding] = []
    usage: _Usage | None = None
    error: object = None


class _Response(msgspec.Struct):
    body: _Body


class _Row(msgspec.Struct):
    custom_id: str
    response: _Response | None
    error: object = None


async def through_methods(target: Engine | Client, job: Job) -> Outcome:
    began = time.perf_counter()
    if job.params is None:
        replies = [Reply(embedding=vector) for vector in await target.embed(job.prompts)]
    else:
        streams = [target.generate(prompt, job.params) for prompt in job.prompts]
        replies = list(map(_reply_of_result, await together(*map(Result.collect, streams))))
    return Outcome(replies, time.perf_counter() - began)


async def through_client(url: str, job: Job) -> Outcome:
    async with Client(url) as client:
        return await through_methods(client, job)


async def through_http(url: str, job: Job) -> Outcome:
    """Completions are streamed, and embeddings are asked for in one request."""
    bodies = msgspec.json.Decoder(_Body)
    firsts = []

    async def stream(prompt: list[int]) -> Reply:
        body = _completion(prompt, job.params)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        events = []
        async with pool.post(_COMPLETIONS, json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if not events:
                        firsts.append(time.perf_counter() - began)
                    events.append(bodies.decode(line.removeprefix(b"data:")))
        return _reply_of_bodies(events)

    async with session(url) as pool:
        began = time.perf_counter()
        if job.params is None:
            async with pool.post(_EMBEDDINGS, json={"input": job.prompts}) as response:
                data = bodies.decode(await response.read()).data
            replies = [Reply(embedding=entry.embedding) for entry in data]
        else:
            replies = await together(*map(stream, job.prompts))
        return Outcome(replies, time.perf_counter() - began, max(firsts, default=None))


async def through_batch(engine: Engine, job: Job) -> Outcome:
    """From file to file."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "requests.jsonl")
        target = Path(folder, "results.jsonl")
        if job.params is None:
            write_requests(source, ({"input": prompt} for prompt in job.prompts), _EMBEDDINGS)
        else:
            write_requests(source, (_completion(prompt, job.params) for prompt in job.prompts))
        seconds, _ = await timed(run_batch(engine, source, target))
        written = msgspec.json.Decoder(_Row).decode_lines(target.read_bytes())
    written.sort(key=lambda row: int(row.custom_id))
    bodies = [row.response.body if row.response else _Body(error=row.error) for row in written]
    return Outcome([_reply_of_bodies([body]) for body in bodies], seconds)


def _completion(prompt: list[int], params: SamplingParams) -> dict[str, Any]:
    """In OpenAI's own fields where it has them, which vLLM reads too."""
    body = {"prompt": prompt, **msgspec.to_builtins(params)}
    if schema := body.pop("json_schema", None):
        named = {"name": "reply", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if body.pop("prompt_logprobs", None) is not None:
        body["echo"] = True
    return body


def _reply_of_result(result: Result) -> Reply:
    entries = [*(result.prompt_logprobs or []), *(result.logprobs or [])]
    logprobs = [entry.logprob for entry in entries if entry]
    return Reply(text=result.text, tokens=len(result.token_ids), logprobs=logprobs)


def _reply_of_bodies(bodies: list[_Body]) -> Reply:
    reply = Reply()
    for body in bodies:
        if body.error:
            raise RuntimeError(f"the request failed: {body.error}")
        if body.usage:
            reply.tokens = body.usage.completion_tokens
        if body.data:
            reply.embedding = body.data[0].embedding
        for choice in body.choices:
            reply.text += choice.text
            if choice.logprobs:
                reply.logprobs += [one for one in choice.logprobs.token_logprobs if one is not None]
    return reply
