"""TRL's GRPO trainer samples from the weights that it trains."""

import datasets
import peft
import pytest
import torch
import trl

from hocket import LLM, SamplingParams
from hocket.trl import ADAPTER, GRPOTrainer

PROMPTS = datasets.Dataset.from_dict({"prompt": ["ab", "cd"]})
GAP = "sampling/sampling_logp_difference/max"


def letters(completions, **_):
    return [float(sum(map(str.isalpha, text))) for text in completions]


def start(model, **settings):
    return LLM(model, executor="local", dtype="float32", kv_cache_tokens=1024, **settings)


def trainer_of(llm, folder, peft_config=None, **options):
    config = trl.GRPOConfig(
        str(folder),
        max_steps=3,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        learning_rate=0.01,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return GRPOTrainer(llm.config.model, letters, config, PROMPTS, peft_config=peft_config, llm=llm)


@pytest.mark.parametrize(
    ("adapter", "enable_lora", "sleeps"),
    [
        (False, False, False),
        pytest.param(False, False, True, marks=pytest.mark.exhaustive),
        (True, True, True),
        pytest.param(True, False, False, marks=pytest.mark.exhaustive),
    ],
)
def test_the_engine_has_the_trainers_logprobs_at_every_step(
    llama, tmp_path, adapter, enable_lora, sleeps
):
    config = peft.LoraConfig(target_modules="all-linear") if adapter else None
    with start(llama, enable_lora=enable_lora, logprobs_mode="processed_logprobs") as llm:
        trainer = trainer_of(llm, tmp_path, config, temperature=0.8, vllm_enable_sleep_mode=sleeps)
        assert bool(llm.sleeping) == sleeps
        if not sleeps:
            llm.sleep()  # Its owner may have put it to sleep.
        trainer.train()
        steps = [entry for entry in trainer.state.log_history if GAP in entry]
        assert len(steps) == 3
        assert all(step["grad_norm"] > 0 and step[GAP] < 1e-3 for step in steps)
        ids = [5, 6, 7]
        params = SamplingParams(
            max_tokens=0, prompt_logprobs=0, lora=ADAPTER if enable_lora else None
        )
        (result,) = llm.generate(ids, params)
    trained = trainer.model(torch.tensor([ids])).logits[0, 1].log_softmax(0)[7]
    assert result.prompt_logprobs[2].logprob == pytest.approx(trained.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("raw_logprobs", {"temperature": 0.7}, "processed_logprobs"),
        ("processed_logprobs", {"top_p": 0.9}, "with top_p"),
        ("raw_logprobs", {"use_vllm": True}, "use_vllm"),
        ("raw_logprobs", {"generation_kwargs": {"num_beams": 2}}, "num_beams"),
    ],
)
def test_what_would_train_wrongly_is_refused(llama, tmp_path, mode, options, message):
    with start(llama, logprobs_mode=mode) as llm, pytest.raises(ValueError, match=message):
        trainer_of(llm, tmp_path, **options)
