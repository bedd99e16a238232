"""Start-up: probe tiles that check the fused scorer against the plain one, and compile shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..log import logger
from ..settings import ROWS
from .device import Execution
from .layout import Chunk, Span
from .params import ScoringParams
from .rows import Rows
from .scorer import Scorer
from .shapes import Columns, Shapes
from .tiles import Inputs, Tiler

# Both scorers reduce the same logits in fp32, so only the order of their sums differs.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Probe:
    """Makes inputs like a model's, the same on every rank."""

    hidden_size: int
    dtype: torch.dtype
    device: torch.device
    lora_mask: Tensor | None = None  # [1, adapter slots * rank], on the host

    def inputs(self, rows: int) -> Inputs:
        """Built on the host: the device may skip its own fills around compile-only mode."""
        hidden = torch.randn(rows, self.hidden_size, generator=torch.Generator().manual_seed(0))
        mask = None if self.lora_mask is None else self.lora_mask.repeat(rows, 1).to(self.device)
        return Inputs(hidden.to(self.dtype).to(self.device), mask)

    def score(self, scorer: Scorer, shapes: Shapes, rows: int, columns: Columns) -> Rows | None:
        """One tile, by the way that a request's rows take. None after an exception or a NaN."""
        last_id = scorer.head.vocab_size - 1
        prompt = [0, *(last_id * row // (rows - 1) for row in range(rows))]
        scoring = ScoringParams(columns.k)
        if columns.extras:
            chosen = np.add.outer(prompt[1:], np.arange(columns.k)) % (last_id + 2) - 1
            scoring = ScoringParams(columns.k, 0, chosen.astype(np.int32), entropy=True)
        tiler = Tiler(shapes, scorer.execution)
        chunk = Chunk("probe", prompt, scoring, 0, rows)
        first, second = Span(chunk, range(rows), 0, 0).split(rows // 2)
        second = replace(second, chunk=replace(chunk, scoring=replace(scoring, temperature=2)))
        (tile,) = (*tiler.add([first, second], *self.inputs(shapes.rows)), *tiler.flush())
        tile = replace(tile, columns=columns)
        summaries = scorer.launch(tile)
        found = None if summaries is None else scorer.read(tile, summaries)
        return found if found is not None and found.is_sound else None


def rehearse_selection(
    shapes: Shapes, execution: Execution, output: Tensor, lora_mask: Tensor | None
) -> None:
    """Compile the taking of rows from an output of this shape, into a new tile and a begun one."""
    tiler, span = (
        Tiler(shapes, execution),
        Span(Chunk("probe", [0, 0], ScoringParams(), 0, 1), range(1), 0, 0),
    )
    for _ in range(2):
        list(tiler.add([span], output, lora_mask))


def agrees(
    fused: Scorer,
    plain: Scorer,
    probe: Probe,
    shapes: Shapes,
    row_sizes: Sequence[int],
    column_sets: Sequence[Columns],
) -> bool:
    """Whether the fused scorer gives the plain one's numbers at these shapes, on every rank."""
    # One more than the largest k shows whether the last place is tied.
    reference = Columns(min(max(column_sets).k + 1, plain.head.vocab_size), shapes.extras)

    # No early exit: the other ranks are waiting in each tile's collectives.
    faults, uncompared = [], []
    for rows in row_sizes:
        expected = probe.score(plain, shapes, rows, reference)
        if expected is None:
            uncompared.append(rows)
        for columns in column_sets:
            if fault := _difference(probe.score(fused, shapes, rows, columns), expected):
                faults.append(f"{fault} at {rows} rows and k = {columns.k}")

    # The plain scorer needs more memory. Where only it fails, falling back would serve nobody.
    if row_sizes[0] in uncompared:
        faults.insert(0, "nothing to compare with: the plain scorer failed too")
    elif uncompared:
        logger.warning(
            "vllm-gaudi-logprobs: the plain scorer failed at %s rows, so the fused one is "
            "unchecked there. If the device is short of memory, lower %s.",
            uncompared,
            ROWS,
        )
    if not plain.head.ranks.any(bool(faults)):
        return True
    logger.warning(
        "vllm-gaudi-logprobs: the fused scorer failed its start-up check (%s), so every rank "
        "uses the slower plain scorer.",
        faults[0] if faults else "on another rank",
    )
    return False


def _difference(got: Rows | None, expected: Rows | None) -> str | None:
    if got is None:
        return "an exception or NaN"
    if expected is None:
        return None
    for what, ours, theirs in (
        ("target scores", got.scores[:, :1], expected.scores),
        ("ranks", got.ranks, expected.ranks),
        ("top scores", got.scores, expected.scores),
        ("chosen scores", got.chosen, expected.chosen),
        ("entropies", got.entropy, expected.entropy),
    ):
        if not np.allclose(ours, theirs[:, : ours.shape[1]], rtol=0, atol=_TOLERANCE):
            return f"other {what}"
    same_as_next = expected.scores[:, 1:-1] == expected.scores[:, 2:]
    tied = np.pad(same_as_next, ((0, 0), (0, 1))) | np.pad(same_as_next, ((0, 0), (1, 0)))
    same = got.token_ids[:, 1:] == expected.token_ids[:, 1 : 1 + got.k]
    return None if (same | tied[:, : got.k]).all() else "other top ids"
