"""Trains with TRL's GRPO, on Hocket's roll-outs or on TRL's own, and prints reward and step time.

The reward is the share of a reply's characters that are digits.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # The hub's library reads this on import.

import datasets
import peft
import torch
import trl

import hocket.trl
from hocket import LLM

TOPICS = ["the sea", "a train", "winter", "a city", "bread", "the moon", "a dog", "music"]
STEPS_IN_A_MEAN = 5


def digits(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    texts = [messages[0]["content"] for messages in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def timed(work: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        began = time.perf_counter()
        result = work(*args)
        seconds.append(time.perf_counter() - began)
        return result

    return run


def train(args: argparse.Namespace, stack: ExitStack) -> None:
    on_cpu = not torch.cuda.is_available()
    config = trl.GRPOConfig(
        stack.enter_context(tempfile.TemporaryDirectory()),
        max_steps=args.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=args.tokens,
        learning_rate=5e-4 if args.lora else 2e-5,
        lr_scheduler_type="constant",
        use_cpu=on_cpu,
        gradient_checkpointing=False,
        vllm_enable_sleep_mode=args.sleep,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = [[{"role": "user", "content": f"Give a figure about {each}."}] for each in TOPICS]
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    make: Any = trl.GRPOTrainer
    if args.rollouts == "hocket":
        share = {} if on_cpu else {"gpu_memory_utilization": 0.3}
        llm = stack.enter_context(LLM(args.model, enable_lora=args.lora, **share))
        make = partial(hocket.trl.GRPOTrainer, llm=llm)
    trainer = make(
        args.model,
        digits,
        config,
        datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=adapter if args.lora else None,
    )
    rollouts: list[float] = []
    trainer._generate = timed(trainer._generate, rollouts)
    output = trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(
        f"{args.rollouts}: reward {statistics.mean(rewards[:STEPS_IN_A_MEAN]):.3f} at first, "
        f"{statistics.mean(rewards[-STEPS_IN_A_MEAN:]):.3f} at last; "
        f"{output.metrics['train_runtime'] / args.steps:.2f} s a step, "
        f"of which {statistics.mean(rollouts):.2f} s for roll-outs and sending weights"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollouts", choices=["hocket", "trl"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    parser.add_argument("--sleep", action="store_true", help="sleep while the trainer works")
    with ExitStack() as stack:
        train(parser.parse_args(), stack)


if __name__ == "__main__":
    main()
