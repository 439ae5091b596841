"""The Arm kernels under QEMU, against this machine's, which other tests hold to transformers."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.engine.other_builds.building import build, require

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="cross-compiles from x86-64 Linux"
    ),
]

PROGRAM = Path(__file__).with_name("logits.c")


def logits(*command):
    """By instruction set, then by weight format and KV format."""
    found = {}
    for isa, weights, cache, *values in map(
        str.split, subprocess.check_output(command, text=True).splitlines()
    ):
        found.setdefault(isa, {})[weights, cache] = np.array(values, float)
    return found


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    program = build("gcc", tmp_path_factory.mktemp("host") / "logits", "-O1", sources=[PROGRAM])
    return next(iter(logits(program).values()))


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    compiler = "aarch64-linux-gnu-gcc"
    require([compiler, "qemu-aarch64"], ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"])
    return build(compiler, tmp_path_factory.mktemp("arm") / "logits", "-O2", "-static", sources=[PROGRAM])


@pytest.mark.parametrize(
    ("processor", "isas"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a72", ["portable"])]
)
def test_arm_gives_the_same_logits_with_the_kernels_that_it_has(expected, arm_program, processor, isas):
    found = logits("qemu-aarch64", "-cpu", processor, arm_program)
    assert list(found) == isas
    for isa in isas:
        for (weights, cache), wanted in expected.items():
            # Instruction sets round a product's inputs to 8 bits differently.
            is_rounded = weights in ("int8", "int4", "affine8")
            tolerance = 0.06 if is_rounded else 1e-5 if cache == "float32" else 0.005
            error = np.linalg.norm(found[isa][weights, cache] - wanted) / np.linalg.norm(wanted)
            assert error < tolerance, (isa, weights, cache)
