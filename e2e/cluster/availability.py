"""Whether a test that can't have its cluster fails or skips."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from e2e.cluster.host import ClusterError, is_linux_x86_64


@contextmanager
def fail_or_skip_if_unavailable() -> Iterator[None]:
    """Wrap the start of a cluster, or a call of `tool`, but not the tests that use it.

    As root on Linux x86_64, and on GitHub's runners, everything can run, so a skip would hide a fault.
    """
    try:
        yield
    except ClusterError as error:
        if is_linux_x86_64() and (os.geteuid() == 0 or os.environ.get("GITHUB_ACTIONS")):
            pytest.fail(str(error), pytrace=False)
        pytest.skip(f"No cluster can run on this machine: {error}")
