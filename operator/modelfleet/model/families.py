"""The architectures whose layout is known, and what their configs leave unsaid.

Each entry repeats the defaults of that `model_type` in transformers or vLLM. None is fitted to a
measurement, and none is for one size of a model.
"""

import re
from dataclasses import dataclass, field, replace

from modelfleet.api.base import Json


@dataclass(frozen=True)
class Family:
    defaults: Json = field(default_factory=dict)
    nested_defaults: Json = field(default_factory=dict)
    """More defaults for a `text_config`, which is saved without the values that equal its class's."""
    vision_defaults: Json | None = None
    """The vision tower of a multimodal config that has no `vision_config`."""
    aliases: tuple[str, ...] = ()
    """Its names in GGUF files and in `architectures`, where those are not its `model_type` respelt."""
    modules: dict[str, str] = field(default_factory=dict)
    """What its checkpoints call `self_attn`, `linear_attn`, `mlp` and `moe`. Quantisers go by these names."""

    windows: bool = False
    """Whether `sliding_window` is obeyed when no `layer_types` says where."""
    recurrent: bool = False
    """Whether a layer is recurrent unless the config says that it attends."""
    attends_beside_mixer: bool = False
    """Whether every layer has both attention and a recurrent mixer."""
    one_block_a_layer: bool = False
    """Whether a layer is a mixer or a feed-forward block, where most families pair the two."""
    dense_beside_experts: bool = False
    dense_width_key: str = "intermediate_size"
    mlp_matrices: int = 3
    gated_attention: bool = False
    learned_positions: bool = False


def _sizes(vocab: int, hidden: int, intermediate: int, layers: int, heads: int, **others: int) -> Json:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **others,
    }


def _each(model_types: str, family: Family) -> dict[str, Family]:
    return dict.fromkeys(model_types.split(), family)


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_PER_LAYER_INPUTS = {**_GEMMA, "sliding_window": 512, "hidden_size_per_layer_input": 256}
_QWEN = Family({"use_sliding_window": False, "max_window_layers": 28}, windows=True)
_DELTA = Family({"full_attention_interval": 4, "head_dim": 256}, gated_attention=True)
_SPARSE_MOE = {"moe": "block_sparse_moe"}
_FEED_FORWARD = {"mlp": "feed_forward", "moe": "feed_forward", "linear_attn": "mamba"}
_MAMBA = Family(
    modules=dict.fromkeys(["self_attn", "linear_attn", "mlp", "moe"], "mixer"),
    recurrent=True,
    one_block_a_layer=True,
)

ENCODERS = {
    **_each("bert roberta xlm-roberta mpnet", Family(_TIED, mlp_matrices=2, learned_positions=True)),
    **_each("modernbert nomic_bert new gte eurobert", Family(_TIED)),
}
FAMILIES = {
    **ENCODERS,
    # Attention in every layer.
    "llama": Family(nested_defaults=_sizes(32000, 4096, 11008, 32, 32, max_position_embeddings=2048)),
    "nemotron-nas": Family(aliases=("deci", "decilm")),
    "gemma": Family(_GEMMA),
    "cohere": Family(_TIED, aliases=("command-r",)),
    "ernie4_5": Family({**_TIED, "head_dim": 128}),
    "ernie4_5_moe": Family(_TIED),
    "minimax_m2": Family(modules=_SPARSE_MOE),
    "hunyuan_v1_dense": Family(aliases=("hunyuan-dense", "hunyuan-dense-v1")),
    "hunyuan_v1_moe": Family({"num_shared_expert": 1}, aliases=("hunyuan-moe", "hunyuan-moe-v1")),
    "smollm3": Family(_TIED),
    **_each("glm glm4 glm4_moe glm4v_text glm4v_moe_text solar_open dots1 seed_oss", Family()),
    **_each("granite granitemoe granitemoeshared olmo olmo2 olmoe flex_olmo stablelm", Family()),
    **_each("internlm2 internlm3 exaone hy_v3 helium hyperclovax sarvam_moe", Family()),
    **_each("gpt2 opt gpt_bigcode", Family(_TIED, mlp_matrices=2, learned_positions=True)),
    **_each("bloom falcon", Family(_TIED, mlp_matrices=2)),
    **_each("gpt_neox gptj phi nemotron apertus arcee jais2 persimmon", Family(mlp_matrices=2)),
    # Sliding windows.
    "mistral": Family({"num_key_value_heads": 8}, _sizes(32000, 4096, 14336, 32, 32), windows=True),
    "ministral3": Family(aliases=("mistral3",), windows=True),
    "gemma2": Family({**_GEMMA, "sliding_window": 4096, "sliding_window_pattern": 2}, windows=True),
    "gemma3_text": Family(
        {**_GEMMA, "sliding_window": 4096, "sliding_window_pattern": 6},
        _sizes(262208, 2304, 9216, 26, 8, num_key_value_heads=4, max_position_embeddings=131072),
        windows=True,
    ),
    "gemma3n_text": Family(
        {**_PER_LAYER_INPUTS, "sliding_window_pattern": 5, "num_kv_shared_layers": 15}, windows=True
    ),
    "gemma4_text": Family(
        {**_PER_LAYER_INPUTS, "sliding_window_pattern": 6, "global_head_dim": 512},
        windows=True,
        dense_beside_experts=True,
    ),
    "cohere2": Family({**_TIED, "sliding_window": 4096, "sliding_window_pattern": 4}, windows=True),
    "exaone4": Family({"sliding_window_pattern": 4}, windows=True),
    "gpt_oss": Family({"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2}, windows=True),
    "llama4_text": Family(
        {"attention_chunk_size": 8192, "sliding_window_pattern": 4, "n_shared_experts": 1},
        vision_defaults={"hidden_size": 1408, "intermediate_size": 5632, "num_hidden_layers": 34},
        modules=_FEED_FORWARD,
        windows=True,
        dense_width_key="intermediate_size_mlp",
    ),
    **_each("mimo_v2_flash mimo_v2", Family({"swa_num_key_value_heads": 8}, aliases=("mimo2",))),
    "step3p5": Family(aliases=("step35",), modules={"moe": "moe"}),
    **_each("granite_swa granitemoe_swa", Family()),
    "starcoder2": Family(_TIED, mlp_matrices=2, windows=True),
    "afmoe": Family({"sliding_window_pattern": 4}, windows=True, gated_attention=True),
    "qwen3": Family({**_QWEN.defaults, "head_dim": 128}, windows=True),
    **_each("qwen2 qwen2_moe qwen3_moe qwen3_vl_text qwen3_vl_moe_text qwen3_omni_moe_text", _QWEN),
    **_each("qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text", _QWEN),
    **_each("mixtral phimoe", Family(modules=_SPARSE_MOE, windows=True)),
    **_each("ministral phi3 olmo3 cwm exaone_moe cohere2_moe laguna mellum", Family(windows=True)),
    # Latent, sparse and compressed attention.
    "deepseek_v2": Family(aliases=("deepseek2",)),
    "glm_moe_dsa": Family(aliases=("glm-dsa",)),
    "deepseek_v4": Family(modules={"self_attn": "attn", "mlp": "ffn", "moe": "ffn"}),
    **_each("deepseek_v3 deepseek_v32 kimi_k2 glm4_moe_lite mistral4 minicpm3 youtu sarvam_mla", Family()),
    **_each(
        "minimax_m3 minimax_m3_text minimax_m3_vl_text",
        Family(
            aliases=("minimax-m3-sparse",), modules=_SPARSE_MOE, dense_width_key="dense_intermediate_size"
        ),
    ),
    # Recurrent layers.
    **_each("mamba falcon_mamba", replace(_MAMBA, defaults=_TIED)),
    "mamba2": _MAMBA,
    "nemotron_h": replace(_MAMBA, aliases=("nemotron_h_moe",), mlp_matrices=2),
    **_each("jamba bamba", Family(modules=_FEED_FORWARD, recurrent=True)),
    "falcon_h1": Family(modules=_FEED_FORWARD, attends_beside_mixer=True),
    "granitemoehybrid": Family(
        aliases=("granitehybrid",),
        modules={**_SPARSE_MOE, "mlp": "shared_mlp", "linear_attn": "mamba"},
        recurrent=True,
        dense_width_key="shared_intermediate_size",
    ),
    "qwen3_next": replace(_DELTA, defaults={**_DELTA.defaults, "num_nextn_predict_layers": 1}),
    **_each("qwen3_5_text qwen3_5_moe_text", _DELTA),
    "kimi_linear": Family(modules={**_SPARSE_MOE, "linear_attn": "self_attn"}),
    "olmo_hybrid": Family(),
    **_each("lfm2 lfm2_moe", Family(_TIED, modules={**_FEED_FORWARD, "linear_attn": "conv"})),
}
# Vision towers whose feed-forward blocks are gated, where a plain ViT's have two matrices.
TOWERS = {
    **_each("pixtral gemma4_vision", Family()),
    **_each("glm4v glm4v_vision glm4v_moe glm4v_moe_vision", Family(dense_width_key="out_hidden_size")),
}


def plain_spelling(name: str) -> str:
    """Spell a model type, a GGUF architecture or a class's name so that they can be compared."""
    return re.sub(r"_text$|[^a-z0-9]", "", name.lower())


_MODEL_TYPES = {
    plain_spelling(name): model_type
    for model_type, family in reversed(FAMILIES.items())
    for name in (model_type, *family.aliases)
}


def model_type_of(name: str) -> str | None:
    """Return the known model type that a GGUF architecture or a class's name stands for."""
    return _MODEL_TYPES.get(plain_spelling(name))
