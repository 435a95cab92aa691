"""A small RL loop: sample with Hocket, take a policy-gradient step, and swap the weights in."""

import sys

import torch
import transformers

from hocket import LLM, SamplingParams

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"

policy = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-5)
# In 16 bits, steps this small would be rounded away.
with LLM(MODEL, dtype="float32", logprobs_mode="processed_logprobs") as llm:
    for step in range(3):
        params = SamplingParams(n=8, max_tokens=12, logprobs=0, ignore_eos=True, seed=step)
        (group,) = llm.generate("My favourite numbers are", params, progress=False)
        llm.sleep(level=2)  # The trainer has the device's memory to itself.
        rewards = torch.tensor([float(sum(map(str.isdigit, c.text))) for c in group.choices])

        ids = torch.tensor([group.prompt_token_ids + c.token_ids for c in group.choices])
        logits = policy(ids).logits[:, -13:-1]
        trained = logits.log_softmax(2).gather(2, ids[:, -12:, None]).squeeze(2)
        sampled = torch.tensor([[entry.logprob for entry in c.logprobs] for c in group.choices])
        advantages = (rewards - rewards.mean()).unsqueeze(1)
        (-advantages * (trained - sampled).exp()).mean().backward()
        optimiser.step()
        optimiser.zero_grad()

        llm.wake_up()
        version = llm.update_weights(policy.named_parameters())
        gap = (trained - sampled).abs().max()
        print(f"weights {version}: reward {rewards.mean():.2f}, logprob gap {gap:.5f}")
