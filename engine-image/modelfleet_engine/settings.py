"""What the command line asked for."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    revision: str | None = None
    served_model_name: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    max_model_len: int | None = None
    max_num_seqs: int = 32
    max_num_batched_tokens: int = 256
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    threads: int | None = None
    backend: str = "native"
    device: str = "cpu"
    tensor_parallel_size: int = 1
    gpu_memory_utilization: float | None = None
    shutdown_timeout_seconds: float = 300
