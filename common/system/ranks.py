"""Sharing one batch between the processes of `torchrun`.

Every rank sees the same global batch, encodes its own shard, and gathers the features. The losses, which couple the
whole batch, are then what one process would compute, and no script has to know about ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def shard(batch: Tensor) -> Tensor:
    return batch.tensor_split(world_size())[rank()]


def gather(local: Tensor, total: int) -> Tensor:
    """The `total` rows of all ranks' shards, in order. Gradients flow to this rank's rows."""
    if world_size() == 1:
        return local
    return _joined(local, [len(rows) for rows in torch.arange(total).tensor_split(world_size())])


def gather_all(*parts: Tensor | None) -> tuple[Tensor | None, ...]:
    """The same for each part of a batch whose size on the other ranks is not known. None stays None."""
    if world_size() == 1:
        return parts
    device = next(part.device for part in parts if part is not None)
    own_sizes = torch.tensor([[0 if part is None else len(part) for part in parts]], device=device)
    sizes = gather(own_sizes, world_size()).T.tolist()
    return tuple(None if part is None else _joined(part, by_rank) for part, by_rank in zip(parts, sizes))


def _joined(local: Tensor, sizes: list[int]) -> Tensor:
    padded = local.new_zeros(max(sizes), *local.shape[1:])
    padded[: len(local)] = local.detach()
    shards = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(shards, padded)
    shards = [rows[:size] for rows, size in zip(shards, sizes)]
    if local.requires_grad:
        # DistributedDataParallel averages the ranks' gradients, and the shards' must add up.
        shards[rank()] = local.detach() + (local - local.detach()) * len(sizes)
    return torch.cat(shards)
