"""Sends every Triton launch through the real compiler for a card that isn't there, and runs none."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import jit


@contextmanager
def compiling_for(capability):
    """Yields the compiled kernels, a dictionary that grows."""
    target = GPUTarget("cuda", capability[0] * 10 + capability[1], 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    kernels, run = {}, jit.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels


def resources(kernel):
    """A thread's registers, and the bytes that spill out of them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK"))
