"""Hocket beside transformers' `generate` on the CPU, in interleaved pairs.

transformers gets each group of simultaneous requests as one batch. The prompts are of one length,
so it pads nothing.
"""

import argparse
import statistics
import time
from functools import partial

import torch
import transformers

from benchmarks.harness import options
from benchmarks.harness.engines import greedy, workload_rate
from benchmarks.harness.tables import print_header, print_row, ratio
from benchmarks.harness.turns import take_turns
from hocket import Engine, EngineConfig
from hocket.bench.measure import warm_up
from hocket.bench.workloads import WORKLOADS, Workload


def generate(
    model: transformers.PreTrainedModel, prompts: list[list[int]], tokens: int
) -> list[list[int]]:
    ids = torch.tensor(prompts)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    assert output.shape[1] == ids.shape[1] + tokens
    return output[:, ids.shape[1] :].tolist()


async def peer_rate(model: transformers.PreTrainedModel, workload: Workload, seed: int) -> float:
    prompts = workload.prompts(model.config.vocab_size, seed)
    start = time.perf_counter()
    for first in range(0, len(prompts), workload.at_once):
        generate(model, prompts[first : first + workload.at_once], workload.tokens_out)
    return workload.counted_tokens / (time.perf_counter() - start)


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    offered = [name for name in WORKLOADS if name not in ("agent", "host")]
    parser.add_argument("--workload", nargs="+", choices=offered, default=["single", "chat"])
    parser.add_argument("--dtype", default="float32", help="of transformers' model")
    options.add_turns(parser, 3)


async def run(arguments: argparse.Namespace) -> None:
    peer = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    async with Engine(EngineConfig(model=arguments.model, device="cpu")) as engine:
        vocab_size = engine.info.vocab_size
        (ours,) = await engine.complete(["The capital of France is"], greedy(16))
        (theirs,) = generate(peer, [ours.prompt_token_ids], 16)
        if arguments.dtype == "float32" and ours.token_ids != theirs:
            raise SystemExit(f"The outputs differ: {ours.token_ids} against {theirs}")

        print_header(["Workload"], ["Hocket, tokens/s", "transformers", "Hocket / transformers"])
        for name in arguments.workload:
            workload = WORKLOADS[name]
            await warm_up(engine.generate, workload, vocab_size)
            generate(peer, workload.prompts(vocab_size, 0)[: workload.at_once], 4)
            trials = {
                "ours": partial(workload_rate, name, engine),
                "theirs": partial(peer_rate, peer, workload),
            }
            rates = (await take_turns(trials, arguments.turns)).values()
            print_row(name, *(f"{statistics.median(each):.1f}" for each in rates), ratio(*rates))
