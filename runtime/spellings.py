"""vLLM's other ways to write the values of settings."""

import re
from typing import Any

COUNTS = ("kv_cache_tokens", "max_model_len", "max_num_batched_tokens")
_SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8": "fp8_e4m3"},
    "model_impl": {"vllm": "native"},
    "quantization": {"auto_awq": "awq", "auto_gptq": "gptq", "gpt_oss_mxfp4": "mxfp4"},
    "reasoning_parser": {"": None},
}
_SCALED = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE | re.ASCII)


def read_count(text: str) -> int:
    """`32k` is 32,000 and `32K` is 32,768. Only the first kind may have decimals."""
    try:
        scaled = _SCALED.fullmatch(text.strip())
        if scaled is None:
            return int(text)
        number, unit = scaled.groups()
        power = "kmgt".index(unit.lower()) + 1
        if unit.islower():
            return int(float(number) * 1000**power)
        return int(number) * 1024**power
    except (ValueError, OverflowError):
        raise ValueError(
            "write a whole number, or one like 32k (32,000), 25.6k or 32K (32,768)"
        ) from None


def respell(name: str, value: Any) -> Any:
    """The value as `EngineConfig` keeps it. What is no known spelling comes back as it is."""
    if name == "max_model_len" and str(value).strip().lower() in ("-1", "auto"):
        return None
    if name in COUNTS and isinstance(value, str):
        return read_count(value)
    if name in _SYNONYMS and isinstance(value, str):
        return _SYNONYMS[name].get(value, value)
    if name == "limit_mm_per_prompt" and isinstance(value, dict):
        # The sizes beside a count are only those of the inputs with which vLLM measures memory.
        return {
            kind: limit.get("count", limit) if isinstance(limit, dict) else limit
            for kind, limit in value.items()
        }
    return value
