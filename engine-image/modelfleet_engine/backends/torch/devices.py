"""Defines the device on which a rank computes. Every direct call to `torch.cuda` is in this module."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from modelfleet_engine.backends.native.cores import usable_cores
from modelfleet_engine.backends.torch.operations import Operations
from modelfleet_engine.backends.torch.plain import PlainOperations
from modelfleet_engine.settings import EngineSettings
from modelfleet_engine.spec.errors import StartupError
from modelfleet_engine.spec.gpu_footprint import MIN_COMPUTE_CAPABILITY

Work = Callable[[], None]


class DeviceMemory(NamedTuple):
    free_bytes: int
    total_bytes: int


class Device(Protocol):
    name: str
    torch_device: torch.device
    dtype: torch.dtype
    operations: Operations

    def staged(self, values: NDArray[Any]) -> Tensor:
        """Returns the values as a host tensor that can be copied to the device asynchronously."""

    def recorder(self) -> Callable[[Work], Work]:
        """Returns a function that captures work as a graph, to be replayed on the same tensors.

        The graphs of one recorder share their memory.
        """

    def memory(self) -> DeviceMemory | None:
        """Waits for queued work, then returns the free and total memory, or None if it is not measured."""

    def release_cache(self) -> None:
        """Frees the memory that torch has cached and no tensor uses."""


def upload(device: Device, values: NDArray[Any]) -> Tensor:
    return device.staged(values).to(device.torch_device, non_blocking=True)


class CpuDevice:
    """Computes on the CPU in float32.

    A replay reruns the work on the padded buffers that a graph would have.
    """

    def __init__(self) -> None:
        self.name = "cpu"
        self.torch_device = torch.device("cpu")
        self.dtype = torch.float32
        self.operations: Operations = PlainOperations()

    def staged(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values)

    def recorder(self) -> Callable[[Work], Work]:
        return lambda work: work

    def memory(self) -> DeviceMemory | None:
        return None

    def release_cache(self) -> None:
        pass


class CudaDevice:
    def __init__(self, index: int) -> None:
        from modelfleet_engine.backends.torch.kernels.launch import TritonOperations

        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        capability = (properties.major, properties.minor)
        if properties.major + properties.minor / 10 < MIN_COMPUTE_CAPABILITY:
            raise StartupError(
                f"The {properties.name} has compute capability {properties.major}.{properties.minor}, and "
                f"the bundled engine needs {MIN_COMPUTE_CAPABILITY}. Use a newer card, or runtime llamacpp."
            )
        self.name: str = properties.name
        self.torch_device = torch.device("cuda", index)
        self.dtype = torch.bfloat16 if capability >= (8, 0) else torch.float16
        self.operations: Operations = TritonOperations(capability, properties.multi_processor_count)

    def staged(self, values: NDArray[Any]) -> Tensor:
        # torch does not reuse pinned memory until the copies from it are done.
        return torch.from_numpy(values).pin_memory()

    def recorder(self) -> Callable[[Work], Work]:
        # Destroying a graph frees its stream's cuBLAS workspace, so graphs that share one must go together.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

        def record(work: Work) -> Work:
            # Warm up first: Triton, cuBLAS and NCCL each initialise at first use, which a capture forbids.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
            graph = torch.cuda.CUDAGraph()
            # In the default mode, a query by NCCL's watchdog thread would spoil the capture.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                work()
            return graph.replay

        return record

    def memory(self) -> DeviceMemory | None:
        torch.cuda.synchronize()
        return DeviceMemory(*torch.cuda.mem_get_info())

    def release_cache(self) -> None:
        torch.cuda.empty_cache()


def open_device(settings: EngineSettings, rank: int) -> Device:
    if settings.device == "cuda":
        torch.set_num_threads(settings.threads or 1)
        return CudaDevice(rank)
    torch.set_num_threads(max(1, (settings.threads or usable_cores()) // settings.tensor_parallel_size))
    return CpuDevice()


def require_gpus(count: int) -> None:
    """Raises StartupError, with the cause, unless CUDA can use at least `count` GPUs."""
    if torch.version.cuda is None:
        raise StartupError(
            f"--device cuda needs a CUDA build of torch, and this is {torch.__version__}. "
            "Use the image modelfleet-engine-cuda. The engine never falls back to the CPU."
        )
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise StartupError(
            f"--device cuda found no GPU that it can use: {error} Check that the node's NVIDIA driver "
            f"supports CUDA {torch.version.cuda}, and that the pod has the NVIDIA runtime "
            "(pod.runtimeClassName). The engine never falls back to the CPU."
        ) from error
    if (found := torch.cuda.device_count()) < count:
        raise StartupError(
            f"--tensor-parallel-size {count} needs {count} GPUs, and CUDA shows {found}. "
            "Lower it, or give the engine more GPUs. The engine never falls back to the CPU."
        )
