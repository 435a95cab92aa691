"""Which bundles of a caller's placement group the shards take. Nothing here needs Ray.

Ray packs fractions of a GPU onto as few cards as it can, and NCCL refuses two ranks on one card.
Only a bundle, or a share, of more than half a card is sure to have a card that no like one has.
"""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from hocket.runtime.config import EngineConfig
from hocket.runtime.errors import EngineError

HALF_A_CARD = 0.5


@dataclass(frozen=True)
class Bundle:
    resources: Mapping[str, float]
    node: str

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)


def uses_nccl(config: EngineConfig) -> bool:
    """On GPUs: within a replica, or between a prefill and a decode replica."""
    return config.shards > 1 or config.prefill_replicas > 0


def on_gpus(config: EngineConfig, bundles: Sequence[Bundle]) -> bool:
    return config.device == "cuda" or (config.device == "auto" and any(b.gpus for b in bundles))


def shard_bundles(config: EngineConfig, bundles: Sequence[Bundle], shards: int) -> list[int]:
    """A bundle's index for each shard that there is room for. `shards` are needed."""
    gpus = on_gpus(config, bundles)
    room = [_gpu_room(config, bundle) if gpus else _cpu_room(bundle) for bundle in bundles]
    if chosen := config.placement_group_bundles:
        for index, count in Counter(chosen).items():
            if index >= len(bundles):
                raise EngineError(
                    f"placement_group_bundles names bundle {index}, but the placement group has "
                    f"only {len(bundles)}"
                )
            if count > room[index]:
                what = f"bundle {index} of the placement group"
                raise _too_small(what, room[index], count, [bundles[index]], config, gpus)
        if len(chosen) < shards:
            raise EngineError(
                f"placement_group_bundles names {len(chosen)} bundle(s), but there are {shards} "
                "shards: it needs an item for each"
            )
        return list(chosen)
    if sum(room) < shards:
        raise _too_small("the placement group", sum(room), shards, bundles, config, gpus)
    order = by_node([bundle.node for bundle in bundles])
    if gpus:
        return [index for index in order for _ in range(room[index])]
    return [index for turn in range(max(room)) for index in order if turn < room[index]]


def by_node(nodes: Sequence[str]) -> list[int]:
    """Given each bundle's. Ray numbers bundles across nodes, and neighbouring ranks talk most."""
    return sorted(range(len(nodes)), key=lambda index: nodes.index(nodes[index]))


def _gpu_room(config: EngineConfig, bundle: Bundle) -> int:
    """An engine has at most one shard on each of a bundle's cards."""
    if bundle.gpus < config.gpus_per_shard or (uses_nccl(config) and bundle.gpus <= HALF_A_CARD):
        return 0
    return max(1, int(bundle.gpus)) if config.gpus_per_shard > HALF_A_CARD else 1


def _cpu_room(bundle: Bundle) -> int:
    return max(1, int(bundle.resources.get("CPU", 0)))


def _too_small(
    what: str, room: int, shards: int, bundles: Sequence[Bundle], config: EngineConfig, gpus: bool
) -> EngineError:
    if not gpus:
        advice = "a bundle holds a shard for each of its CPUs"
    elif any(bundle.gpus > 1 for bundle in bundles) and config.gpus_per_shard <= HALF_A_CARD:
        advice = (
            "with gpus_per_shard at 0.5 or less, Ray would put a bundle's shards on one card, so "
            'give each card a bundle of {"GPU": 1}'
        )
    else:
        advice = 'give each shard a bundle of {"GPU": 1}'
    return EngineError(f"{what} has room for {room} shard(s), but must hold {shards}: {advice}")


class ReplicaBundles:
    """Each new replica takes the first that are free, and keeps them through its restarts."""

    def __init__(self, indices: Sequence[int]) -> None:
        """As `shard_bundles` gives them."""
        self._indices = indices
        self._taken: dict[int, list[int]] = {}  # by replica: its places in `indices`

    def take(self, replica_id: int, shards: int, live: Container[int]) -> tuple[int, ...]:
        """Those of replicas that are not `live` are free again."""
        self._taken = {each: places for each, places in self._taken.items() if each in live}
        if replica_id not in self._taken:
            taken = {place for places in self._taken.values() for place in places}
            free = [place for place in range(len(self._indices)) if place not in taken]
            if len(free) < shards:
                raise EngineError(
                    f"the placement group has room for {len(free)} more shard(s), "
                    f"but a replica has {shards}"
                )
            self._taken[replica_id] = free[:shards]
        return tuple(self._indices[place] for place in self._taken[replica_id])
