"""Runs steps on the CPU, one C call each."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from modelfleet_engine import footprint
from modelfleet_engine.backends.native import library
from modelfleet_engine.backends.native.cores import usable_cores
from modelfleet_engine.backends.native.memory import Memory
from modelfleet_engine.errors import StartupError
from modelfleet_engine.model.checkpoint import StoredTensor
from modelfleet_engine.model.config import ModelConfig
from modelfleet_engine.model.decoder import DecoderWeights, Linear
from modelfleet_engine.model.sampling import sample_chunks
from modelfleet_engine.scheduling.step import Chunk, Sampled
from modelfleet_engine.settings import Settings

log = logging.getLogger(__name__)

_DEFAULT_KV_BYTES = 1 << 30
_KV_FORMATS = {"float32": library.FORMATS["F32"], "float16": library.FORMATS["F16"]}


class NativeBackend:
    def __init__(
        self, config: ModelConfig, weights: DecoderWeights, settings: Settings, *, isa: str | None = None
    ) -> None:
        sizes = config.dimensions
        if (
            sizes.qkv_bias
            or sizes.mlp_bias
            or sizes.qk_norm
            or sizes.checkpoint_quantization
            or any(config.sliding_windows)
            or config.rope_scale != 1
            or settings.quantization == "int4"
            or settings.kv_cache_dtype in ("int8", "fp8")
        ):
            raise StartupError("The native backend runs only plain Llama models, in floats or int8.")
        self.kv_cache_dtype = footprint.resolve_kv_cache_dtype(settings.kv_cache_dtype, settings.quantization)
        token_bytes = footprint.kv_bytes_per_token(sizes, self.kv_cache_dtype)
        kv_tokens = _kv_tokens(settings, token_bytes)
        self.kv_pages = kv_tokens // footprint.PAGE_TOKENS
        self._max_tokens = settings.max_num_batched_tokens
        self._logits = np.zeros((settings.max_logit_rows, sizes.vocab_size), np.float32)
        self._memory = Memory()
        self._model = library.Model(
            layer_count=sizes.layers,
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_dim=sizes.head_dim,
            kv_format=_KV_FORMATS[self.kv_cache_dtype],
            page_count=self.kv_pages,
            norm_epsilon=config.norm_epsilon,
            logits=self._logits.ctypes.data,
        )
        self._load_weights(weights, settings.quantization)
        self.weights_bytes = self._memory.size_bytes
        self._model.inverse_frequencies = self._memory.keep(np.array(config.inverse_frequencies, np.float32))
        self._model.cache = self._memory.zeroed(kv_tokens * token_bytes)
        self._allocate_activations(sizes)
        threads = settings.threads or usable_cores()
        self._runtime = library.start_runtime(threads, isa)
        log.info(
            "Loaded %.1f MiB of weights; %s kernels, threads: %d",
            self.weights_bytes / 2**20,
            library.kernels().mf_isa_name(self._runtime.isa).decode(),
            threads,
        )

    def step(self, chunks: Sequence[Chunk]) -> list[Sampled]:
        return sample_chunks(self.logits(chunks), chunks)

    def logits(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Computes the batch. It returns each chunk's `logit_rows`, valid until the next call."""
        token_ids: list[int] = []
        positions: list[int] = []
        page_offsets: list[int] = []
        pages: list[int] = []
        output_tokens: list[int] = []
        for chunk in chunks:
            self._check_bounds(chunk)
            token_ids += chunk.token_ids
            positions += range(chunk.start_position, chunk.end_position)
            page_offsets += [len(pages)] * len(chunk.token_ids)
            pages += chunk.pages
            output_tokens += range(len(token_ids) - chunk.logit_rows, len(token_ids))
        if len(token_ids) > self._max_tokens or len(output_tokens) > len(self._logits):
            raise ValueError("the batch is larger than the backend was sized for")
        arrays = [np.array(v, np.int32) for v in (token_ids, positions, page_offsets, pages, output_tokens)]
        batch = library.Batch(len(token_ids), len(output_tokens), *(array.ctypes.data for array in arrays))
        library.kernels().mf_forward(self._runtime, self._model, batch)
        return self._logits[: len(output_tokens)]

    def close(self) -> None:
        if self._runtime.pool:
            library.stop_runtime(self._runtime)

    def _check_bounds(self, chunk: Chunk) -> None:
        """The kernels index memory with these numbers, and check nothing."""
        if not (
            0 <= chunk.start_position < chunk.end_position <= len(chunk.pages) * footprint.PAGE_TOKENS
            and 0 <= min(chunk.pages) <= max(chunk.pages) < self.kv_pages
            and 0 <= min(chunk.token_ids) <= max(chunk.token_ids) < self._logits.shape[1]
        ):
            raise ValueError("a chunk names a token, position or page that is out of range")

    def _load_weights(self, weights: DecoderWeights, quantization: str | None) -> None:
        def matrix(*parts: StoredTensor | Linear) -> library.Matrix:
            tensors = [part.weight if isinstance(part, Linear) else part for part in parts]
            floats = [tensor for tensor in tensors if isinstance(tensor, StoredTensor)]
            return self._memory.matrix(*floats, quantization=quantization)

        layers = [
            library.Layer(
                attention_norm=self._memory.vector(layer.attention_norm),
                mlp_norm=self._memory.vector(layer.mlp_norm),
                qkv=matrix(layer.query, layer.key, layer.value),
                attention_output=matrix(layer.attention_output),
                gate_up=matrix(layer.gate, layer.up),
                down=matrix(layer.down),
            )
            for layer in weights.layers
        ]
        self._model.layers = (library.Layer * len(layers))(*layers)
        self._model.final_norm = self._memory.vector(weights.final_norm)
        self._model.embedding = matrix(weights.embedding)
        self._model.head = matrix(weights.head) if weights.head else self._model.embedding

    def _allocate_activations(self, sizes: footprint.Dimensions) -> None:
        for name, token_bytes in footprint.activation_bytes_per_token(sizes).items():
            setattr(self._model, name, self._memory.zeroed(self._max_tokens * token_bytes))


def _kv_tokens(settings: Settings, token_bytes: int) -> int:
    if settings.kv_pages:
        return settings.kv_pages * footprint.PAGE_TOKENS
    if draft := settings.draft_dimensions:
        token_bytes += footprint.kv_bytes_per_token(draft, settings.kv_cache_dtype, settings.quantization)
    needed_bytes = footprint.kv_cache_bytes(settings.max_model_len or 1, token_bytes)
    given_bytes = settings.kv_cache_memory_bytes or max(_DEFAULT_KV_BYTES, needed_bytes)
    if given_bytes < needed_bytes:
        raise StartupError(
            f"The KV cache holds {footprint.kv_cache_tokens(given_bytes, token_bytes)} tokens, too few for "
            f"one request. Raise --kv-cache-memory-bytes to {needed_bytes}, or lower --max-model-len."
        )
    return footprint.kv_cache_tokens(given_bytes, token_bytes)
