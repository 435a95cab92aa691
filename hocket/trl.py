"""TRL's GRPO trainer, with an `LLM` making its roll-outs.

The `LLM` takes the place that TRL keeps for vLLM, so tools, environments and the correction for
the sampler's logprobs all work. TRL's private names are used in this file alone.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import peft
import torch
import trl
from trl.generation.vllm_generation import VLLMGeneration

from hocket.llm import LLM
from hocket.models.weights.distributed import whole_tensor
from hocket.params import GRAMMAR_FIELDS, SamplingParams, check_params

ADAPTER = "trl-policy"

# These change a processed logprob in ways that the trainer's own does not follow.
_RESHAPING = (
    *GRAMMAR_FIELDS,
    "allowed_token_ids",
    "bad_words",
    "frequency_penalty",
    "logit_bias",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "top_k",
)


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, and `llm`. Each of the trainer's processes brings its own."""

    def __init__(self, *args: Any, llm: LLM, **kwargs: Any) -> None:
        if any(getattr(each, "use_vllm", False) for each in (*args, *kwargs.values())):
            raise ValueError("use_vllm must be off: llm makes the roll-outs")
        super().__init__(*args, **kwargs)
        if self.rollout_func:
            raise ValueError("rollout_func must not be given: llm makes the roll-outs")
        params = _sampling_params(self.args, self.eos_token_ids)
        if self.vllm_importance_sampling_correction:
            _check_comparable(params, llm.config.logprobs_mode)
            if self.loss_type == "vespo" and "token" not in self.vllm_importance_sampling_mode:
                raise ValueError("vespo needs a vllm_importance_sampling_mode that goes by token")
        self.vllm_generation = _Rollouts(self, llm, params)
        self.use_vllm = True
        self.vllm_mode = "server"  # in which TRL reads nothing of the engine itself
        self._last_loaded_step = -1

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Afterwards `llm` has the trained weights."""
        self._last_loaded_step = -1  # A checkpoint may bring other weights at the same step.
        output = super().train(*args, **kwargs)
        self.vllm_generation.sync_weights()
        self._last_loaded_step = self.state.global_step
        return output

    def _send_telemetry(self) -> None:
        """Nothing that Hocket starts reports its use."""


class _Rollouts(VLLMGeneration):
    """Inherits the gathering of weights from FSDP and DeepSpeed, and the merging of adapters."""

    def __init__(self, trainer: GRPOTrainer, llm: LLM, params: SamplingParams) -> None:
        super().__init__(trainer.model, trainer.accelerator, trainer.processing_class)
        self._llm = llm
        self._sends_adapter = llm.config.enable_lora and isinstance(self.model, peft.PeftModel)
        self._params = msgspec.structs.replace(
            params, lora=ADAPTER if self._sends_adapter else None
        )
        self._sleeps = trainer.args.vllm_enable_sleep_mode
        self.sleep()

    def _init_vllm(self) -> None:
        """The engine is running already."""

    def sync_weights(self) -> None:
        if self._llm.sleeping:
            torch.cuda.empty_cache()
            self._llm.wake_up()
        with torch.no_grad():
            if self._sends_adapter:
                config = self.model.peft_config[self._adapter_name]
                self._llm.load_lora(ADAPTER, list(self._adapter_tensors()), config=config)
            else:
                self._llm.update_weights(self._iter_model_params())

    def generate(
        self, prompts: list[list[int]], images: list[Any] | None, **_: Any
    ) -> tuple[Any, ...]:
        """TRL repeats a prompt for each member of its group, and the copies share their KV."""
        if images and any(images):
            raise ValueError("Hocket's GRPOTrainer does not take images")
        if self._llm.sleeping:
            self.sync_weights()
        # TRL seeds torch, and saves its state with each checkpoint.
        seeds = torch.randint(1 << 62, [len(prompts)]).tolist()
        params = [msgspec.structs.replace(self._params, seed=seed) for seed in seeds]
        results = self._llm.generate(prompts, params, progress=False)
        completions = [result.token_ids for result in results]
        logprobs = [[[each.logprob] for each in result.logprobs] for result in results]
        return prompts, completions, logprobs, None, None

    def sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(1 if self._sends_adapter else 2)

    def _adapter_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        trained = [each for each in self.model.parameters() if each.requires_grad]
        with (
            self._dist.gather_params(trained),
            self._dist.summon_full_params(self.model, recurse=True),
        ):
            tensors = peft.get_peft_model_state_dict(
                self.model, adapter_name=self._adapter_name, save_embedding_layers=False
            )
            for name, tensor in tensors.items():
                yield name, whole_tensor(name, tensor).clone()


def _sampling_params(args: trl.GRPOConfig, eos_ids: list[int]) -> SamplingParams:
    """The trainer's settings alone count, and none of the checkpoint's defaults."""
    fields = {
        "max_tokens": args.max_completion_length,
        "min_tokens": 0,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k or 0,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        "regex": args.vllm_structured_outputs_regex,
        "stop_token_ids": eos_ids,
        "ignore_eos": True,
        "logprobs": 0,
    }
    given = args.generation_kwargs or {}
    allowed = set(SamplingParams.__struct_fields__) - {"n", "seed", "lora", "logprobs"}
    if others := given.keys() - allowed:
        raise ValueError(
            "generation_kwargs takes SamplingParams' fields, but for n, seed, lora and logprobs: "
            f"not {min(others)}"
        )
    params = SamplingParams(**fields | given)
    check_params(params)
    return params


def _check_comparable(params: SamplingParams, logprobs_mode: str) -> None:
    """The correction divides the trainer's probability, at its temperature, by the engine's."""
    advice = "or set vllm_importance_sampling_correction=False"
    if logprobs_mode == "raw_logprobs":
        if params.temperature != 1:
            raise ValueError(
                f'with a temperature, start llm with logprobs_mode="processed_logprobs", {advice}'
            )
        return
    reshaping = [name for name in _RESHAPING if getattr(params, name) not in (None, 0, -1)]
    reshaping += [name for name in ("top_p", "repetition_penalty") if getattr(params, name) != 1]
    if reshaping:
        raise ValueError(
            f"with {reshaping[0]}, use a temperature of 1 and llm's default logprobs_mode, {advice}"
        )
