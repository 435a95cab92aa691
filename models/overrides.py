"""A checkpoint's config.json with the user's `hf_overrides`, as every reader of it must see it."""

from typing import Any

from hocket.models.weights.checkpoint import Checkpoint

Config = dict[str, Any]

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
# These say how a model was trained, and outlast a change of the way that its context is stretched.
_ROPE_BASE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def read_config(checkpoint: Checkpoint, hf_overrides: Config | None = None) -> Config:
    checkpoint.path("config.json")  # Only this file may not be missing.
    return overridden(checkpoint.settings("config.json"), hf_overrides or {})


def overridden(config: Config, overrides: Config) -> Config:
    """A dict is merged into the sub-config of its name, and any other value replaces."""
    if isinstance(config.get("text_config"), dict):
        overrides = _aimed_at_text(config, overrides)
    result = dict(config)
    for key, value in overrides.items():
        if key in _ROPE_KEYS:
            continue
        is_sub_config = key.endswith("_config") and isinstance(config.get(key), dict)
        if is_sub_config and isinstance(value, dict):
            value = overridden(config[key], value)
        result[key] = value
    if "torch_dtype" in overrides and "dtype" not in overrides:
        result.pop("dtype", None)
    if any(key in overrides for key in _ROPE_KEYS):
        result = _with_rope(result, overrides)
    return result


def added_keys(config: Config, overrides: Config) -> list[str]:
    """Those that the config lacks: one left to its default, or a mistake that changes nothing."""
    text = config.get("text_config")
    known = {*config, *_ROPE_KEYS, *(text if isinstance(text, dict) else ())}
    return sorted(overrides.keys() - known)


def _aimed_at_text(config: Config, overrides: Config) -> Config:
    """A key that only the text model has would do nothing at the top of a multimodal config."""
    only_text = {*_ROPE_KEYS, *config["text_config"].keys() - config.keys()}
    for_text = {key: value for key, value in overrides.items() if key in only_text}
    nested = overrides.get("text_config", {})
    if not for_text or not isinstance(nested, dict):
        return overrides
    for_top = {key: value for key, value in overrides.items() if key not in _ROPE_KEYS}
    return for_top | {"text_config": for_text | nested}


def _with_rope(config: Config, overrides: Config) -> Config:
    """The change is written in the file's own spelling, or transformers might not see it."""
    newer = bool(config.get("rope_parameters")) and not config.get("rope_scaling")
    spelling = "rope_parameters" if newer else "rope_scaling"
    rope = config.get(spelling) or {}
    changes = [overrides[key] for key in ("rope_parameters", "rope_scaling") if key in overrides]
    if changes:
        rope = _changed_rope(rope, changes[-1] or changes[0])
    if "rope_theta" in overrides:
        rope = _changed_rope(rope, {"rope_theta": overrides["rope_theta"]})

    if newer:
        return config | {"rope_parameters": rope}
    if _is_by_layer_type(rope):  # The older spelling has no way to say this.
        return config | {"rope_parameters": rope, "rope_scaling": None}
    base = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    # Some types, such as GPT-NeoX, see these only inside the dict.
    typed = "rope_type" in rope or "type" in rope
    scaling = rope if typed else {"rope_type": "default"} | rope
    return config | base | {"rope_scaling": scaling}


def _changed_rope(rope: Config, change: object) -> Config:
    """A change that names a rope type replaces the scaling. One that does not edits it."""
    if change is not None and not isinstance(change, dict):
        raise ValueError(f"hf_overrides must give rope settings as a dict, not as {change!r}")
    change = change or {"rope_type": "default"}
    if _is_by_layer_type(change):
        old = rope if _is_by_layer_type(rope) else {"full_attention": rope}
        return old | {kind: _changed_rope(old.get(kind) or {}, change[kind]) for kind in change}
    if _is_by_layer_type(rope):  # A window is the same in a context of any length.
        kinds = ["full_attention"] if "full_attention" in rope else list(rope)
        return _changed_rope(rope, dict.fromkeys(kinds, change))
    if "rope_type" in change or "type" in change:
        rope = {key: rope[key] for key in _ROPE_BASE if key in rope}
    return rope | change


def _is_by_layer_type(rope: Config) -> bool:
    return any(isinstance(value, dict) for value in rope.values())
