"""How a model's matrices are quantised: as its checkpoint declares, or as the user asks.

Nothing here needs torch.
"""

import re
from itertools import combinations

import msgspec

from hocket.models.formats import GROUP_ALIGN, Code, Format, ScaleType, format_for
from hocket.models.weights.names import text_name

_CODES = {"int8": "uint8", "int4": "uint4", "fp8": "e4m3"}
ON_LOAD = tuple(_CODES)

_ROUTER = re.compile(r"(^|\.)(router|gate|\w*expert_gate)(\.|$)")
_VOCABULARY = re.compile(r"(^|\.)(lm_head|embed_\w+|\w*embeddings?|wte)$")


class Scheme(msgspec.Struct, frozen=True, kw_only=True):
    """What a config says of some layers. Their stored tensors have the last word."""

    code: Code
    scale_type: ScaleType
    group: int | None = None  # inputs that share a scale; None for all of a row's
    block_rows: int = 1  # rows that share it
    has_zero_points: bool = False
    has_row_scales: bool = False
    act_order: bool = False  # a group's inputs do not lie side by side

    def __str__(self) -> str:
        """All that it takes to read the tensors."""
        if self.block_rows > 1:
            return f"{self.code} in blocks of {self.block_rows} x {self.group}"
        return f"{self.code} in groups of {self.group}" if self.group else self.code

    @property
    def code_bits(self) -> int:
        return self.format(GROUP_ALIGN).code_bits

    def format(self, inputs: int) -> Format:
        whole_row = -(-inputs // GROUP_ALIGN) * GROUP_ALIGN
        return Format(
            code=self.code,
            group=min(self.group or whole_row, whole_row),
            scale_type=self.scale_type,
            has_zero_points=self.has_zero_points,
            has_row_scales=self.has_row_scales,
        )


class Rule(msgspec.Struct, frozen=True):
    """The layers that have one of `names` in their path, and those that begin with `pattern`."""

    scheme: Scheme | None  # None leaves them out
    names: frozenset[str] = frozenset()
    pattern: str | None = None

    def covers(self, layer: str) -> bool:
        parts = text_name(layer).split(".")
        spans = combinations(range(len(parts) + 1), 2)
        if any(".".join(parts[start:stop]) in self.names for start, stop in spans):
            return True
        return bool(self.pattern and re.match(self.pattern, text_name(layer)))


class Quantisation(msgspec.Struct, frozen=True):
    name: str  # one of ON_LOAD, or a checkpoint's method, such as "awq"
    on_load: bool = False  # 16- or 32-bit weights are quantised while they are loaded
    rules: tuple[Rule, ...] = ()  # of a checkpoint; the first that covers a layer holds
    default: Scheme | None = None  # for the other linear layers, but for routers and the head

    @property
    def schemes(self) -> list[Scheme]:
        found = [*(rule.scheme for rule in self.rules), self.default]
        return [scheme for scheme in dict.fromkeys(found) if scheme]

    def scheme_of(self, layer: str, is_vocabulary: bool = False) -> Scheme | None:
        for rule in self.rules:
            if rule.covers(layer):
                return rule.scheme
        if is_vocabulary or _VOCABULARY.search(layer) or _ROUTER.search(layer):
            return None
        return self.default

    def schemes_to_try(self, layer: str) -> list[Scheme]:
        """For a layer that is stored quantised: all of them, with its own first."""
        schemes = self.schemes
        own = self.scheme_of(layer) if len(schemes) > 1 else None
        return sorted(schemes, key=lambda scheme: scheme != own)

    def is_called(self, name: str) -> bool:
        """Users give a checkpoint's method, or the kind of its codes."""
        codes = {scheme.code for scheme in self.schemes}
        return name == self.name.removesuffix("_v2") or _CODES.get(name) in codes

    def format_of(self, layer: str, inputs: int, is_vocabulary: bool = False) -> Format | None:
        """For a layer that does not come quantised: its weights are plain, or random."""
        if self.on_load:
            return None if _ROUTER.search(layer) else format_for(self.name, inputs, is_vocabulary)
        scheme = self.scheme_of(layer, is_vocabulary)
        return scheme.format(inputs) if scheme else None

    def bits(self, inputs: int) -> float:
        """For each weight of a usual matrix. Where schemes differ, experts have the least."""
        if self.on_load:
            return format_for(self.name, inputs).bits
        return min(scheme.format(inputs).bits for scheme in self.schemes)
