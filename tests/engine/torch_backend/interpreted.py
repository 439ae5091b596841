"""Runs the kernel checks in Triton's interpreter, which must be chosen before Triton is first imported."""

import json
import sys
import traceback

import torch

from benchmarks.gpu_check.kernel_checks import checks
from modelfleet_engine.backends.torch.devices import CpuDevice
from modelfleet_engine.backends.torch.kernels.launch import TritonOperations


def main(dtype, major, minor, processors):
    torch.set_num_threads(1)
    device = CpuDevice()
    device.dtype = getattr(torch, dtype)
    device.operations = TritonOperations((int(major), int(minor)), int(processors))
    failures = {}
    for name, check in checks(device):
        try:
            check()
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
