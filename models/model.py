"""`Model` and `ModelInfo`: all that the runtime knows of a model. `ModelInfo` needs no torch."""

from typing import TYPE_CHECKING, Any, Literal, Protocol

import msgspec

from hocket.models.caches import PAGE_SIZE, CacheSpec, Paged, whole_pages
from hocket.models.quantisation import Quantisation

if TYPE_CHECKING:
    from torch import Tensor

    from hocket.models.batch import Batch, Collectives
    from hocket.models.sparsity import DoubleSparsity


class Spec(msgspec.Struct, frozen=True):
    """What an implementation builds its model from. The runtime only passes it on."""


class LayerInfo(msgspec.Struct, frozen=True, kw_only=True):
    parameters: int
    active_parameters: int  # those that one token is multiplied by
    expert_parameters: int = 0  # those of routed experts

    @property
    def has_experts(self) -> bool:
        return self.active_parameters < self.parameters


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    """A tower that turns images into rows of a prompt."""

    config: str  # the whole model's config.json, with the user's overrides
    # What the tower takes at once: a square of an image, or all the patches of one. Patches lie
    # on a grid, which gives their rows three positions each.
    unit: Literal["tile", "patches"]
    span: int = 0  # if not 0, a tile has so many rows, and they attend both ways


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    spec: Spec
    model_type: str
    dtype: str  # of the weights that are not quantised
    vocab_size: int
    hidden_size: int
    max_positions: int
    headless: bool  # it has no output head, and can only embed
    tied: bool  # its head is its embedding
    layers: tuple[LayerInfo, ...]
    caches: tuple[CacheSpec, ...]  # in the order of their use, and then any labels
    cuts: tuple[int, ...]  # layers before which one [rows, hidden] tensor is all that passes
    # Why it cannot work with a setting, by the setting's name; or with a dtype, or with images.
    limits: dict[str, str] = {}
    needs_probe: bool = False  # its code is not ours, so each shard tests it before it serves
    quantisation: Quantisation | None = None
    vision: Vision | None = None
    # An encoder-decoder's input. A sequence begins with it, and its pages hold the keys and values
    # of cross-attention. The decoder's tokens follow on the next page.
    source: Literal["text", "audio"] | None = None
    audio_positions: int = 0  # that a window of audio has
    encoder_only: bool = False  # each prompt attends both ways, and gets no reply
    ranks_pairs: bool = False  # its head gives a prompt's first row one score

    @property
    def needs_marks(self) -> bool:
        """Whether its rows need more than their tokens and positions."""
        vision = self.vision
        marked_images = vision and (vision.span or vision.unit == "patches")
        return bool(self.source or self.encoder_only or marked_images)

    def sequence_len(self, length: int) -> int:
        """The positions that a `max_model_len` takes. A source and its reply may each have that."""
        return whole_pages(self.audio_positions or length) + length if self.source else length

    def length_within(self, positions: int) -> int:
        """The greatest `max_model_len` that takes no more than these, which are whole pages."""
        if self.source == "text":
            return positions // PAGE_SIZE // 2 * PAGE_SIZE
        return positions - whole_pages(self.audio_positions)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self.layers)

    @property
    def layer_bits(self) -> float:
        """About how many each parameter of a layer takes."""
        if self.quantisation is None:
            return self._plain_bits
        return self.quantisation.bits(self.hidden_size)

    @property
    def vocabulary_bits(self) -> float:
        """The same for the embedding and the head."""
        if self.quantisation is None:
            return self._plain_bits
        format = self.quantisation.format_of("embed_tokens", self.hidden_size, is_vocabulary=True)
        return format.bits if format else self._plain_bits

    @property
    def _plain_bits(self) -> int:
        return 32 if self.dtype == "float32" else 16

    @property
    def max_ranks(self) -> int | None:
        """Each rank must have a query head."""
        counts = [cache.query_heads for cache in self.caches if isinstance(cache, Paged)]
        return min(counts, default=None)


def weights_dtype(declared: object) -> str:
    """`ModelInfo.dtype` for what a config declares, if anything."""
    return str(declared) if declared in ("bfloat16", "float16") else "float32"


def declared_dtype(config: dict[str, Any]) -> str:
    """The same from a whole config, which may be a multimodal model's."""
    for each in config, config.get("text_config") or {}:
        if dtype := each.get("dtype") or each.get("torch_dtype"):
            return weights_dtype(dtype)
    return "float32"


class Model(Protocol):
    """One rank's part of a model. Every result is whole, and the same on all ranks."""

    capturable: bool  # whether a decode step reads no tensor's values on the host
    sparsity: "DoubleSparsity"

    async def embed(self, batch: "Batch", collectives: "Collectives") -> "Tensor":
        """The embeddings of `batch.ids`, [rows, hidden], as a prompt's embeddings are given."""

    async def forward(self, batch: "Batch", collectives: "Collectives") -> "Tensor":
        """The hidden states after `batch.layers`, [rows, hidden]: normed if those are the last."""

    async def logits(
        self, hidden: "Tensor", collectives: "Collectives", adapters: "Tensor | None" = None
    ) -> "Tensor":
        """[rows, hidden] -> [rows, vocab], in fp32. `adapters` are as in `Batch`."""

    def fit_kv_scales(self, layers: range) -> None:
        """For an fp8 pool, whenever the weights have changed. What the pool held is then void."""


class EncoderDecoder(Model, Protocol):
    """A model with a `source`. Its `forward` is the decoder's."""

    async def encode(self, batch: "Batch", collectives: "Collectives") -> "Tensor":
        """The rows are whole sources. Caches what the decoder attends to of them."""
