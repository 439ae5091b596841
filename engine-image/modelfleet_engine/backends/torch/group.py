"""The ranks that share a model, as one of them sees it."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(minutes=10)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    def join(self, meeting_file: str, place: torch.device) -> None:
        if self.size == 1:
            return
        # The ranks share a pod, and their ports have no authentication.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        distributed.init_process_group(
            "nccl" if place.type == "cuda" else "gloo",
            store=distributed.FileStore(meeting_file, self.size),  # type: ignore[attr-defined]
            rank=self.rank,
            world_size=self.size,
            timeout=_PATIENCE,
        )

    def leave(self) -> None:
        if self.size > 1 and distributed.is_initialized():
            distributed.destroy_process_group()

    def summed(self, part: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(part)
        return part

    def side_by_side(self, part: Tensor) -> Tensor:
        """Every rank's columns, in the ranks' order."""
        if self.size == 1:
            return part
        whole = part.new_empty(self.size, *part.shape)
        distributed.all_gather(list(whole), part)
        return whole.transpose(0, 1).flatten(1)

    def least(self, count: int, place: torch.device) -> int:
        if self.size == 1:
            return count
        return int(self.side_by_side(torch.tensor([[count]], device=place)).min())
