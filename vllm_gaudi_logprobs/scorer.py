"""Scores a tile: each rank summarises its shard of the logits, and the host joins the summaries."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .device import Alone, Execution, Group, errors_logged
from .reductions import Reduction
from .tiles import Tile

Projection = Callable[[Tensor, Tensor | None], Tensor]  # hidden, LoRA mask -> [rows, width]


@dataclass(frozen=True)
class Head:
    """A projection to this rank's shard of the logits. A whole head is the case of one shard."""

    project: Projection
    vocab_size: int
    shard_size: int  # the last shard may be narrower
    group: Group = field(default_factory=Alone)

    @property
    def start(self) -> int:
        return self.group.rank_in_group * self.shard_size

    @property
    def width(self) -> int:
        return min(self.shard_size, self.vocab_size - self.start)

    @property
    def narrowest(self) -> int:
        return self.vocab_size - (self.group.world_size - 1) * self.shard_size


class Scores(NamedTuple):
    """On the host. A row that cannot be trusted has NaN for its target."""

    target: Tensor  # [rows] fp32
    rank: Tensor  # [rows] int32
    top: Tensor  # [rows, k] fp32
    top_ids: Tensor  # [rows, k] int32


@dataclass(frozen=True)
class Scorer:
    head: Head
    reduce: Reduction
    execution: Execution

    def launch(self, tile: Tile) -> Tensor:
        """Queue the tile's work on the device. Returns the summaries, [shards * rows, 4 + 2k]."""
        group, mark_step = self.head.group, self.execution.mark_step
        logits = target = summary = None
        with errors_logged():
            logits = self.head.project(tile.hidden, tile.lora_mask)
            picked = self._pick(logits, tile.padded_targets)
            if group.world_size > 1:
                mark_step()  # else the all-reduce would, where an error cannot be caught
            target = picked
        # The shards that do not own a target add zero.
        shared = group.all_reduce(self._nan(tile, 1) if target is None else target)
        if logits is not None and target is not None:
            with errors_logged():
                reduced = self.reduce(logits, shared, tile.padded_k)
                logits = None  # a lazy graph would keep it as an output
                mark_step()
                summary = reduced
        del logits
        if summary is None:
            summary = self._nan(tile, 4 + 2 * tile.padded_k)
        summaries = group.all_gather(summary, dim=0)
        if group.world_size > 1:
            mark_step()
        return summaries

    def read(self, summaries: Tensor, targets: list[int], raw_logits: bool = False) -> Scores:
        """Wait for what `launch` returned, and join the shards."""
        vocab_size, shards = self.head.vocab_size, self.head.group.world_size
        host = summaries.cpu().view(shards, len(targets), -1)
        k = (host.shape[-1] - 4) // 2
        target, counts, peaks, log_totals, top, top_ids = host.split([1, 1, 1, 1, k, k], -1)

        peak = peaks.amax(0)  # [rows, 1]
        log_total = (peaks - peak + log_totals).logsumexp(0)
        top_ids = top_ids + torch.arange(shards).view(-1, 1, 1) * self.head.shard_size
        top, top_ids = torch.cat(top.unbind(), -1), torch.cat(top_ids.unbind(), -1)
        if shards > 1:
            top, places = top.topk(k, -1)
            top_ids = top_ids.gather(1, places)

        # A multimodal placeholder may lie beyond the logits: the model never predicts it.
        inside = torch.tensor([[0 <= token < vocab_size] for token in targets])
        target = target[0].where(inside, -math.inf)
        rank = counts.sum(0).where(inside, vocab_size)
        if not raw_logits:  # the same arithmetic for both, so that equal logits stay equal
            target, top = target - peak - log_total, top - peak - log_total

        # The device's `max` skips NaN, but its sums do not. NaN fails each comparison.
        sound = (log_total > -1) & (log_total < math.log(vocab_size) + 1) & (rank >= 1)
        sound &= ((top_ids >= 0) & (top_ids < vocab_size) & ~top.isnan()).all(-1, keepdim=True)
        return Scores(target.where(sound, math.nan)[:, 0], rank[:, 0].int(), top, top_ids.int())

    def _pick(self, logits: Tensor, targets: list[int]) -> Tensor:
        """The targets' logits where this shard holds them, else zero: [rows, 1] fp32."""
        width = self.head.width
        if logits.shape != (len(targets), width):
            raise ValueError(f"expected logits [{len(targets)}, {width}], not {list(logits.shape)}")
        columns = torch.tensor(targets).unsqueeze(1) - self.head.start
        owned = (columns >= 0) & (columns < width)
        picked = logits.gather(1, columns.where(owned, 0).to(logits.device))
        return picked.float().where(owned.to(logits.device), 0.0)

    def _nan(self, tile: Tile, columns: int) -> Tensor:
        shape = (len(tile.hidden), columns)
        if self.head.group.world_size == 1:  # no collective needs it, and the device may be full
            return torch.tensor(math.nan, dtype=torch.float32).expand(shape)
        return tile.hidden.new_full(shape, math.nan, dtype=torch.float32)
