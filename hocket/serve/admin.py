"""The routes that need the admin key: weights, adapters and sleep. vLLM's have its shapes."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from starlette.responses import PlainTextResponse, Response

from hocket import wire
from hocket.api.body import Fields
from hocket.api.errors import NotFoundError, blaming
from hocket.engine.streams import PauseMode
from hocket.params import check_lora_name
from hocket.runtime.errors import InvalidRequestError
from hocket.serve.calls import Call
from hocket.serve.directory import Directory, Model
from hocket.serve.replies import json_response

_VLLM_NAMES = {"name": "lora_name", "source": "lora_path"}


class Admin:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    async def reply(self, call: Call) -> Response:
        return await ROUTES[call.method, call.path](self, Fields(call.body), call)

    async def model_for_lora(self, name: str, given: object) -> Model:
        """The one that is to get an adapter. Its name may stand for nothing else."""
        directory = self._directory
        check_lora_name("name", name)
        if directory.is_model(name):
            raise InvalidRequestError(f"name: {name!r} is the name of a model that is served")
        if given is None and len(directory.with_loras) == 1:
            model = directory.with_loras[0]
        else:
            model = await directory.find(given)
        await self._check_only_owner(name, model)
        return model

    async def load_lora(self, model: Model, name: str, source: Any, **options: Any) -> None:
        await model.call("load_lora", name, source, **options)
        try:  # Another model may have been given the name meanwhile.
            await self._check_only_owner(name, model)
        except InvalidRequestError:
            await model.call("unload_lora", name)
            raise

    async def owner_of_lora(self, name: str, given: object) -> Model:
        check_lora_name("name", name)
        wanted = None if given is None else await self._directory.find(given)
        for model in await self._directory.owners(name):
            if wanted in (None, model):
                return model
        raise NotFoundError(f"name: no adapter named {name!r} is loaded")

    async def _check_only_owner(self, name: str, model: Model) -> None:
        for other in await self._directory.owners(name):
            if other is not model:
                raise InvalidRequestError(f"name: {name!r} is an adapter of {other.config.name}")

    async def _named_model(self, fields: Fields, call: Call) -> Model:
        """It takes the last field."""
        name = fields.take("model", Any)
        fields.finish()
        model = await self._directory.find(name)
        call.model = model.config.name
        return model

    async def _update_weights(self, fields: Fields, call: Call) -> Response:
        source = _source(fields)
        revision = fields.take("revision", str)
        mode = fields.take("mode", PauseMode, "wait")
        model = await self._named_model(fields, call)
        version = await model.call("update_weights", source, mode, revision=revision)
        return json_response({"weights_version": version})

    async def _load_lora(self, fields: Fields, call: Call) -> Response:
        name = fields.need("name", str)
        source = _source(fields)
        options = {"config": fields.take("config", dict), "revision": fields.take("revision", str)}
        return await self._load(fields, call, name, source, **options)

    async def _load_lora_adapter(self, fields: Fields, call: Call) -> Response:
        name = fields.need("lora_name", str)
        source = fields.need("lora_path", str)
        replaces = fields.take("load_inplace", bool, False)
        fields.take("is_3d_lora_weight", bool)  # Tensors show their own layout.
        with blaming(_VLLM_NAMES):
            return await self._load(fields, call, name, source, replaces=replaces)

    async def _load(
        self, fields: Fields, call: Call, name: str, source: str | bytes, **options: Any
    ) -> Response:
        given = fields.take("model", Any)
        fields.finish()
        model = await self.model_for_lora(name, given)
        call.model = model.config.name
        await self.load_lora(model, name, source, **options)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_lora(self, fields: Fields, call: Call, field: str = "name") -> Response:
        name = fields.need(field, str)
        given = fields.take("model", Any)
        fields.finish()
        model = await self.owner_of_lora(name, given)
        call.model = model.config.name
        await model.call("unload_lora", name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def _unload_lora_adapter(self, fields: Fields, call: Call) -> Response:
        fields.take("lora_int_id", int)  # vLLM goes by the name too.
        with blaming(_VLLM_NAMES):
            return await self._unload_lora(fields, call, "lora_name")

    async def _sleep(self, fields: Fields, call: Call) -> Response:
        level = fields.take("level", Literal[1, 2], 1, strict=False)
        mode = fields.take("mode", PauseMode, "wait")
        model = await self._named_model(fields, call)
        await model.call("sleep", level, mode)
        return json_response({"status": "sleeping", "level": level})

    async def _wake_up(self, fields: Fields, call: Call) -> Response:
        if fields.peek("tags") is not None:
            raise InvalidRequestError(
                "tags: is not supported; update the weights during the sleep, and then wake all"
            )
        model = await self._named_model(fields, call)
        await model.call("wake_up")
        lacks_weights = (await model.status()).get("is_sleeping")
        return json_response({"status": "sleeping" if lacks_weights else "awake", "tags": None})


def _source(fields: Fields) -> str | bytes:
    """A path or a hub id; or, in an upload, a safetensors file."""
    return fields.need("source", bytes if isinstance(fields.peek("source"), bytes) else str)


ROUTES: dict[tuple[str, str], Callable[[Admin, Fields, Call], Awaitable[Response]]] = {
    ("POST", wire.UPDATE_PATH): Admin._update_weights,
    ("POST", wire.LOAD_LORA_PATH): Admin._load_lora,
    ("POST", wire.UNLOAD_LORA_PATH): Admin._unload_lora,
    ("POST", "/v1/load_lora_adapter"): Admin._load_lora_adapter,
    ("POST", "/v1/unload_lora_adapter"): Admin._unload_lora_adapter,
    ("POST", wire.SLEEP_PATH): Admin._sleep,
    ("POST", wire.WAKE_PATH): Admin._wake_up,
}
