"""A trainer's sharded tensors, made whole. `ShardedTensor` is a private name of torch."""

import torch
import torch.distributed as dist
from torch import Tensor

from hocket.models.weights.checkpoint import CheckpointError


def whole_tensor(name: str, tensor: Tensor) -> Tensor:
    """For a tensor with shards on other ranks this is a collective, which they must join."""
    if name.endswith("_flat_param"):
        raise CheckpointError(f"{name} is FSDP's flat buffer: pass the model's state_dict()")
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        tensor = _gathered(tensor)
    if tensor.is_meta:
        raise CheckpointError(f"{name} is on the meta device, and has no values")
    return tensor.detach()


def _gathered(tensor: Tensor) -> Tensor:
    # Whoever has such a tensor has imported these already. For others they would be slow.
    from torch.distributed._shard.sharded_tensor import ShardedTensor
    from torch.distributed.tensor import DTensor

    if isinstance(tensor, DTensor):
        return tensor.full_tensor()
    if isinstance(tensor, ShardedTensor):
        device = next((shard.tensor.device for shard in tensor.local_shards()), None)
        whole = torch.empty(tensor.size(), dtype=tensor.dtype, device=device)
        tensor.gather(dist.get_rank(), whole)  # With no dtype, as the other ranks call it.
        return whole
    return tensor
