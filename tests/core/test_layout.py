import pytest

from vllm_gaudi_logprobs.scoring.layout import Chunk, Layout, LayoutError, resolve
from vllm_gaudi_logprobs.scoring.params import ScoringParams

CHUNKS = {
    "a": Chunk("a", [10, 11, 12], ScoringParams(1), 0, 3),
    "c": Chunk("c", [30, 31, 32, 33, 34], ScoringParams(), 1, 2),
}
SCHEDULED = {"a": 3, "b": 1, "c": 2}


def lay_out(tokens, merged):
    layout = resolve(CHUNKS, "abc", SCHEDULED, (len(tokens), len(tokens[0])), merged)
    layout.check_tokens(tokens)
    return [(s.chunk.req_id, s.slot, s.row, s.positions.start, s.targets) for s in layout.spans]


@pytest.mark.parametrize(
    ("tokens", "merged", "row"),
    [
        ([[10, 11, 12, -1], [20, -1, -1, -1], [31, 32, -1, -1], [-1] * 4], False, 8),
        ([[10, 11, 12, 20, 31, 32, -1, -1]], True, 4),
    ],
)
def test_rows_are_found_past_a_request_that_does_not_ask(tokens, merged, row):
    assert lay_out(tokens, merged) == [("a", 0, 0, 0, [11, 12]), ("c", 2, row, 1, [32, 33])]


@pytest.mark.parametrize(
    ("tokens", "merged"),
    [
        ([[-1, 10, 11, 12], [-1, -1, -1, 20], [-1, -1, 31, 32]], False),  # padded on the left
        ([[10, 11, 12, 20, 31, 32, -1, -1]], False),
        ([[10, 11, 12, -1], [20, -1, -1, -1], [31, 32, -1, -1]], True),
        ([[10, 11, 12, 20, 31]], True),
    ],
)
def test_another_layout_is_noticed(tokens, merged):
    with pytest.raises(LayoutError, match=r"not at row|do not fit"):
        lay_out(tokens, merged)


@pytest.mark.parametrize("shape", [(128, 2, 8), (2, 8), (2, 64, 8), (1, 2, 128, 8), ()])
def test_another_output_shape_is_noticed(shape):
    with pytest.raises(LayoutError, match="2 x 128 tokens gave"):
        Layout(2, 128, []).check_output(shape)


@pytest.mark.parametrize(
    ("start", "length", "skip", "positions"),
    [
        (0, 4, 0, [0, 1, 2, 3]),
        (4, 1, 0, []),
        (0, 5, 2, [2, 3]),
        (0, 2, 3, []),
        (3, 4, 0, [3]),  # followed by draft tokens
    ],
)
def test_a_chunk_of_a_five_token_prompt(start, length, skip, positions):
    assert (
        list(Chunk("a", [1, 2, 3, 4, 5], ScoringParams(0, skip), start, length).positions)
        == positions
    )
