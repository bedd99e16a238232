import pytest

from vllm_gaudi_logprobs.scoring.shapes import Shapes
from vllm_gaudi_logprobs.settings import (
    CACHE_MB,
    MAX_ENTRIES,
    MAX_HOST_MB,
    MAX_PENDING_MB,
    ROWS,
    SCORER,
    Settings,
    SettingsError,
    parse,
)


def test_unset_and_empty_mean_the_defaults():
    assert (
        parse({})
        == parse({ROWS: "", MAX_HOST_MB: " ", SCORER: ""})
        == Settings(512, 16384, "auto", 2**25, 1024, 4096)
    )


def test_spaces_and_case_do_not_matter():
    assert parse({ROWS: " 256\n", MAX_HOST_MB: "7 ", SCORER: " Plain"}) == Settings(256, 7, "plain")


@pytest.mark.parametrize(("asked", "used"), [(1, 128), (127, 128), (255, 128), (1000, 896)])
def test_rows_are_rounded_down_with_a_warning(asked, used, logged):
    assert parse({ROWS: str(asked)}).rows == used
    assert f"{ROWS}={asked} is not a multiple of 128; using {used}" in logged.text


@pytest.mark.parametrize("name", [ROWS, MAX_HOST_MB, MAX_ENTRIES, MAX_PENDING_MB])
@pytest.mark.parametrize("value", ["0", "-128", "1.5", "512MB", "1e3", "²", "auto"])
def test_a_bad_number_names_the_variable(name, value):
    with pytest.raises(SettingsError, match=f"{name} must be a positive integer, not '{value}'"):
        parse({name: value})


def test_the_cache_may_be_of_no_size():
    assert parse({CACHE_MB: "0"}).cache_mb == 0
    with pytest.raises(SettingsError, match=f"{CACHE_MB} must be 0 or a positive integer"):
        parse({CACHE_MB: "-1"})


def test_a_bad_scorer_lists_the_choices():
    with pytest.raises(SettingsError, match=f"{SCORER} must be auto, plain or stock, not 'fast'"):
        parse({SCORER: "fast"})


@pytest.mark.parametrize(("max_k", "rows"), [(20, 1920), (-1, 896)])
def test_rows_are_lowered_to_keep_tensors_under_2_gib(max_k, rows):
    assert Shapes.fit(8192, max_k, 262144).rows == rows


@pytest.mark.parametrize(
    ("max_k", "sizes"), [(0, [0]), (20, [0, 1, 8, 20]), (-1, [0, 1, 8, 32, 128, 300])]
)
def test_k_takes_a_few_values(max_k, sizes):
    assert Shapes.fit(512, max_k, 300).k_sizes == sizes


@pytest.mark.parametrize(("max_k", "count"), [(0, 2), (20, 7), (100, 9)])
def test_the_extras_at_most_double_the_shapes(max_k, count):
    assert len(Shapes.fit(512, max_k, 300, extras=True).column_sets) == count
