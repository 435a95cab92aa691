"""Hocket beside transformers' `generate` on the CPU, in interleaved pairs.

transformers gets each group of simultaneous requests as one batch. The prompts are of one length,
so it pads nothing.
"""

import argparse
import statistics
import time

import torch
import transformers
import uvloop

from hocket import Engine, EngineConfig, SamplingParams
from hocket.bench.measure import measure, warm_up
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


def peer_rate(
    model: transformers.PreTrainedModel, workload: Workload, prompts: list[list[int]]
) -> float:
    start = time.perf_counter()
    for first in range(0, len(prompts), workload.at_once):
        generate(model, prompts[first : first + workload.at_once], workload.tokens_out)
    return workload.counted_tokens / (time.perf_counter() - start)


async def compare(arguments: argparse.Namespace) -> None:
    peer = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    async with Engine(EngineConfig(model=arguments.model, device="cpu")) as engine:
        vocab_size = engine.info.vocab_size
        greedy = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True)
        (ours,) = await engine.complete(["The capital of France is"], greedy)
        (theirs,) = generate(peer, [ours.prompt_token_ids], 16)
        if arguments.dtype == "float32" and ours.token_ids != theirs:
            raise SystemExit(f"The outputs differ: {ours.token_ids} against {theirs}")

        print(f"{'workload':<10}{'hocket':>10}{'transformers':>14}{'ratio':>8}  each pair")
        for name in arguments.workload or ["single", "chat"]:
            workload = WORKLOADS[name]
            pairs = []
            await warm_up(engine.generate, workload, vocab_size)
            generate(peer, workload.prompts(vocab_size, 0)[: workload.at_once], 4)
            for repeat in range(arguments.repeats):
                prompts = workload.prompts(vocab_size, hash((workload.tokens_in, repeat)))
                measured = await measure(engine.generate, workload, prompts)
                pairs.append((measured.tokens_per_second, peer_rate(peer, workload, prompts)))
            hocket, other = map(statistics.median, zip(*pairs, strict=True))
            ratios = [a / b for a, b in pairs]
            print(
                f"{name:<10}{hocket:>10.1f}{other:>14.1f}{statistics.median(ratios):>8.2f} ",
                *(f"{ratio:.2f}" for ratio in ratios),
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", action="append", choices=WORKLOADS.keys() - {"host"})
    parser.add_argument("--dtype", default="float32", help="of transformers' model")
    parser.add_argument("--repeats", type=int, default=3)
    uvloop.run(compare(parser.parse_args()))
