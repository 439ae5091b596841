"""The files of a tiny model, written by the formats' own libraries."""

import json

import gguf
import numpy as np
from safetensors.numpy import save

from tests.sizing.cases import config

CONFIG = config("llama", "Llama", 2, 256, 512, 4, 2, 1000, 2048)
LAYER = {
    ("self_attn.q_proj", "attn_q"): (256, 256),
    ("self_attn.k_proj", "attn_k"): (128, 256),
    ("self_attn.v_proj", "attn_v"): (128, 256),
    ("self_attn.o_proj", "attn_output"): (256, 256),
    ("mlp.gate_proj", "ffn_gate"): (512, 256),
    ("mlp.up_proj", "ffn_up"): (512, 256),
    ("mlp.down_proj", "ffn_down"): (256, 512),
}
SHAPES = {("model.embed_tokens", "token_embd"): (1000, 256), ("lm_head", "output"): (1000, 256)} | {
    (f"model.layers.{index}.{name}", f"blk.{index}.{short}"): shape
    for index in range(2)
    for (name, short), shape in LAYER.items()
}
PARAMETERS = sum(rows * columns for rows, columns in SHAPES.values())


def checkpoint(dtype=np.float16, **changes):
    tensors = [(f"{name}.weight", np.zeros(shape, dtype)) for (name, _), shape in SHAPES.items()]
    shards = {f"model-0000{n + 1}-of-00002.safetensors": dict(tensors[n::2]) for n in range(2)}
    index = {"weight_map": {name: file for file, shard in shards.items() for name in shard}}
    return {
        "config.json": json.dumps(CONFIG | changes).encode(),
        "model.safetensors.index.json": json.dumps(index).encode(),
        **{file: save(shard) for file, shard in shards.items()},
    }


def gguf_file(folder, kind):
    writer = gguf.GGUFWriter(folder / "written", "llama")
    writer.add_block_count(2)
    writer.add_context_length(2048)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_token_list([f"token{index}" for index in range(1000)])
    for (_, name), shape in SHAPES.items():
        blocks = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return (folder / "written").read_bytes()


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)
