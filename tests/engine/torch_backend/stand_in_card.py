"""A stand-in for a GPU. Its tensors have shapes and no contents, so reading one is an error."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.fx.experimental import _config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modelfleet_engine.backends.torch.devices import CpuDevice, DeviceMemory
from modelfleet_engine.backends.torch.kernels.launch import TritonOperations


def ignore(*_, **__):
    """A mock would keep its arguments, and their memory."""


def without_self_check():
    """The card has no results to compare."""
    return mock.patch("modelfleet_engine.backends.torch.startup.self_check", ignore)


@contextmanager
def without_verdicts():
    """The self-check makes every launch and allocation, and reads no result."""
    package = "modelfleet_engine.backends.torch"
    with (
        mock.patch(f"{package}.comparisons.require_within", ignore),
        mock.patch(f"{package}.self_check.require_within", ignore),
        _config.patch(meta_nonzero_assume_all_nonzero=True),
    ):
        yield


class StandInCard(CpuDevice, TorchDispatchMode):
    """Inside its `with`, it counts memory as torch's allocator holds it: at its peak, until released."""

    def __init__(self, capability=(9, 0), processors=132, total_bytes=80 << 30, others_bytes=0):
        CpuDevice.__init__(self)
        TorchDispatchMode.__init__(self)
        self.name = "stand-in card"
        self.torch_device = torch.device("meta")
        self.dtype = torch.bfloat16 if capability >= (8, 0) else torch.float16
        self.operations = TritonOperations(capability, processors)
        self.total_bytes, self.others_bytes = total_bytes, others_bytes
        self.live_bytes = self.held_bytes = self.calls = 0
        self._storages = set()

    def recorder(self):
        def record(work):
            work()
            return lambda: None

        return record

    def memory(self):
        return DeviceMemory(self.total_bytes - self.others_bytes - self.held_bytes, self.total_bytes)

    def release_cache(self):
        self.held_bytes = self.live_bytes

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if id(storage) in self._storages:
            return
        self._storages.add(id(storage))
        weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
        self.live_bytes += storage.nbytes()
        self.held_bytes = max(self.held_bytes, self.live_bytes)
        if self.memory().free_bytes < 0:
            raise torch.OutOfMemoryError("The stand-in card is full")

    def _forget(self, key, size_bytes):
        self._storages.remove(key)
        self.live_bytes -= size_bytes
