"""The one definition of the engine's settings. Command-line flags are made from it."""

import json
import os
from collections.abc import Collection, Mapping
from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import msgspec
from msgspec import Meta

from hocket.runtime.spellings import FREE_FORM, from_json, read_host, respell_all

Count = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(min_length=1)]
Role = Literal["both", "prefill", "decode"]
KvCacheDtype = Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"]
LoadFormat = Literal["auto", "dummy"]
Quantization = Literal[
    # For 16-bit weights.
    "int8",
    "int4",
    "fp8",
    # The others only name what a checkpoint has, as in vLLM.
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fbgemm_fp8",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
]

# These change replies with the same weights. Each joins a fingerprint only where it is set.
REPLY_SETTINGS = (
    "seed",
    "tool_call_parser",
    "reasoning_parser",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "vllm_args",
)
_CAPACITY = {
    *("accelerator_type", "enforce_eager", "gpu_memory_utilization", "kv_cache_tokens"),
    *("max_num_batched_tokens", "max_num_seqs", "micro_batching", "overlap_scheduling"),
}
_IMAGES = 32
_PREFILL_ONLY = ("prefill_overrides", "prefill_tensor_parallel_size", "prefill_data_parallel_size")


def _about(text: str) -> Meta:
    return Meta(description=text)


def _choices(annotated: Any) -> str | None:
    kind = get_args(annotated)[0]
    if NoneType in get_args(kind):
        kind = get_args(kind)[0]
    return f"choose from {', '.join(get_args(kind))}" if get_origin(kind) is Literal else None


class Sparsity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of `double_sparsity`."""

    channels: Count = 16  # of a key, that make its label
    tokens: Count = 256  # that each token of a reply attends to
    channel_file: Annotated[str, Meta(min_length=1)] | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        if isinstance(file := given.get("channel_file"), os.PathLike):
            given = given | {"channel_file": os.fspath(file)}
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            keys = ", ".join(cls.__struct_fields__)
            raise ValueError(f"double_sparsity, whose keys are {keys}: {error}") from None


class EngineConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How to load and run a model. A setting left at None is chosen from model and device."""

    # Programs may give these by position, so a new one goes last.
    model: Annotated[str, _about("hub id or folder")]
    revision: Annotated[str | None, _about("hub branch, tag or commit")] = None
    served_model_name: Annotated[str | None, _about("the name that clients see")] = None
    chat_template: Annotated[str | None, _about("a Jinja template, or its file")] = None
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        _about("logprobs of the model itself, or of the distribution that was sampled"),
    ] = "raw_logprobs"
    device: Annotated[Literal["auto", "cuda", "cpu"], _about("auto: CUDA if there is one")] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        _about("auto: the checkpoint's; float32 is exact throughout"),
    ] = "auto"
    load_format: Annotated[LoadFormat, _about("dummy: random weights from the config alone")] = (
        "auto"
    )
    engine: Annotated[Literal["hocket", "vllm"], _about("vllm: vLLM runs the model")] = "hocket"
    executor: Annotated[Literal["ray", "local"], _about("local: one process, no Ray")] = "ray"
    tensor_parallel_size: Annotated[Count, _about("shards that share each layer")] = 1
    pipeline_parallel_size: Annotated[Count, _about("stages that share out the layers")] = 1
    replicas: Annotated[
        Count | Literal["auto"],
        _about("replicas that prefill and decode; auto fills the free GPUs"),
    ] = 1
    prefill_replicas: Annotated[int, Meta(ge=0), _about("replicas that only prefill")] = 0
    decode_replicas: Annotated[int, Meta(ge=0), _about("replicas that only decode")] = 0
    prefill_tensor_parallel_size: Annotated[Count | None, _about("default: as decode")] = None
    prefill_overrides: Annotated[
        dict[str, Any] | None, _about("other capacity settings of prefill replicas, as JSON")
    ] = None
    stuck_timeout: Annotated[
        float, Meta(gt=0), _about("seconds without progress after which a replica is replaced")
    ] = 15.0
    accelerator_type: Annotated[str | None, _about("Ray's name for the GPU, such as H100")] = None
    startup_timeout: Annotated[
        float, Meta(gt=0), _about("seconds to wait for an autoscaler to add nodes")
    ] = 600.0
    micro_batching: Annotated[
        Literal["auto", "on", "off"], _about("split steps in two to hide their collectives")
    ] = "auto"
    micro_batching_layers: Annotated[
        tuple[int, int] | None,
        _about("split before the first of these layers, merge at the second"),
    ] = None
    overlap_scheduling: Annotated[bool, _about("launch a step before the last has ended")] = True
    enable_prefix_caching: Annotated[bool, _about("reuse the KV of shared prefixes")] = True
    enforce_eager: Annotated[bool, _about("run steps without captured graphs")] = False
    max_model_len: Annotated[Count | None, _about("most tokens of a prompt and its reply")] = None
    max_num_seqs: Annotated[Count, _about("most sequences that run at once")] = 256
    max_waiting_seqs: Annotated[
        int, Meta(ge=0), _about("most sequences that may queue; more are refused as overload")
    ] = 8192
    max_num_batched_tokens: Annotated[Count | None, _about("most tokens in one step")] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), _about("how full the KV pool may leave a GPU")
    ] = 0.9
    kv_cache_tokens: Annotated[Count | None, _about("a fixed size for the KV pool")] = None
    kv_cache_dtype: Annotated[KvCacheDtype, _about("auto: as dtype")] = "auto"
    speculative_model: Annotated[
        str | None, _about("ngram, or a smaller model of the same vocabulary, to draft tokens")
    ] = None
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=32)] | None, _about("most drafts for a sequence in one step")
    ] = None
    trace: Annotated[str | None, _about("a file for a Perfetto timeline, written at the end")] = (
        None
    )
    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        _about("whose code runs the model; auto: Hocket's own where it has the family"),
    ] = "auto"
    trust_remote_code: Annotated[bool, _about("run the Python code in the checkpoint")] = False
    hf_overrides: Annotated[
        dict[str, Any] | None, _about("keys that replace those of config.json, as JSON")
    ] = None
    tokenizer: Annotated[str | None, _about("hub id or folder of another tokenizer")] = None
    tokenizer_revision: Annotated[str | None, _about("its hub branch, tag or commit")] = None
    quantization: Annotated[
        Quantization | None,
        _about("int8, int4 or fp8 quantises 16-bit weights; default: as the checkpoint has them"),
    ] = None
    data_parallel_size: Annotated[
        Count, _about("attention ranks that share the experts; for a dense model, replicas")
    ] = 1
    prefill_data_parallel_size: Annotated[Count | None, _about("default: as decode")] = None
    double_sparsity: Annotated[
        dict[str, Any] | None,
        _about('approximate attention for replies, as JSON: {"channels": 16, "tokens": 256}'),
    ] = None
    allowed_media_domains: Annotated[
        tuple[str, ...], _about("hosts from which images and audio may be fetched")
    ] = ()
    limit_mm_per_prompt: Annotated[
        dict[Literal["image", "video", "audio"], Annotated[int, Meta(ge=0)]] | None,
        _about('most images in a request, as JSON: {"image": 32}; with 0 no tower is loaded'),
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None, _about("options of the model's image processor, as JSON")
    ] = None
    served_model_aliases: Annotated[
        tuple[Name, ...], _about("other names that a request may give")
    ] = ()
    seed: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None,
        _about("makes the requests that have no seed repeatable"),
    ] = None
    tool_call_parser: Annotated[
        Name | None, _about("vLLM's name for the format of tool calls; default: the template's")
    ] = None
    reasoning_parser: Annotated[
        Name | None, _about("vLLM's name for the format of thoughts; default: the template's")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, _about("template variables that a request does not set, as JSON")
    ] = None
    generation_config: Annotated[
        Literal["auto", "vllm"], _about("vllm: take no sampling defaults from the checkpoint")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, _about("keys that replace those of generation_config.json, as JSON")
    ] = None
    vllm_args: Annotated[
        dict[str, Any] | None, _about('arguments for vLLM itself, with engine="vllm", as JSON')
    ] = None
    enable_lora: Annotated[bool, _about("serve LoRA adapters beside the model")] = False
    max_loras: Annotated[Count, _about("most adapters in one step; any number may be loaded")] = 8
    max_lora_rank: Annotated[Count, _about("highest rank of an adapter")] = 16
    lora_modules: Annotated[
        dict[Name, Name] | None, _about("adapters to load at the start, each as NAME=PATH")
    ] = None
    batch_invariant: Annotated[
        bool, _about("make logprobs the same bit for bit, whatever else runs")
    ] = False
    placement_group: Annotated[
        Name | None, _about("the name or id of a Ray placement group in which to put the shards")
    ] = None
    gpus_per_shard: Annotated[
        float, Meta(gt=0, le=1), _about("the share of a GPU that a shard asks Ray for")
    ] = 1.0
    placement_group_bundles: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...],
        _about("the bundle of each shard, replica by replica; default: all, in order"),
    ] = ()

    def __post_init__(self) -> None:
        values = respell_all(msgspec.structs.asdict(self))
        for field in msgspec.structs.fields(self):
            value = values[field.name]
            try:
                msgspec.structs.force_setattr(self, field.name, msgspec.convert(value, field.type))
            except msgspec.ValidationError as error:
                reason = _choices(field.type) or error
                raise ValueError(f"{field.name} cannot be {value!r}: {reason}") from None
        for name in FREE_FORM:
            try:
                json.dumps(getattr(self, name))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} must hold only JSON's values: {error}") from None
        hosts = tuple(map(read_host, self.allowed_media_domains))
        msgspec.structs.force_setattr(self, "allowed_media_domains", hosts)
        if self.double_sparsity is not None:
            whole = msgspec.structs.asdict(Sparsity.read(self.double_sparsity))
            msgspec.structs.force_setattr(self, "double_sparsity", whole)
        self._check_pairs()
        self._check_pools()
        self._check_placement()

    def _check_pairs(self) -> None:
        if self.vllm_args and self.engine != "vllm":
            raise ValueError('vllm_args needs engine="vllm"')
        if self.lora_modules and not self.enable_lora:
            raise ValueError("lora_modules needs enable_lora")
        if self.tokenizer == "":
            raise ValueError("tokenizer must not be empty")
        if self.num_speculative_tokens and not self.speculative_model:
            raise ValueError("num_speculative_tokens needs speculative_model")

    def _check_pools(self) -> None:
        if bool(self.prefill_replicas) != bool(self.decode_replicas):
            raise ValueError("prefill_replicas and decode_replicas must be set together")
        if self.prefill_replicas and self.replicas not in (1, "auto"):
            raise ValueError("prefill_replicas and decode_replicas take the place of replicas")
        if given := [name for name in _PREFILL_ONLY if getattr(self, name)]:
            if not self.prefill_replicas:
                raise ValueError(f"{given[0]} needs prefill_replicas")
            if unknown := (self.prefill_overrides or {}).keys() - _CAPACITY:
                raise ValueError(
                    f"prefill_overrides may set {sorted(_CAPACITY)}, not {min(unknown)}"
                )
            self.for_role("prefill")

    def _check_placement(self) -> None:
        if self.placement_group_bundles and not self.placement_group:
            raise ValueError("placement_group_bundles needs placement_group")
        if self.placement_group and self.executor != "ray":
            raise ValueError('placement_group needs executor="ray"')
        if self.placement_group and self.accelerator_type:
            raise ValueError("accelerator_type cannot choose the GPUs of a placement_group")
        if self.engine == "vllm" and self.gpus_per_shard < 1 and self.shards > 1:
            raise ValueError(
                'gpus_per_shard must be 1 for several shards with engine="vllm", '
                "since one actor holds all their GPUs"
            )

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Self:
        """From a file's or a command's values, where a text may stand for a number or for JSON."""
        try:
            return msgspec.convert(respell_all(from_json(settings)), cls, strict=False)
        except ValueError as error:
            raise ValueError(f"bad settings for Hocket: {error}") from None

    def changed(self, names: Collection[str]) -> dict[str, str]:
        """Those of the settings that say more than their defaults do, each as canonical JSON."""
        return {
            field.name: json.dumps(value, sort_keys=True)
            for field in msgspec.structs.fields(self)
            if field.name in names
            and (value := getattr(self, field.name)) not in (field.default, {})
        }

    def for_role(self, role: Role) -> Self:
        if role != "prefill":
            return self
        given: dict[str, Any] = msgspec.structs.asdict(self) | dict.fromkeys(_PREFILL_ONLY)
        given |= self.prefill_overrides or {}
        size = self.prefill_tensor_parallel_size or self.tensor_parallel_size
        given["tensor_parallel_size"] = size
        given["data_parallel_size"] = self.prefill_data_parallel_size or self.data_parallel_size
        return type(self)(**given)

    def without_attention_ranks(self) -> Self:
        """A dense model's ranks have nothing to exchange, so each is a replica."""
        ranks = self.data_parallel_size
        multiplied = self.replicas != "auto" and not self.prefill_replicas
        return msgspec.structs.replace(
            self,
            replicas=self.replicas * ranks if multiplied else self.replicas,
            prefill_replicas=self.prefill_replicas * (self.prefill_data_parallel_size or ranks),
            decode_replicas=self.decode_replicas * ranks,
            data_parallel_size=1,
            prefill_data_parallel_size=None,
        )

    @property
    def roles(self) -> dict[Role, int | Literal["auto"]]:
        if self.prefill_replicas:
            return {"prefill": self.prefill_replicas, "decode": self.decode_replicas}
        return {"both": self.replicas}

    @property
    def shards(self) -> int:
        """Of one replica."""
        return self.stage_shards * self.pipeline_parallel_size

    @property
    def stage_shards(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size

    def place_of(self, shard: int) -> tuple[int, int, int]:
        """A shard's stage, its attention rank, and its place among that rank's shards."""
        stage, within = divmod(shard, self.stage_shards)
        return stage, *divmod(within, self.tensor_parallel_size)

    @property
    def running_seqs(self) -> int:
        """The most that one replica runs at once."""
        return self.max_num_seqs * self.data_parallel_size

    @property
    def link_timeout(self) -> float:
        """Seconds to link two replicas, and to move a piece. Their ranks' pairs take turns."""
        ranks = self.data_parallel_size
        return 2 * self.stuck_timeout * (ranks + (self.prefill_data_parallel_size or ranks) - 1)

    @property
    def sparsity(self) -> Sparsity | None:
        return Sparsity.read(self.double_sparsity) if self.double_sparsity else None

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", _IMAGES)

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def names(self) -> tuple[str, ...]:
        """All that are listed for clients."""
        return tuple(dict.fromkeys((self.name, *self.served_model_aliases)))
