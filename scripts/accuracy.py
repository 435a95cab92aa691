"""How far Hocket at its default dtype, and transformers in bf16, are from transformers in fp32.

The text is Python's help topics. Each token's logprob is compared, given the text before it.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
import uvloop

from hocket import Engine, EngineConfig, SamplingParams

Scores = tuple[torch.Tensor, torch.Tensor]  # of each position: the logprob, and the likeliest token


@torch.inference_mode()
def by_transformers(name: str, dtype: str, passages: torch.Tensor) -> Scores:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    logprobs = []
    best = []
    for ids in passages:
        rows = model(ids[None]).logits[0, :-1].float().log_softmax(1)
        logprobs.append(rows.gather(1, ids[1:, None]).flatten())
        best.append(rows.argmax(1))
    return torch.cat(logprobs), torch.cat(best)


async def by_hocket(name: str, passages: torch.Tensor) -> Scores:
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    async with Engine(EngineConfig(name, executor="local")) as engine:
        results = await engine.complete(passages.tolist(), params)
    entries = [entry for result in results for entry in result.prompt_logprobs[1:]]
    best = [max(entry.top, key=entry.top.get) for entry in entries]
    return torch.tensor([entry.logprob for entry in entries]), torch.tensor(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=8, help="of 512 tokens each")
    arguments = parser.parse_args()
    name = arguments.model
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(topics.values())[:200_000])
    passages = torch.tensor(ids["input_ids"][: arguments.passages * 512]).view(-1, 512)

    exact = by_transformers(name, "float32", passages)
    runs = {
        "transformers, fp32": exact,
        "transformers, bf16": by_transformers(name, "bfloat16", passages),
        "Hocket": uvloop.run(by_hocket(name, passages)),
    }
    print("| | Mean error | Worst error | Same likeliest token | Perplexity |")
    print("|---|--:|--:|--:|--:|")
    for label, (logprobs, best) in runs.items():
        errors = (logprobs - exact[0]).abs()
        same = (best == exact[1]).float().mean()
        perplexity = (-logprobs.mean()).exp()
        cells = f"{errors.mean():.2g} | {errors.max():.2g} | {same:.1%} | {perplexity:.3f}"
        print(f"| {label} | {cells} |")


if __name__ == "__main__":
    main()
