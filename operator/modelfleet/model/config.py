"""Model facts from a `config.json` alone."""

import re
from collections import Counter
from collections.abc import Iterator

from modelfleet.api.base import Json
from modelfleet.model.bundled_layout import read_layout
from modelfleet.model.facts import Experts, ModelFacts, Parts, Task, UnsupportedModel
from modelfleet.model.families import FAMILIES, Config, Family
from modelfleet.model.layers import EXPERT_COUNT, Layer, read_layers, read_mixer, window_tokens
from modelfleet.model.quantization import read_scheme
from modelfleet.model.tasks import task_of, with_task

_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ChatModel")
_HIDDEN = ("hidden_size", "n_embd", "d_model")
_INTERMEDIATE = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_TOKENIZER_BYTES_PER_ENTRY = 100


def facts_from_config(config: Json, task: Task | None = None) -> ModelFacts:
    """Work out a model's facts from its config. Raises UnsupportedModel if it can't be sized.

    Pass `task` if the model's other files show what it is for.
    """
    try:
        architecture = _architecture(config)
        task = task or task_of(config, architecture)
        if config.get("is_encoder_decoder") or not (task or architecture.endswith(_GENERATES)):
            raise UnsupportedModel(
                f"{architecture} is not a decoder that generates text, an embedder or a reranker"
            )
        facts = _read(config, architecture, generates=task is None)
        return with_task(facts, task) if task else facts
    except UnsupportedModel:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        # The file is anyone's, and any of its values may have any type.
        raise UnsupportedModel(f"its config has a value of the wrong kind ({str(error)[:80]})") from error


def _read(outer: Json, architecture: str, generates: bool) -> ModelFacts:
    config = _text_config(outer)
    decoder = _Decoder(config, outer)
    model_type = str(config.get("model_type") or "")[:80]
    estimates = []
    if model_type not in FAMILIES:
        estimates.append(f"{architecture} is not a known architecture, and is sized as if it were Llama")
    elif generates and not _is_named_after(architecture, [str(outer.get("model_type")), *FAMILIES]):
        estimates.append(f"{architecture} is not a known architecture, and is sized as a plain {model_type}")
    packing = outer.get("quantization_config") or outer.get("compression_config")
    packing = packing or config.get("quantization_config")
    scheme = read_scheme(packing) if packing else None
    if scheme and scheme.doubt:
        estimates.append(scheme.doubt)

    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for part, count, module in decoder.weights():
        counts[part] += count
        sizes[part] += int(count * (scheme.bits_of(module) if scheme and module else 16) / 8)
    towers = [Config(outer[key]) for key in ("vision_config", "audio_config") if outer.get(key)]
    counts["encoder"] = sum(_encoder_parameters(tower, decoder.hidden) for tower in towers)
    sizes["encoder"] = 2 * counts["encoder"]

    dtype = config.get("dtype", "torch_dtype") or outer.get("dtype") or outer.get("torch_dtype")
    dtype_bytes = 4 if dtype == "float32" else 2
    file_bytes = sizes.total() * (1 if scheme else dtype_bytes // 2)
    layers = decoder.layers
    mtp_layers = config.size("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0)
    windowed = sum(layer.windowed for layer in layers)
    return ModelFacts(
        architecture=architecture,
        model_type=model_type,
        download_bytes=file_bytes + decoder.vocab * _TOKENIZER_BYTES_PER_ENTRY,
        vocab_size=decoder.vocab,
        hidden_size=decoder.hidden,
        intermediate_size=decoder.intermediate,
        layers=len(layers),
        heads=decoder.heads,
        kv_heads=decoder.kv_heads,
        head_dim=decoder.head_dim,
        tied_embeddings=decoder.tied,
        context_tokens=_context_tokens(config),
        dtype_bytes=dtype_bytes,
        bundled=read_layout(outer),
        full_layers=sum(layer.attends for layer in layers) - windowed,
        window_layers=windowed,
        window_tokens=window_tokens(config) if windowed else 0,
        state_layers=sum(layer.recurrent for layer in layers),
        state_bytes=decoder.mixer.state_bytes if decoder.mixer else 0,
        latent_size=decoder.latent,
        experts=decoder.experts,
        quantization=scheme.facts if scheme else None,
        parameters=Parts(**counts),
        weights_bytes=Parts(**sizes),
        vision=bool(outer.get("vision_config")),
        mtp_layers=mtp_layers,
        mtp_bytes=mtp_layers * (sizes.total() - sizes["embedding"] - sizes["encoder"]) // len(layers),
        estimates=estimates,
    )


def _architecture(config: Json) -> str:
    names = config.get("architectures")
    if not isinstance(names, list) or not names:
        raise UnsupportedModel("its config names no `architectures`, so no engine can load it")
    return str(names[0])[:80]


def _is_named_after(architecture: str, model_types: list[str]) -> bool:
    """Return True if an architecture's name matches one of the model types.

    Custom code often keeps the `model_type` of the family that it was forked from, so the type alone proves
    little.
    """
    stem = re.sub(rf"({'|'.join(_GENERATES)})$", "", architecture)
    spelled = {re.sub(r"_text$|[^a-z0-9]", "", name.lower()) for name in model_types}
    return re.sub(r"[^a-z0-9]", "", stem.lower()) in spelled


def _text_config(outer: Json) -> Config:
    nested = outer.get("text_config") or outer.get("llm_config") or outer.get("language_config")
    values = nested or outer
    family = FAMILIES.get(str(values.get("model_type")), Family())
    return Config({**family.nested_defaults, **values} if nested else values, family)


def _rope_scaling(config: Config) -> tuple[str | None, float]:
    rope = config.get("rope_scaling", "rope_parameters") or {}
    kind = str(rope.get("rope_type") or rope.get("type") or "default")[:40]
    return None if kind == "default" else kind, max(1, float(rope.get("factor") or 1))


def _context_tokens(config: Config) -> int | None:
    positions = config.size(*_CONTEXT, default=0)
    kind, factor = _rope_scaling(config)
    # The other kinds of scaling, and Gemma 3's, are already counted in max_position_embeddings.
    if kind in ("linear", "dynamic") and config.get("model_type") != "gemma3_text":
        positions = int(positions * factor)
    return positions or None


def _encoder_parameters(tower: Config, text_hidden: int) -> int:
    """Count the parameters of a vision or audio tower and its projector. Missing sizes are a ViT-L's."""
    width = tower.size("embed_dim", *_HIDDEN, default=1024)
    inner = tower.size(*_INTERMEDIATE, "encoder_ffn_dim", default=4 * width)
    depth = tower.size("num_hidden_layers", "depth", "encoder_layers", default=24)
    matrices = 3 if tower.get("hidden_act") == "silu" or tower.get("model_type") == "pixtral" else 2
    merged = width * tower.size("spatial_merge_size", default=1) ** 2
    return depth * width * (4 * width + matrices * inner) + merged * (merged + text_hidden)


class _Decoder:
    """Reads a decoder's sizes from its config, and lists its weight matrices."""

    def __init__(self, config: Config, outer: Json) -> None:
        self.config = config
        self.layers = read_layers(config)
        self.hidden = config.size(*_HIDDEN)
        self.vocab = config.size("vocab_size", "padded_vocab_size", default=outer.get("vocab_size"))
        attends = any(layer.attends for layer in self.layers)
        self.heads = config.size(
            "num_attention_heads", "n_head", "n_heads", "num_heads", default=None if attends else 64
        )
        self.kv_heads = config.size(
            "num_key_value_heads",
            "num_kv_heads",
            "multi_query_group_num",
            default=1 if config.get("multi_query") else self.heads,
        )
        self.head_dim = config.size(
            "head_dim", "attention_head_dim", "kv_channels", default=max(1, self.hidden // self.heads)
        )
        self.intermediate = config.size("intermediate_size_mlp", *_INTERMEDIATE, default=4 * self.hidden)
        if config.get("model_type") == "granitemoehybrid":
            self.intermediate = config.size("shared_intermediate_size", default=self.intermediate)
        self.tied = bool(outer.get("tie_word_embeddings", config.get("tie_word_embeddings")))
        rank = config.size("kv_lora_rank", default=0)
        self.latent = rank + config.size("qk_rope_head_dim") if rank else 0
        recurrent = any(layer.recurrent for layer in self.layers)
        self.mixer = read_mixer(config, self.hidden) if recurrent else None
        self.experts = None
        if any(layer.routed for layer in self.layers):
            count = config.size(*EXPERT_COUNT)
            active = config.size("num_experts_per_tok", "experts_per_token", "moe_k", "top_k_experts")
            width = config.size("moe_intermediate_size", *_INTERMEDIATE)
            self.experts = Experts(count=count, active=min(active, count), width=width)

    def weights(self) -> Iterator[tuple[str, int, str]]:
        """Yield each matrix's part, its parameter count and, if quantisers may pack it, its module's name."""
        yield "embedding", self.vocab * self.hidden * (1 if self.tied else 2), ""
        if self.config.family.learned_positions:
            yield "replicated", self.config.size(*_CONTEXT) * self.hidden, ""
        yield "replicated", (2 * len(self.layers) + 1) * self.hidden, ""
        for index, layer in enumerate(self.layers):
            for part, count, module in (*self._mixing(layer), *self._feed_forward(layer)):
                yield part, count, module and f"model.layers.{index}.{module}"

    def _mixing(self, layer: Layer) -> Iterator[tuple[str, int, str]]:
        config, hidden = self.config, self.hidden
        if layer.recurrent and self.mixer:
            module = "linear_attn" if config.family.mixer == "delta" else "mamba"
            yield "attention", self.mixer.parameters, f"{module}.out_proj"
        if layer.attends and self.latent:
            plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
            query_rank, query = config.size("q_lora_rank", default=0), plain + config.size("qk_rope_head_dim")
            per_head = (query_rank or hidden) * query + config.size("kv_lora_rank") * (plain + value)
            yield "latent", hidden * (query_rank + self.latent), "self_attn.kv_a_proj_with_mqa"
            yield "attention", self.heads * (per_head + value * hidden), "self_attn.o_proj"
        elif layer.attends:
            matrices = 3 if config.family.gated_attention else 2
            yield "attention", matrices * hidden * self.heads * self.head_dim, "self_attn.o_proj"
            yield "key_value", 2 * hidden * self.kv_heads * self.head_dim, "self_attn.k_proj"

    def _feed_forward(self, layer: Layer) -> Iterator[tuple[str, int, str]]:
        per_width = self.config.family.mlp_matrices * self.hidden
        if layer.dense:
            yield "feed_forward", per_width * self.intermediate, "mlp.down_proj"
        if layer.routed and (experts := self.experts):
            shared_width = self.config.size(
                "shared_expert_intermediate_size",
                "shared_intermediate_size",
                "moe_shared_expert_intermediate_size",
                default=experts.width * self.config.size("n_shared_experts", "num_shared_experts", default=0),
            )
            yield "experts", per_width * experts.width * experts.count, "mlp.experts.0.down_proj"
            yield "feed_forward", per_width * shared_width, "mlp.shared_experts.down_proj"
            yield "replicated", self.hidden * experts.count, ""
