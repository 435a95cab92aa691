"""A model that has a deployment of its own, as the gateway sees it.

Requests go through Serve, which balances, counts and drains them. Questions go to the model's
fleet, since they must neither wait for a replica nor make the autoscaler start one.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from hocket.actors.hosts.serve_internals import deployment_actors
from hocket.actors.tasks import off_loop
from hocket.api.body import Json
from hocket.engine.context import RequestContext
from hocket.outputs import Stats
from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError, OverloadedError
from hocket.serve.calls import Call
from hocket.serve.fleet import fleet_name
from hocket.serve.replies import Relayed, Reply
from hocket.serve.routes import will_stream

_CONTROLLER_SECONDS = 2


async def survey(deployment: str, fleet: str, method: str) -> tuple[dict[str, Any], str | None]:
    """The answers of a deployment's replicas, old and new, and why one could not load."""
    answers: dict[str, Any] = {}
    failure = None
    for actor in await _fleets(deployment, fleet):
        with suppress(RayError):
            answers |= await actor.survey.remote(method)
            failure = await actor.failure.remote() or failure
    return answers, failure


async def _fleets(deployment: str, fleet: str) -> list[Any]:
    application = serve.get_replica_context().app_name
    return await asyncio.to_thread(deployment_actors, application, deployment, fleet)


class RemoteModel:
    def __init__(self, config: EngineConfig, handle: DeploymentHandle) -> None:
        self.config = config
        self._handle: Any = handle
        self._streaming: Any = handle.options(stream=True)

    async def reply(self, call: Call, _: RequestContext) -> Reply:
        return Relayed(self.stream("relay", call), will_stream(call))

    async def call(self, method: str, *args: Any, **options: Any) -> Any:
        with self._translating_errors():
            return await getattr(self._handle, method).remote(*args, **options)

    async def stream(self, method: str, *args: Any, **options: Any) -> AsyncGenerator[Any, None]:
        with self._translating_errors():
            response = getattr(self._streaming, method).remote(*args, **options)
            try:
                async for item in response:
                    if isinstance(item, EngineError):
                        raise item
                    yield item
            except (asyncio.CancelledError, GeneratorExit):
                response.cancel()
                raise

    async def status(self) -> Json:
        statuses, failure = await self._survey("status")
        if statuses:
            return min(statuses.values(), key=lambda each: "error" in each)
        with suppress(TimeoutError, RayError, KeyError):  # Serve's controller may be away.
            async with asyncio.timeout(_CONTROLLER_SECONDS):
                failure = failure or await off_loop(self._why_none_answers)
        return {"error": failure} if failure else {}

    def _why_none_answers(self) -> str | None:
        """None while it is starting or scaled to zero, since requests then wait."""
        application = serve.status().applications[serve.get_replica_context().app_name]
        deployment = application.deployments.get(self._handle.deployment_name)
        if deployment is None or deployment.status in ("DEPLOY_FAILED", "UNHEALTHY"):
            return "its Serve replicas have failed; `serve status` has the cause"
        return (
            "its Serve replicas do not answer" if "RUNNING" in deployment.replica_states else None
        )

    async def all_stats(self) -> dict[str, Stats]:
        return (await self._survey("stats"))[0]

    async def loras(self) -> dict[str, str | None]:
        """Before its first replica has started, those that it is going to read."""
        plans = []
        if self.config.enable_lora:
            for actor in await _fleets(self._handle.deployment_name, fleet_name(0)):
                with suppress(RayError):
                    plans.append(await actor.plan.remote())
        if not any(plans):
            return dict(self.config.lora_modules or {})
        return {name: root for plan in plans if plan for name, root in plan.roots.items()}

    async def _survey(self, method: str) -> tuple[dict[str, Any], str | None]:
        return await survey(self._handle.deployment_name, fleet_name(0), method)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        name = self.config.name
        try:
            yield
        except BackPressureError:
            raise OverloadedError(f"the queue of {name} is full") from None
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise EngineError(f"a Serve replica of {name} has died") from error
        except RayServeException as error:
            raise EngineError(f"{name} has no Serve replica: {error}") from error
