"""Ray Serve LLM and Ray Data LLM on the CPU, as `launches.ray_llm` launches them.

It runs in an environment of theirs, with the pair of Ray and vLLM that Ray pins, and no Hocket:

    scripts/setup-vllm VENV 0.29.0 'ray[serve,data]==2.60.1' torch jsonref jsonschema
"""

import argparse
import json
import os
import signal
from pathlib import Path
from typing import Any

import ray

# It uses every core all the same, and Ray's own tasks need one.
BUNDLES = {"bundles": [{"CPU": 0.01, "GPU": 0}]}


def serve_model(arguments: argparse.Namespace) -> None:
    from ray import serve
    from ray.serve.llm import LLMConfig, build_openai_app

    quiet = {"logging_config": {"log_level": "WARNING", "enable_access_log": False}}
    config = LLMConfig(
        model_loading_config={"model_id": "model", "model_source": arguments.model},
        accelerator_config={"kind": "cpu"},
        placement_group_config=BUNDLES,
        engine_kwargs=arguments.engine,
        log_engine_metrics=False,
        deployment_config={"num_replicas": 1, "ray_actor_options": {"num_cpus": 0}, **quiet},
    )
    ingress = {"num_replicas": arguments.ingresses, "ray_actor_options": {"num_cpus": 0}, **quiet}
    serve.start(http_options={"host": arguments.host, "port": arguments.port}, **quiet)
    serve.run(build_openai_app({"llm_configs": [config], "ingress_deployment_config": ingress}))

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    def health() -> str:
        return "ok"

    serve.run(health.bind(), name="health", route_prefix="/health")
    signal.pause()


def process_rows(arguments: argparse.Namespace) -> None:
    """The prompts are token ids, so only the engine's stage is needed."""
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    config = vLLMEngineProcessorConfig(
        model_source=arguments.model,
        engine_kwargs=arguments.engine,
        placement_group_config=BUNDLES,
        log_engine_metrics=False,
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
    )

    def request(row: dict[str, Any]) -> dict[str, Any]:
        return {
            "prompt": "",
            "tokenized_prompt": row["prompt"],
            "sampling_params": row["sampling_params"],
        }

    def result(row: dict[str, Any]) -> dict[str, Any]:
        return {"id": row["id"], "tokens": row["num_generated_tokens"]}

    process = build_processor(config, preprocess=request, postprocess=result)
    table = ray.data.read_parquet(arguments.table)
    process(table).write_parquet(str(arguments.output / "results"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("engine", type=json.loads, help="vLLM's arguments")
    commands = parser.add_subparsers(required=True)
    serving = commands.add_parser("serve")
    serving.add_argument("--ingresses", type=int, default=1)
    serving.add_argument("--host")
    serving.add_argument("--port", type=int)
    serving.set_defaults(run=serve_model)
    processing = commands.add_parser("data")
    processing.add_argument("table")
    processing.add_argument("output", type=Path)
    processing.set_defaults(run=process_rows)
    arguments = parser.parse_args()
    if os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        parser.error("without the variables of `launches.ray_llm`, Ray would listen on the network")
    ray.init("local", include_dashboard=False)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
