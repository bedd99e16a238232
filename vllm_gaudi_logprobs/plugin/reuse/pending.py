"""A request that is still owed its scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ... import settings
from ...scoring.accumulator import Accumulator
from ...scoring.params import ScoringParams


@dataclass(eq=False)
class PendingScores:
    prompt: Sequence[int]
    scoring: ScoringParams

    @cached_property
    def accumulator(self) -> Accumulator:
        """It is made on first use, so that a long queue holds no buffers."""
        return Accumulator(self.prompt, self.scoring, settings.load().max_host_mb)
