"""Tiny random models that transformers builds, and ways to run them without a server."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelfleet_engine.backends.native.backend import NativeBackend
from modelfleet_engine.model.checkpoint import Checkpoint
from modelfleet_engine.model.config import parse_config
from modelfleet_engine.model.decoder import locate_weights
from modelfleet_engine.model.source import ModelSource
from modelfleet_engine.scheduling.scheduler import Limits, Scheduler
from modelfleet_engine.settings import Settings

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 65536,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 256,
}

torch.set_num_threads(1)


def byte_tokenizer():
    """One token a byte, so every character outside ASCII is split between tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def save_tiny_llama(folder, dtype=torch.bfloat16, max_shard_size="1GB", **changes):
    """Returns transformers' float32 model with the same weights."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | changes))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}assistant: "
    )
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def open_backend(model, isa=None, **flags):
    source = ModelSource(str(model))
    config = parse_config(source.read_json("config.json"))
    settings = Settings(model=str(model), **{"threads": 2, "kv_cache_memory_bytes": 1 << 26} | flags)
    return NativeBackend(config, locate_weights(Checkpoint(source), config.dimensions), settings, isa=isa)


def generate(backend, requests, max_num_seqs=32, max_num_batched_tokens=256, kv_pages=None):
    """Returns each request's output tokens, and how many preemptions there were."""
    scheduler = Scheduler(
        Limits(
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_pages=kv_pages or backend.kv_pages,
        )
    )
    for request in requests:
        scheduler.add(request)
    preemptions = 0
    while scheduler.has_work:
        plan = scheduler.plan()
        preemptions += len(plan.preempted)
        scheduler.account(plan, backend.step(plan.chunks))
    return [request.token_ids[request.prompt_tokens :] for request in requests], preemptions
