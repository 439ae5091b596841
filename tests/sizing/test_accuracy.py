"""The planner against real vLLM logs. They are other people's, so they are not in this repository."""

import statistics

import pytest

from tests.sizing.vllm_logs import DATA, all_errors, sizes

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"the vLLM logs are not at {DATA}")


@pytest.fixture(scope="module")
def errors():
    return all_errors()


def test_weights_are_within_three_percent(errors):
    assert max(sizes(errors, "weights")) < 0.03


def test_kv_bytes_a_token_are_within_two_percent(errors):
    assert max(sizes(errors, "token_bytes")) < 0.02


def test_the_pool_of_a_recent_release_is_close(errors):
    recent = [each for each in errors if each.release >= (0, 17)]
    assert statistics.median(sizes(recent, "capacity")) < 0.03
    assert max(sizes(recent, "pool_gib")) < 2
