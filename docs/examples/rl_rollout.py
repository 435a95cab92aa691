"""A small RL loop: sample with Hocket, take a policy-gradient step, and swap the weights in."""

import sys

import torch
import transformers
import uvloop

from hocket import Engine, EngineConfig, SamplingParams

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"


async def main() -> None:
    policy = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimiser = torch.optim.Adam(policy.parameters(), lr=1e-5)
    # In 16 bits, steps this small would be rounded away.
    config = EngineConfig(MODEL, dtype="float32", logprobs_mode="processed_logprobs")
    async with Engine(config) as engine:
        for step in range(3):
            params = SamplingParams(n=8, max_tokens=12, logprobs=0, ignore_eos=True, seed=step)
            (group,) = await engine.complete(["My favourite numbers are"], params)
            rewards = torch.tensor([float(sum(map(str.isdigit, c.text))) for c in group.choices])

            ids = torch.tensor([group.prompt_token_ids + c.token_ids for c in group.choices])
            logits = policy(ids).logits[:, -13:-1]
            trained = logits.log_softmax(2).gather(2, ids[:, -12:, None]).squeeze(2)
            sampled = torch.tensor([[entry.logprob for entry in c.logprobs] for c in group.choices])
            advantages = (rewards - rewards.mean()).unsqueeze(1)
            (-advantages * (trained - sampled).exp()).mean().backward()
            optimiser.step()
            optimiser.zero_grad()

            version = await engine.update_weights(policy.named_parameters())
            pause = (await engine.stats()).weights_pause_seconds
            gap = (trained - sampled).abs().max()
            print(f"weights {version}: reward {rewards.mean():.2f}, logprob gap {gap:.5f}", end="")
            print(f", pause {pause:.2f} s")


if __name__ == "__main__":
    uvloop.run(main())
