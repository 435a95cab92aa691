import pytest
import torch
import transformers

from tests.support.engines import cases, greedy, running

GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n"]
TOKENS = 12


@pytest.mark.parametrize("name", cases([GPT2, GRANITE], quick=[GPT2]))
async def test_real_weights_give_transformers_tokens(name):
    async with running(name, max_model_len=64, max_num_seqs=2) as engine:
        results = await engine.complete(TEXTS, greedy(TOKENS))

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text, result in zip(TEXTS, results, strict=True):
        inputs = tokenizer(text, return_tensors="pt")
        expected = model.generate(
            **inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None
        )
        assert result.prompt_token_ids + result.token_ids == expected[0].tolist()
