"""What the array route makes of a request's body."""

import base64
import io
import json
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.arrays import encode
from vllm_gaudi_logprobs.plugin.arrays import npy, schema
from vllm_gaudi_logprobs.plugin.core.refusal import Refusal
from vllm_gaudi_logprobs.plugin.wire import extra_args

IDS = "prompt_logprob_token_ids"
LIMITS = schema.Limits(vocab_size=100, max_model_len=50, max_logprobs=20, longest_token=4)
GOOD = np.arange(6).reshape(3, 2)
INTEGERS = arrays.arrays(
    arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0),
)


def quick(test):
    return seed(0)(settings(max_examples=300, database=None, deadline=None)(test))


def read(body, limits=LIMITS):
    request = schema.parse(body)
    return schema.to_scoring_params(request, len(schema.prompt_of(request, limits)), limits)


def ask_of(**fields):
    return read(json.dumps({"prompt": [5, 6, 7, 8]} | fields).encode())


def claiming(shape):
    header = {"descr": "<i8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return base64.b64encode(file.getvalue()).decode()


@quick
@given(INTEGERS, st.booleans())
def test_any_integer_array_comes_back(array, is_fortran):
    array = array.copy("F" if is_fortran else "C")
    assert np.array_equal(npy.parse_integers(encode(array)), array)


@quick
@given(INTEGERS, st.data())
def test_a_damaged_file_is_refused_or_read_as_numpy_reads_it(array, data):
    file = bytearray(base64.b64decode(encode(array)))
    first = data.draw(st.integers(0, min(len(file), 80)))
    file[first : first + data.draw(st.sampled_from([0, 1, 2, 999]))] = data.draw(
        st.binary(max_size=2) | st.sampled_from([b"9" * 30, b"-", b"(", b"O", b"True"])
    )
    try:
        parsed = npy.parse_integers(base64.b64encode(file).decode())
    except ValueError:
        return
    assert np.array_equal(parsed, np.load(io.BytesIO(file)))


@quick
@given(st.lists(st.binary(max_size=9)))
def test_base64_of_parts_is_that_of_the_whole(parts):
    assert b"".join(npy.to_base64(parts)) == base64.b64encode(b"".join(parts))


def test_a_large_array_goes_out_in_parts():
    array = np.arange(5_000_000, dtype=np.int32).reshape(-1, 100)[:, 1:]
    blocks = [array[:7], array[7:]]
    parts = [npy.header(blocks), *(rows.tobytes() for it in blocks for rows in npy.cut(it))]
    assert max(map(len, parts)) <= 2**16
    assert np.array_equal(npy.parse_integers(b"".join(npy.to_base64(parts)).decode()), array)


@pytest.mark.parametrize(
    "ids", [GOOD.tolist(), encode(GOOD), encode(np.asfortranarray(GOOD, ">u2"))]
)
def test_chosen_ids_reach_the_engine_in_any_form(ids):
    params = type(
        "Params", (), {"extra_args": {extra_args.KEY: extra_args.pack(ask_of(**{IDS: ids}))}}
    )
    assert extra_args.scoring_params_of(params, 100).chosen.tolist() == GOOD.tolist()


@pytest.mark.parametrize(("prompt", "ids"), [([1], []), ([1, 2], [[]]), ([1, 2], [[-1, 99]])])
@pytest.mark.parametrize("indent", [None, 2])
def test_so_do_the_smallest(prompt, ids, indent):
    assert (
        read(json.dumps({"prompt": prompt, IDS: ids}, indent=indent).encode()).chosen.tolist()
        == ids
    )


def test_the_temperature_reaches_the_engine():
    assert [
        extra_args._unpack(extra_args.pack(ask_of(temperature=t))).temperature for t in (0.7, 2)
    ] == [
        0.7,
        2,
    ]
    assert ask_of().temperature == 1


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("max_tokens", 1, "no such field"),
        ("prompt", [], "empty"),
        ("prompt", [[1, 2]], "send them concurrently"),
        ("prompt", ["one", "two"], "send them concurrently"),
        ("prompt", [1, 2.5], "`int`"),
        ("prompt", None, "got `null`"),
        ("prompt", [1] * 51, "51 ids, .* context length is 50"),
        ("temperature", 0, "> 0"),
        ("temperature", -1.5, "> 0"),
        ("temperature", "1", "`float`"),
        ("temperature", 10**400, "out of range"),
        ("prompt", [1, 100], "from 0 to 99"),
        ("prompt", [-1, 1], "from 0 to 99"),
        ("prompt_logprobs", 21, "at most 20"),
        ("prompt_logprobs", -1, "at most 20"),
        ("prompt_logprobs", True, "`int`"),
        ("prompt_logprob_start", 3, "less than 3"),
        ("prompt_logprob_start", -1, ">= 0"),
        ("entropy", "yes", "`bool`"),
        ("cache_salt", "", "length >= 1"),
        pytest.param("cache_salt", "s" * 1025, "length <= 1024", id="long salt"),
        ("priority", 2**63, "<= "),
        (IDS, [[1], [2]], r"must be \[3, m\], but it has more or fewer rows"),
        (IDS, encode(GOOD[:2]), r"must be \[3, m\], not \[2, 2\]"),
        (IDS, 5, "got `int`"),
        (IDS, [1, 2, 3], "array"),
        (IDS, [[1], [2, 3], [4]], "differ in length"),
        (IDS, [[1.5]] * 3, "`int`"),
        (IDS, [[100]] * 3, "from 0 to 99"),
        (IDS, [[-2]] * 3, "from 0 to 99"),
        (IDS, [[10**30]] * 3, "from 0 to 99"),
        (IDS, [[1] * 21] * 3, "allows 20"),
        (IDS, encode(GOOD + 2**32), "from 0 to 99"),
        (IDS, encode(GOOD.flatten()), "shape"),
        (IDS, encode(GOOD * 1.0), "not float64"),
        (IDS, encode(GOOD.astype(object), allow_pickle=True), "not object"),
        (IDS, encode(GOOD)[:-8], "size that its header claims"),
        (IDS, claiming((10**9, 10**9)), "size that its header claims"),
        (IDS, claiming((0, 10**30)), "shape that no array can have"),
        (IDS, "not base64!", "not a base64"),
    ],
)
def test_a_bad_field_is_named(field, value, cause):
    with pytest.raises(Refusal, match=f"^{field}: .*{cause}"):
        ask_of(**{field: value})


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"prompt":' + b"[" * 10**5])
def test_so_is_a_body_that_is_no_object(body):
    with pytest.raises(Refusal, match=r"^the body: "):
        schema.parse(body)


def test_lists_nested_to_any_depth_are_refused():
    """The body's parser and the field's run out of stack at slightly different depths."""
    for depth in range(3, sys.getrecursionlimit()):
        nested = "[" * depth + "]" * depth
        with pytest.raises(Refusal):
            read(f'{{"prompt": [1, 2], "{IDS}": {nested}}}'.encode())


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_what_json_cannot_hold_is_quoted(value):
    with pytest.raises(Refusal, match=r'"temperature": (Inf|NaN)'):
        ask_of(temperature=value)


@pytest.mark.parametrize("body", [b"{}", b'{"prompt": "\xff"}'])
def test_a_prompt_that_is_absent_or_not_utf_8_is_named(body):
    with pytest.raises(Refusal, match=r"^prompt: "):
        read(body)


MANY = 200_000
BAD_BODIES = {
    "a long prompt": {"prompt": [1] * MANY},
    "many prompts": {"prompt": [[1]] * MANY},
    "many rows": {IDS: [[]] * MANY},
    "a flat list": {IDS: [1] * MANY},
    "a long row": {"prompt": [1, 2], IDS: [[1] * MANY]},
    "the last id": {"prompt": [1] * 1001, IDS: [[1] * 200] * 999 + [[1] * 199 + [-2]]},
    "the last id of an array": {"prompt": [1] * 1001, IDS: encode(np.full((1000, 200), -2))},
    "a list for a number": {"priority": [1] * MANY},
    "a long unknown field": {"other": [{}] * MANY},
    "many unknown fields": dict.fromkeys(map(str, range(MANY // 4)), 1),
}


@pytest.mark.parametrize("fault", BAD_BODIES)
def test_a_bad_body_is_refused_in_a_few_times_its_size(fault):
    body = json.dumps({"prompt": [1, 2, 3]} | BAD_BODIES[fault], separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        with pytest.raises(Refusal) as refusal:
            read(body, schema.Limits(1000, 2000, 200, 4))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(body) and len(str(refusal.value)) < 200


def test_the_largest_valid_request_is_within_the_limit_on_bodies():
    limits = schema.Limits(vocab_size=10**6, max_model_len=2000, max_logprobs=50, longest_token=100)
    ids = [[10**6 - 1] * 50] * 1998
    for prompt in ([10**6 - 1] * 1999, "🙂" * 100 * 1999):
        text = json.dumps({"prompt": prompt, IDS: ids, "cache_salt": "🙂" * 1024}, indent=4)
        assert limits.body_bytes / 3 < len(text.replace("\n", "\r\n")) < limits.body_bytes
