"""What the bundled engine can run, and the memory that its native CPU backend takes.

The engine allocates by these functions and the operator's planner calls them, so a plan is exact.
A process needs `weights_bytes` + its `--kv-cache-memory-bytes` + `overhead_bytes`.
Only the standard library may be imported here: the operator's image has no numpy.
"""

from dataclasses import dataclass

ARCHITECTURES = ("LlamaForCausalLM",)
QUANTIZATIONS = ("int8",)
KV_CACHE_DTYPES = ("auto", "float32", "float16")

PAGE_TOKENS = 16
PANEL_ROWS = 16
BLOCK_COLUMNS = 32

_MIB = 1 << 20
_FLOAT_BYTES = 4
_SCALE_BYTES = 2
_KV_ELEMENT_BYTES = {"float32": 4, "float16": 2}

# Fitted to peak RSS under full load; docs/engine.md has the measurements.
_PROCESS_BYTES = 110 * _MIB
_BYTES_PER_VOCABULARY_ENTRY = 1000
_BYTES_PER_SEQUENCE = 128 * 1024


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """The sizes of a dense decoder, as its config.json gives them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied_embeddings: bool
    checkpoint_bytes_per_weight: int = 2  # 4 for a float32 checkpoint, which stays float32.

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


def matrix_bytes(rows: int, columns: int, bytes_per_weight: int, quantization: str | None) -> int:
    """One packed matrix: whole panels of rows and, when quantised, whole blocks of columns."""
    padded_rows = -(-rows // PANEL_ROWS) * PANEL_ROWS
    if quantization is None:
        return padded_rows * columns * bytes_per_weight
    if quantization not in QUANTIZATIONS:
        raise ValueError(f"quantization must be one of {', '.join(QUANTIZATIONS)}, not {quantization!r}")
    return padded_rows * -(-columns // BLOCK_COLUMNS) * (BLOCK_COLUMNS + _SCALE_BYTES)


def weights_bytes(model: Dimensions, quantization: str | None = None) -> int:
    """The resident weights. Embeddings are quantised with the rest; norms are float32."""

    def matrix(rows: int, columns: int) -> int:
        return matrix_bytes(rows, columns, model.checkpoint_bytes_per_weight, quantization)

    norm = model.hidden_size * _FLOAT_BYTES
    layer = (
        matrix(model.qkv_size, model.hidden_size)
        + matrix(model.hidden_size, model.heads * model.head_dim)
        + matrix(2 * model.intermediate_size, model.hidden_size)
        + matrix(model.hidden_size, model.intermediate_size)
        + 2 * norm
    )
    embeddings = matrix(model.vocab_size, model.hidden_size) * (1 if model.tied_embeddings else 2)
    return model.layers * layer + embeddings + norm


def resolve_kv_cache_dtype(kv_cache_dtype: str = "auto", quantization: str | None = None) -> str:
    """`auto` keeps an unquantised model exact, and halves the cache of one that is already rounded."""
    if kv_cache_dtype not in KV_CACHE_DTYPES:
        raise ValueError(
            f"KV cache dtype must be one of {', '.join(KV_CACHE_DTYPES)}, not {kv_cache_dtype!r}"
        )
    if kv_cache_dtype != "auto":
        return kv_cache_dtype
    return "float32" if quantization is None else "float16"


def kv_bytes_per_token(
    model: Dimensions, kv_cache_dtype: str = "auto", quantization: str | None = None
) -> int:
    element_bytes = _KV_ELEMENT_BYTES[resolve_kv_cache_dtype(kv_cache_dtype, quantization)]
    return 2 * model.layers * model.kv_heads * model.head_dim * element_bytes


def kv_cache_tokens(kv_cache_memory_bytes: int, bytes_per_token: int) -> int:
    """The tokens that a cache of this size holds: whole pages, none of them reserved."""
    return kv_cache_memory_bytes // (bytes_per_token * PAGE_TOKENS) * PAGE_TOKENS


def kv_cache_bytes(tokens: int, bytes_per_token: int) -> int:
    """The smallest `--kv-cache-memory-bytes` that holds this many tokens."""
    return -(-tokens // PAGE_TOKENS) * PAGE_TOKENS * bytes_per_token


def activation_bytes_per_token(model: Dimensions) -> dict[str, int]:
    """The forward pass's buffers, by the names that the kernels give them."""
    widest_input = max(model.hidden_size, model.heads * model.head_dim, model.intermediate_size)
    return {
        "residual": model.hidden_size * _FLOAT_BYTES,
        "rotations": model.head_dim * _FLOAT_BYTES,
        "input": widest_input * _FLOAT_BYTES,
        "blocks": -(-widest_input // BLOCK_COLUMNS) * (BLOCK_COLUMNS + _FLOAT_BYTES),
        "output": max(model.qkv_size, 2 * model.intermediate_size) * _FLOAT_BYTES,
    }


def overhead_bytes(model: Dimensions, max_num_seqs: int, max_num_batched_tokens: int) -> int:
    """All but weights and KV, at its peak: interpreter, tokenizer, loading, activations and logits."""
    activations = max_num_batched_tokens * sum(activation_bytes_per_token(model).values())
    sequences = max_num_seqs * (model.vocab_size * _FLOAT_BYTES + _BYTES_PER_SEQUENCE)
    return _PROCESS_BYTES + model.vocab_size * _BYTES_PER_VOCABULARY_ENTRY + activations + sequences
