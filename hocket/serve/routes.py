"""The routes that one model answers: the APIs', and those of `Client`."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from starlette.responses import PlainTextResponse

from hocket import wire
from hocket.api.body import Fields, Json
from hocket.api.openai.read import read_chat_options, read_embedding
from hocket.api.routes import PATHS
from hocket.api.service import Service, with_lora
from hocket.chat.parts import with_parts
from hocket.engine import Engine
from hocket.engine.context import RequestContext
from hocket.engine.jobs import Job
from hocket.outputs import Chunk
from hocket.params import SamplingParams
from hocket.runtime.errors import WeightsChangedError
from hocket.serve.calls import Call
from hocket.serve.replies import Reply, Streamed, json_response


class ModelRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._service = Service(engine)

    def card(self, lora: str | None = None) -> Json:
        engine = self._engine
        return {
            "id": lora or engine.config.name,
            "parent": lora and engine.config.name,
            "max_model_len": engine.info.max_model_len,
            "capacity": engine.capacity,
            "fingerprint": engine.fingerprint_of(lora),
            "is_sleeping": bool(engine.sleeping),
        }

    def cards(self) -> Json:
        """The model's, with its adapters' in `loras`."""
        return self.card() | {"loras": {name: self.card(name) for name in self._engine.loras}}

    async def reply(self, call: Call, context: RequestContext) -> Reply:
        """The call's `model` is this one, or one of its adapters."""
        return await ROUTES[call.method, call.path](self, call.body, context)

    async def _api(self, body: Json, context: RequestContext, path: str) -> Reply:
        reply = await self._service.answer(path, body, context)
        if isinstance(reply, str):
            return PlainTextResponse(reply)
        return json_response(reply) if isinstance(reply, dict) else Streamed(reply)

    async def _generate(self, body: Json, context: RequestContext) -> Reply:
        fields = Fields(body)
        prompt = fields.need("prompt", str | list | wire.Embeds)
        if isinstance(prompt, wire.Embeds):
            prompt = prompt.array()
        check = partial(self._engine.validator.completion, prompt, self._params(fields))
        return await self._chunks(check, fields, context)

    async def _chat(self, body: Json, context: RequestContext) -> Reply:
        fields = Fields(body)
        messages = fields.need("messages", list)
        options = read_chat_options(fields)
        check = partial(self._engine.validator.chat, messages, self._params(fields), options)
        return await self._chunks(check, fields, context)

    async def _chunks(
        self, check: Callable[[], Awaitable[Job]], fields: Fields, context: RequestContext
    ) -> Streamed:
        generated = fields.take("generated", list[list[int] | None])
        checksum = fields.take("prompt_checksum", int)
        fields.finish()
        self._engine.check_decoding()
        job = await check()
        if checksum is not None and checksum != wire.prompt_checksum(job.shown_prompt):
            raise WeightsChangedError("the model now makes another prompt of this request")
        if generated is not None:
            job = self._engine.validator.resumed(job, generated)
        chunks = with_parts(self._engine.run([job], context=context), job.form)
        if resumed := sum(map(bool, generated or ())):
            chunks = _after(resumed, chunks)
        return Streamed(chunks)

    async def _embed(self, body: Json, context: RequestContext) -> Reply:
        fields = Fields(body)
        lora = self._service.take_lora(fields)
        request = replace(read_embedding(fields), lora=lora)
        jobs = await self._service.embedding_jobs(request, "inputs")
        return Streamed(self._engine.run(jobs, context=context))

    async def _model(self, body: Json, _: RequestContext) -> Reply:
        return json_response(self.card(self._service.take_lora(Fields(body))))

    def _params(self, fields: Fields) -> SamplingParams:
        return with_lora(fields.params(), self._service.take_lora(fields))


ROUTES: dict[tuple[str, str], Callable[[ModelRoutes, Json, RequestContext], Awaitable[Reply]]] = {
    **{("POST", path): partial(ModelRoutes._api, path=path) for path in PATHS},
    ("POST", f"{wire.PREFIX}/generate"): ModelRoutes._generate,
    ("POST", f"{wire.PREFIX}/chat"): ModelRoutes._chat,
    ("POST", f"{wire.PREFIX}/embed"): ModelRoutes._embed,
    ("GET", f"{wire.PREFIX}/model"): ModelRoutes._model,
}


def will_stream(call: Call) -> bool:
    is_of_client = call.path.removeprefix(wire.PREFIX) in ("/generate", "/chat", "/embed")
    return is_of_client or call.body.get("stream") in (True, "true")


async def _after(count: int, chunks: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
    """The parser must see what a resumed choice has given already, and its caller must not."""
    async with aclosing(chunks):
        for _ in range(count):
            await anext(chunks)
        async for chunk in chunks:
            yield chunk
