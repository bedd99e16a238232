"""Where each request's rows are in a prefill forward's output, and which tokens they predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .params import ScoringParams


class LayoutError(Exception):
    """The runner did not lay a forward out the way this module expects."""


@dataclass(frozen=True)
class Chunk:
    """The part of one request's prompt that a step computes."""

    req_id: str
    prompt: Sequence[int]
    scoring: ScoringParams
    start: int
    length: int

    @property
    def positions(self) -> range:
        """Those of its positions that are to be scored."""
        asked = self.scoring.positions(len(self.prompt))
        return range(max(self.start, asked.start), min(self.start + self.length, asked.stop))


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one chunk."""

    chunk: Chunk
    positions: range  # in the prompt
    slot: int  # which of the forward's requests it belongs to
    row: int  # where it begins in the flattened output

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def tokens(self) -> Sequence[int]:
        return self.chunk.prompt[self.positions.start : self.positions.stop]

    @property
    def targets(self) -> Sequence[int]:
        return self.chunk.prompt[self.positions.start + 1 : self.positions.stop + 1]

    def split(self, n: int) -> tuple["Span", "Span"]:
        rest = replace(self, positions=self.positions[n:], row=self.row + n)
        return replace(self, positions=self.positions[:n]), rest


@dataclass(frozen=True)
class Layout:
    batch: int
    width: int
    spans: Sequence[Span]

    def check_tokens(self, tokens: Sequence[Sequence[int]]) -> None:
        """Arithmetic alone would score the wrong rows silently if the runner's padding changed."""
        for span in self.spans:
            line, column = divmod(span.row, self.width)
            if list(tokens[line][column : column + len(span)]) != list(span.tokens):
                raise LayoutError(f"the prompt is not at row {span.row} of {self}")

    def check_output(self, shape: Sequence[int]) -> None:
        """Models return [B, T, H] or [B * T, H]; the rows are in the same order in both."""
        if tuple(shape[:-1]) not in ((self.batch, self.width), (self.batch * self.width,)):
            raise LayoutError(f"{self} gave an output of shape {list(shape)}")

    def __str__(self) -> str:
        return f"{self.batch} x {self.width} tokens"


def resolve(
    chunks: Mapping[str, Chunk],
    req_ids: Sequence[str],
    scheduled: Mapping[str, int],
    shape: Sequence[int],  # [B, T], of the forward's token ids
    merged: bool,
) -> Layout:
    """Each request has a right-padded line of tokens, or, if `merged`, all share one line."""
    batch, width = shape
    spans, row = [], 0
    for slot, req_id in enumerate(req_ids):
        if (chunk := chunks.get(req_id)) and (wanted := chunk.positions):
            spans.append(Span(chunk, wanted, slot, row + wanted.start - chunk.start))
        row += scheduled[req_id] if merged else width
    layout = Layout(batch, width, spans)
    if spans and max(span.row + len(span) for span in spans) > batch * width:
        raise LayoutError(f"the prompts do not fit in {layout}")
    return layout
