"""What transformers makes of the tokens that the engine saw, and how far the engine is from it.

The reference is fp32 on the CPU, so that no fault of a GPU can be in both. A narrower dtype or KV
cannot match it. The yardstick for those is transformers' own distance from it, in the same dtypes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from hocket.check.original import Original
from hocket.outputs import Result

Tokens = tuple[int, ...]

_FP32_ERROR = 1e-3
_MEDIAN_ALLOWANCE = 2  # times the yardstick's
_WORST_ALLOWANCE = 4
# In a narrow dtype, a rounding now and then sends a token to other experts, in any implementation.
_ROUTED_QUANTILE = 0.9
_INPUTS_TO_A_SCALE = 128
_FP8_BITS = {"fp8_e4m3": 4, "fp8_e5m2": 3}  # of a significand


@dataclass(frozen=True)
class Distance:
    """Absolute errors of logprobs."""

    median: float
    worst: float


@dataclass(frozen=True)
class Verdict:
    found: Distance
    yardstick: Distance

    @property
    def allowed(self) -> Distance:
        return Distance(
            max(_FP32_ERROR, _MEDIAN_ALLOWANCE * self.yardstick.median),
            max(_FP32_ERROR, _WORST_ALLOWANCE * self.yardstick.worst),
        )

    @property
    def passed(self) -> bool:
        return self.found.median <= self.allowed.median and self.found.worst <= self.allowed.worst


class Reference:
    def __init__(
        self, original: Original, dtype: str, kv_cache_dtype: str, results: Iterable[Result]
    ) -> None:
        """Scores the tokens of all `results`. This blocks."""
        sequences = {_tokens(result) for result in results}
        self._exact = _score(original.load("float32"), sequences)
        self._yardstick = self._exact
        self._worst_quantile = 1.0
        bits = _FP8_BITS.get(kv_cache_dtype)
        if dtype != "float32" or bits:
            model = original.load(dtype)
            if original.rounds_inputs and dtype != "float32":
                for module in model.modules():
                    if isinstance(module, torch.nn.Linear | Conv1D):
                        module.register_forward_pre_hook(_round_input)
            if bits:
                rounded = partial(_attend_to_rounded, bits)
                transformers.AttentionInterface.register("rounded", rounded)
                transformers.AttentionMaskInterface.register("rounded", sdpa_mask)
                model.set_attn_implementation("rounded")
            self._yardstick = _score(model, sequences)
            if original.has_experts:
                self._worst_quantile = _ROUTED_QUANTILE

    def judge(self, results: list[Result]) -> Verdict:
        ours = []
        exact = []
        yardstick = []
        for result in results:
            tokens = _tokens(result)
            rows, ids, logprobs = map(list, zip(*_entries(result), strict=True))
            ours.append(torch.tensor(logprobs))
            exact.append(self._exact[tokens][rows, ids])
            yardstick.append(self._yardstick[tokens][rows, ids])
        return Verdict(self._distance(ours, exact), self._distance(yardstick, exact))

    def _distance(self, found: list[Tensor], exact: list[Tensor]) -> Distance:
        errors = (torch.cat(found) - torch.cat(exact)).abs()
        return Distance(errors.median().item(), errors.quantile(self._worst_quantile).item())


@torch.inference_mode()
def _score(model: Any, sequences: set[Tokens]) -> dict[Tokens, Tensor]:
    """The logprobs [length, vocab] after each token of each sequence."""
    scores = {}
    for tokens in sequences:
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        scores[tokens] = logits.float().log_softmax(1)
    return scores


def _attend_to_rounded(
    bits: int, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Attention to keys and values with as few significant bits as an fp8 keeps."""

    def rounded(x: Tensor) -> Tensor:
        significand, exponent = x.float().frexp()
        return ((significand * 2**bits).round() / 2**bits).ldexp(exponent).to(x.dtype)

    attend = transformers.AttentionInterface()["sdpa"]
    return attend(module, query, rounded(key), rounded(value), *args, **kwargs)


def _round_input(module: Any, inputs: tuple[Tensor]) -> Tensor:
    """To 8-bit integers, with a scale for each run of a row."""
    (x,) = inputs
    runs = []
    for run in x.float().split(_INPUTS_TO_A_SCALE, -1):
        scale = run.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        runs.append((run / scale).round() * scale)
    return torch.cat(runs, -1).to(x.dtype)


def _tokens(result: Result) -> Tokens:
    return (*(result.prompt_token_ids or []), *result.token_ids)


def _entries(result: Result) -> Iterable[tuple[int, int, float]]:
    """Each logprob that the engine gave, behind the position that it follows and its token."""
    given = dict(enumerate(result.prompt_logprobs or []))
    given |= dict(enumerate(result.logprobs or [], len(result.prompt_token_ids or [])))
    for position, entry in given.items():
        if entry:
            for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items():
                yield position - 1, token, logprob
