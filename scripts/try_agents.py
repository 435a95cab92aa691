"""Usage: try_agents.py URL MODEL

Runs agents of pydantic-ai and of the OpenAI Agents SDK against a server, at their defaults and
with no tracing. Each must make a forced call or give structured output, streamed and not.
It needs those two packages and not Hocket: `scripts/test-agents` sets them up.
"""

import asyncio
import os
import sys
from typing import Any, Literal

import agents
import openai
import pydantic
import pydantic_ai

City = Literal["Paris", "Rome"]
QUESTION = "Is the Louvre in Paris or in Rome?"


class Place(pydantic.BaseModel):
    city: City


async def try_pydantic_ai(model: str) -> None:
    """Its plain `output_type` is a forced call."""
    output_types: list[Any] = [Place]
    if not model.startswith("anthropic:"):  # There it sends a schema only to Claude's models.
        output_types.append(pydantic_ai.NativeOutput(Place))
    for output_type in output_types:
        agent: Any = pydantic_ai.Agent(model, output_type=output_type)
        first = await agent.run(QUESTION)
        async with agent.run_stream("Are you sure?", message_history=first.all_messages()) as run:
            second = await run.get_output()
        assert isinstance(first.output, Place) and isinstance(second, Place)
        print(f"pydantic-ai, {model}: {first.output}, then {second}")


async def try_agents_sdk(model: Any) -> None:
    calls = []

    @agents.function_tool
    def has_louvre(city: City) -> str:
        """Says whether the Louvre is in a city."""
        calls.append(city)
        return "Yes." if city == "Paris" else "No."

    agent = agents.Agent(
        name="guide",
        model=model,
        tools=[has_louvre],
        output_type=Place,
        model_settings=agents.ModelSettings(tool_choice="required"),
    )
    whole = await agents.Runner.run(agent, QUESTION)
    streamed = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in streamed.stream_events():
        pass
    assert len(calls) >= 2
    assert isinstance(whole.final_output, Place) and isinstance(streamed.final_output, Place)
    print(f"Agents SDK, {type(model).__name__}: {calls}, then {whole.final_output}")


async def main(url: str, name: str) -> None:
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="none")
    os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="none")
    agents.set_tracing_disabled(True)
    for provider in "openai-chat", "openai-responses", "anthropic":
        await try_pydantic_ai(f"{provider}:{name}")
    for api in agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel:
        await try_agents_sdk(api(name, openai.AsyncOpenAI()))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
