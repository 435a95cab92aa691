"""Whether another checkpoint holds weights for the model that is running."""

import json
import re
from typing import Any

import msgspec

from hocket.models.hosted.spec import HostedSpec
from hocket.models.model import ModelInfo
from hocket.models.quantisation import Quantisation

# Settings that say how a model was saved, trained or sampled from, and not what it computes.
_MAY_DIFFER = re.compile(
    r"_.*|(torch_)?dtype|architectures|auto_map|transformers_weights|.*_version|use_cache"
    r"|(bos|eos|pad)_token_id|max_position_embeddings|num_(nextn_predict|mtp)_layers"
    r"|.*(dropout|pdrop|layerdrop|loss_coef|loss_factor).*|initializer_range|output_router_logits"
)


def difference(ours: ModelInfo, theirs: ModelInfo) -> str | None:
    """The first setting in which they differ, as "rms_norm_eps 0.1, not 1e-06"."""
    if type(theirs.spec) is not type(ours.spec):
        return f"a config for another implementation ({theirs.model_type}) than the engine's"
    if not _takes(ours.quantisation, theirs.quantisation):
        return f"{_described(theirs.quantisation)}, not {_described(ours.quantisation)}"
    return _difference(_settings(ours), _settings(theirs), "")


def _takes(ours: Quantisation | None, theirs: Quantisation | None) -> bool:
    """Plain weights can be quantised to any format. Quantised ones must be in the model's own."""
    return theirs is None or _described(theirs) == _described(ours)


def _described(quantisation: Quantisation | None) -> str:
    if quantisation is None:
        return "plain weights"
    if quantisation.on_load:
        return f"plain weights for quantization={quantisation.name!r}"
    schemes = sorted(set(map(str, quantisation.schemes)))
    return f"quantisation {quantisation.name} ({'; '.join(schemes)})"


def _settings(info: ModelInfo) -> dict[str, Any]:
    if isinstance(info.spec, HostedSpec):
        settings = json.loads(info.spec.resolved)
    else:
        settings = msgspec.structs.asdict(info.spec)
    if info.vision:
        settings["vision_config"] = json.loads(info.vision.config).get("vision_config")
    return settings | {"headless": info.headless, "tie_word_embeddings": info.tied}


def _difference(ours: dict[str, Any], theirs: dict[str, Any], prefix: str) -> str | None:
    """Defaults are filled in on both sides, so a key that one lacks is unknown to the model."""
    for key, value in ours.items():
        if key not in theirs or theirs[key] == value or _MAY_DIFFER.fullmatch(key):
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(theirs[key], dict):
            if found := _difference(value, theirs[key], f"{prefix}{key}."):
                return found
        else:
            return f"{prefix}{key} {theirs[key]}, not {value}"
    return None
