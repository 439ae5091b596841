"""Measures the machine's memory bandwidth and int8 throughput, which no engine can exceed."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    multiply_adds_per_second: float


def measure(threads: int, *, only_avx2: bool) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, target = Path(folder) / "limits", "-mavx2" if only_avx2 else "-march=native"
        subprocess.run(
            ["cc", "-O2", target, "-pthread", Path(__file__).with_suffix(".c"), "-o", program], check=True
        )
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))
