"""Where each request's rows are in a prefill forward's output, and which tokens they predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace


class LayoutError(Exception):
    """The runner did not lay a forward out the way this module expects."""


@dataclass(frozen=True)
class Chunk:
    """The part of one request's prompt that a step computes."""

    req_id: str
    prompt: Sequence[int]
    k: int
    start: int
    length: int
    skip: int = 0  # leading positions that the client does not want scored

    @property
    def positions(self) -> range:
        """Those to score. Position p predicts token p + 1, so the last token has no row."""
        return range(
            max(self.start, self.skip), min(self.start + self.length, len(self.prompt) - 1)
        )

    @property
    def is_last(self) -> bool:
        """Whether the step samples a token. A chunk that ends one short has every row, but not."""
        return self.start + self.length >= len(self.prompt)


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one request."""

    req_id: str
    k: int
    slot: int  # which of the forward's requests
    row: int  # in the flattened output
    position: int  # in the prompt
    targets: Sequence[int]

    def __len__(self) -> int:
        return len(self.targets)

    def split(self, n: int) -> tuple["Span", "Span"]:
        rest = replace(self, row=self.row + n, position=self.position + n, targets=self.targets[n:])
        return replace(self, targets=self.targets[:n]), rest


@dataclass(frozen=True)
class Layout:
    batch: int
    width: int
    spans: Sequence[Span]

    def check(self, output_shape: Sequence[int]) -> None:
        """Models return [B, T, H] or [B * T, H]; the rows are in the same order in both."""
        if tuple(output_shape[:-1]) not in ((self.batch, self.width), (self.batch * self.width,)):
            raise LayoutError(
                f"{self.batch} x {self.width} tokens gave an output of shape {list(output_shape)}"
            )


def resolve(
    chunks: Mapping[str, Chunk],
    req_ids: Sequence[str],
    scheduled: Mapping[str, int],
    tokens: Sequence[Sequence[int]],  # [B, T], the forward's input
    merged: bool,
) -> Layout:
    """Each request has a right-padded line of `tokens`, or, if `merged`, all share one line."""
    batch, width = len(tokens), len(tokens[0])
    spans, row = [], 0
    for slot, req_id in enumerate(req_ids):
        chunk = chunks.get(req_id)
        if chunk and (wanted := chunk.positions):
            first_row = row + wanted.start - chunk.start
            line, column = divmod(first_row, width)
            # Arithmetic alone would score the wrong rows silently if the runner's padding changed.
            found = tokens[line][column : column + len(wanted)] if line < batch else ()
            if list(found) != list(chunk.prompt[wanted.start : wanted.stop]):
                raise LayoutError(
                    f"the prompt is not at row {first_row} of {batch} x {width} tokens"
                )
            targets = chunk.prompt[wanted.start + 1 : wanted.stop + 1]
            spans.append(Span(req_id, chunk.k, slot, first_row, wanted.start, targets))
        row += scheduled[req_id] if merged else width
    return Layout(batch, width, spans)
