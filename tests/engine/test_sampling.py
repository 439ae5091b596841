import numpy as np
import pytest

from modelfleet_engine.model.sampling import sample
from modelfleet_engine.scheduling.request import Sampling

LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_tokens_follow_the_requested_distribution(options, weights):
    draws = [sample(LOGITS, Sampling(**options), position) for position in range(4000)]
    shares = np.bincount(draws, minlength=4) / len(draws)
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.03)
    assert [share == 0 for share in shares] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_no_token(value):
    assert sample(np.array([0, value], np.float32), Sampling(), 0) is None
