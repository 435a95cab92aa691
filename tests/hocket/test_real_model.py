import transformers

from tests.support.checkpoints import REAL_MODEL
from tests.support.engines import greedy, running, whole
from tests.support.reference import judged


async def test_the_default_dtype_is_closer_to_fp32_than_transformers_in_bf16():
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    messages = [{"role": "user", "content": "Say 你好 🙂, then name the capital of France."}]
    params = greedy(24, logprobs=3, prompt_logprobs=0)
    async with running(REAL_MODEL, dtype="auto") as engine:
        result = await whole(engine.chat(messages, params))
    templated = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert result.prompt_token_ids == templated["input_ids"]
    assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    verdict = judged(engine.config, "bfloat16", [result])
    assert verdict.found.median <= verdict.yardstick.median
    assert verdict.found.worst <= verdict.yardstick.worst
