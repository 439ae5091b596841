"""Compiles the kernels in ways that setup.py doesn't."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelfleet_engine.backends import native

KERNELS = Path(native.__file__).with_name("kernels")
_FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-Wall", "-Werror", "-Wno-psabi"]


def build(compiler, target, *flags, sources=()):
    def compile_one(source):
        output = target.with_name(f"{target.stem}-{source.stem}.o")
        subprocess.run([compiler, *_FLAGS, *flags, f"-I{KERNELS}", "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, [*KERNELS.glob("*.c"), *sources]))
    subprocess.run([compiler, *flags, *objects, "-pthread", "-lm", "-o", target], check=True)
    return target


def require(programs, packages):
    if all(map(shutil.which, programs)):
        return
    if os.geteuid() or not shutil.which("apt-get"):
        pytest.skip(f"needs {' and '.join(programs)}: apt-get install {' '.join(packages)}")
    apt = ["apt-get", "-qq", "-oDPkg::Lock::Timeout=300"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--yes", "--no-install-recommends", *packages], check=True)
