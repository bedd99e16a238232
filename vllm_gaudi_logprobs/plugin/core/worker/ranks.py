"""vLLM's tensor-parallel group, as the scorer takes it."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group

from ....scoring.device import Alone, Group


def tensor_parallel_ranks() -> Group:
    group = get_tp_group()
    return _Ranks(group) if group.world_size > 1 else Alone()


class _Ranks:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = group.rank_in_group
        self.size: int = group.world_size

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([int(flag)])
        torch.distributed.all_reduce(flags, group=self._group.cpu_group)
        return bool(flags.item())

    def all_reduce(self, tensor: Tensor) -> Any:
        return self._group.all_reduce(tensor)

    def all_gather(self, tensor: Tensor) -> Any:
        return self._group.all_gather(tensor, dim=0)
