"""Picks the backend that the flags name."""

from collections.abc import Callable

from modelfleet_engine.backends.protocol import Backend
from modelfleet_engine.errors import StartupError
from modelfleet_engine.model.config import ModelConfig
from modelfleet_engine.model.decoder import DecoderWeights
from modelfleet_engine.settings import Settings

LoadBackend = Callable[[ModelConfig, DecoderWeights, Settings], Backend]


def choose_backend(settings: Settings) -> LoadBackend:
    """Refuses flags that no backend honours, before anything is downloaded."""
    needs_torch = {
        f"--device {settings.device}": settings.device != "cpu",
        f"--backend {settings.backend}": settings.backend != "native",
        f"--tensor-parallel-size {settings.tensor_parallel_size}": settings.tensor_parallel_size > 1,
        "--gpu-memory-utilization": settings.gpu_memory_utilization is not None,
    }
    for flag, is_given in needs_torch.items():
        if is_given:
            raise StartupError(
                f"{flag} is not supported: the bundled engine runs only its native backend, on the CPU. "
                "Use runtime vllm for GPUs."
            )
    from modelfleet_engine.backends.native.backend import NativeBackend

    return NativeBackend
