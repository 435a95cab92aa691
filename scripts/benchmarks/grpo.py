"""Trains with TRL's GRPO, on Hocket's roll-outs or on TRL's own, and prints reward and step time.

The reward is the share of a reply's characters that are digits. The time of the roll-outs includes
sending the weights.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import datasets
import peft
import torch
import trl

import hocket.trl
from benchmarks.harness import options
from benchmarks.harness.tables import print_header, print_row
from hocket import LLM

TOPICS = ["the sea", "a train", "winter", "a city", "bread", "the moon", "a dog", "music"]
STEPS_IN_A_MEAN = 5


def digits(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    texts = [messages[0]["content"] for messages in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def recorded(work: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        began = time.perf_counter()
        result = work(*args)
        seconds.append(time.perf_counter() - began)
        return result

    return call


def train(arguments: argparse.Namespace, stack: ExitStack) -> None:
    on_cpu = not torch.cuda.is_available()
    config = trl.GRPOConfig(
        stack.enter_context(tempfile.TemporaryDirectory()),
        max_steps=arguments.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=arguments.tokens,
        learning_rate=5e-4 if arguments.lora else 2e-5,
        lr_scheduler_type="constant",
        use_cpu=on_cpu,
        gradient_checkpointing=False,
        vllm_enable_sleep_mode=arguments.sleep,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = [[{"role": "user", "content": f"Give a figure about {each}."}] for each in TOPICS]
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    make: Any = trl.GRPOTrainer
    if arguments.rollouts == "hocket":
        share = {} if on_cpu else {"gpu_memory_utilization": 0.3}
        llm = stack.enter_context(LLM(arguments.model, enable_lora=arguments.lora, **share))
        make = partial(hocket.trl.GRPOTrainer, llm=llm)
    trainer = make(
        arguments.model,
        digits,
        config,
        datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=adapter if arguments.lora else None,
    )
    rollouts: list[float] = []
    trainer._generate = recorded(trainer._generate, rollouts)
    output = trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print_header(["Roll-outs"], ["Reward at first", "At last", "A step, s", "Of it, roll-outs"])
    print_row(
        arguments.rollouts,
        f"{statistics.mean(rewards[:STEPS_IN_A_MEAN]):.3f}",
        f"{statistics.mean(rewards[-STEPS_IN_A_MEAN:]):.3f}",
        f"{output.metrics['train_runtime'] / arguments.steps:.2f}",
        f"{statistics.mean(rollouts):.2f}",
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rollouts", choices=["hocket", "trl"])
    options.add_model(parser)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    parser.add_argument("--sleep", action="store_true", help="sleep while the trainer works")


def run(arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        train(arguments, stack)
