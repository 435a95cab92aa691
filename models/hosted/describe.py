"""The `ModelInfo` of a hosted model, from its config alone."""

import json
from typing import Any

from msgspec.structs import replace

from hocket.models.hosted.config import has_own_code
from hocket.models.hosted.dataflow import BEFORE_LAYERS
from hocket.models.hosted.experts import stacked_names
from hocket.models.hosted.positions import max_positions
from hocket.models.hosted.spec import HostedSpec
from hocket.models.hosted.structure import Structure
from hocket.models.hosted.survey import Survey, stored_tensors
from hocket.models.model import LayerInfo, ModelInfo, declared_dtype
from hocket.models.weights.checkpoint import Checkpoint


def describe_hosted(
    checkpoint: Checkpoint, stored_config: dict[str, Any], trust_remote_code: bool
) -> ModelInfo:
    spec = HostedSpec(config=json.dumps(stored_config))
    if trust_remote_code and has_own_code(stored_config):
        code = checkpoint.name, checkpoint.commit
        spec = replace(spec, code=code, code_digests=checkpoint.code_digests())
    structure = Structure(Survey(spec))
    module = structure.survey.module
    positions, reason = max_positions(module.config.get_text_config())
    _check_positions(structure, positions)
    limits = _limits(structure)
    head = module.get_output_embeddings()
    tied = head is not None and head.weight is module.get_input_embeddings().weight
    if reason:
        limits["max_model_len"] = reason
    return ModelInfo(
        spec=replace(spec, resolved=module.config.to_json_string(use_diff=False)),
        model_type=stored_config["model_type"],
        dtype=declared_dtype(stored_config),
        vocab_size=structure.vocab_size,
        hidden_size=structure.hidden_size,
        max_positions=positions,
        headless=False,
        tied=tied,
        layers=_layers(structure),
        caches=tuple(structure.caches),
        cuts=structure.cuts,
        limits=limits,
        needs_probe=True,
    )


def _check_positions(structure: Structure, positions: int) -> None:
    survey = structure.survey
    if not survey.agrees({"input_ids": survey.inputs["input_ids"]}):
        raise NotImplementedError("it numbers its positions in a way of its own")
    counting = survey.unmasked.counting_rows - structure.given_positions
    if counting and survey.takes_rows_for_positions(counting, positions):
        raise NotImplementedError("it counts its input's rows, instead of using `position_ids`")


def _limits(structure: Structure) -> dict[str, str]:
    limits = {"kv_cache_dtype": "only a native family can do without k_scale and v_scale"}
    if structure.layers_read_embeddings or not _takes_embeddings(structure):
        limits["prompt_embeds"] = "its layers need more of a token than its embedding"
    return limits


def _takes_embeddings(structure: Structure) -> bool:
    """Prompts of tokens that share a step with embeddings enter as embeddings too."""
    survey = structure.survey
    embeddings = survey.module.get_input_embeddings()(survey.inputs["input_ids"]).detach()
    inputs = {"inputs_embeds": embeddings, "position_ids": survey.inputs["position_ids"]}
    try:
        return embeddings.shape[-1] == structure.hidden_size and survey.agrees(inputs)
    except Exception:  # A model's own code raises every kind.
        return False


def _layers(structure: Structure) -> tuple[LayerInfo, ...]:
    counts = [0] * structure.num_layers
    active = [0] * structure.num_layers
    routed = [0] * structure.num_layers
    module = structure.survey.module
    for owner, attribute, tensor in stored_tensors(module):
        if structure.is_tower(owner) or structure.is_head(owner):
            continue
        used = tensor.numel()
        of_experts = 0
        chosen = structure.trace.experts.get(owner)
        if chosen and attribute in stacked_names(module.get_submodule(owner)):
            of_experts = used
            used = used * chosen // len(tensor)
        for layer in structure.layers_of(owner) - {BEFORE_LAYERS}:
            counts[layer] += tensor.numel()
            active[layer] += used
            routed[layer] += of_experts
    return tuple(
        LayerInfo(parameters=count, active_parameters=used, expert_parameters=of_experts)
        for count, used, of_experts in zip(counts, active, routed, strict=True)
    )
