"""Times the same loads on transformers and on vLLM, each with its own random weights of the same shape."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.loads import Load
from benchmarks.gpu_check.speed import STEP_TOKENS
from modelfleet_engine.backends.torch.devices import Device


def _timed(generate: Callable[[Load], int], loads: Sequence[Load]) -> Iterator[dict[str, Any]]:
    for load in loads:
        generate(load._replace(output_tokens=3))
        start = time.perf_counter()
        tokens = generate(load)
        yield {str(load): tokens / (time.perf_counter() - start)}


def on_transformers(
    device: Device, config: dict[str, Any], loads: Sequence[Load]
) -> Iterator[dict[str, Any]]:
    import transformers

    with device.torch_device:
        model: Any = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig.from_dict(dict(config)), dtype=device.dtype
        )
    model.eval()
    model.generation_config.eos_token_id = None

    def generate(load: Load) -> int:
        prompts = torch.tensor(load.prompts(config["vocab_size"]), device=device.torch_device)
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=load.output_tokens,
            min_new_tokens=load.output_tokens,
            do_sample=False,
            pad_token_id=0,
        )
        return int(output.cpu().numel() - prompts.numel())

    return _timed(generate, loads)


def on_vllm(config: dict[str, Any], loads: Sequence[Load]) -> Iterator[dict[str, Any]]:
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=2048,
            max_num_seqs=max(load.requests for load in loads),
            max_num_batched_tokens=STEP_TOKENS,
        )

        def generate(load: Load) -> int:
            prompts = [{"prompt_token_ids": ids} for ids in load.prompts(config["vocab_size"])]
            options = vllm.SamplingParams(
                temperature=0, max_tokens=load.output_tokens, ignore_eos=True, detokenize=False
            )
            results = engine.generate(prompts, options, use_tqdm=False)
            return sum(len(result.outputs[0].token_ids) for result in results)

        yield from _timed(generate, loads)
