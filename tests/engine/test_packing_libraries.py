"""Quantised checkpoints as their own libraries write them. `packing.py` stands in for those elsewhere."""

import json
import subprocess
import sys
import types
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.engine.models import QUANTIZED_VARIANTS, open_backend, save_tiny
from tests.engine.packing import pack_integers, quantize
from tests.engine.test_decoder import ENDS, TOKENS, logits_at_ends

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="AutoGPTQ is for Linux")]

PINS = ("autoawq==0.2.7.post3", "auto-gptq==0.7.1", "compressed-tensors==0.21.0")
NEEDS = ("loguru==0.7.3", "psutil==7.0.0")
ROWS, COLUMNS = 96, 256


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """With none of their other dependencies, and without the top modules that would import those."""
    folder = Path.home() / ".cache/modelfleet" / "-".join(PINS)
    if not (folder / "installed").exists():
        wheels = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_x86_64"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", *wheels]
        subprocess.run([*pip, f"--target={folder}", *PINS, *NEEDS], check=True)
        (folder / "installed").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for name in ("awq", "awq.modules.linear", "awq.utils.utils", "auto_gptq", "auto_gptq.nn_modules"):
            module = types.ModuleType(name)
            module.__path__ = [str(folder.joinpath(*name.split(".")))]
            patch.setitem(sys.modules, name, module)
        sys.modules["awq.utils.utils"].get_best_device = lambda: "cpu"
        yield


def packed_by_autoawq(linear, scales, zeros, groups, config):
    from awq.modules.linear.gemm import WQLinear_GEMM

    return WQLinear_GEMM.from_linear(linear, 4, config["group_size"], scales=scales.T, zeros=zeros.T)


def packed_by_autogptq(linear, scales, zeros, groups, config):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    module = QuantLinear(config["bits"], config["group_size"], COLUMNS, ROWS, bias=False)
    module.pack(linear, scales, zeros, groups.int())
    return module


@pytest.mark.parametrize(
    ("name", "changes"),
    [("awq", {}), ("gptq", {}), ("gptq reordered", {}), ("gptq", {"bits": 8, "group_size": 128})],
)
def test_the_tests_pack_integers_as_autoawq_and_autogptq_do(name, changes):
    """test_quantized.py and test_decoder.py hold the engine to the weights that this packing stands for."""
    config = QUANTIZED_VARIANTS[name]["quantization_config"] | changes
    torch.manual_seed(0)
    groups = (torch.randperm if config.get("desc_act") else torch.arange)(COLUMNS) // config["group_size"]
    codes = torch.randint(0, 2 ** config["bits"], (ROWS, COLUMNS))
    zeros = torch.randint(1, 2 ** config["bits"], (ROWS, int(groups.max()) + 1))
    scales = (torch.rand(zeros.shape) / 100 + 0.01).half().float()
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]

    pack = packed_by_autoawq if name == "awq" else packed_by_autogptq
    theirs = pack(linear, scales, zeros.float(), groups, config).state_dict()

    ours = pack_integers(codes, scales, zeros, groups, config)
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_fp8_saved_by_compressed_tensors_gives_the_logits_of_its_own_decompression(tmp_path, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    shape = {"dtype": torch.float32, "hidden_size": 256, "intermediate_size": 384}
    model, reference = save_tiny(tmp_path, **shape), save_tiny(tmp_path, **shape)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for name, scale in model.named_parameters():
        if name.endswith("_scale"):
            scale.data.uniform_(0.002, 0.004)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    assert not reference.load_state_dict(model.state_dict(), strict=False).missing_keys
    with torch.no_grad():
        expected = reference(torch.tensor([TOKENS])).logits[0].numpy()[[end - 1 for end in ENDS]]

    with closing(open_backend(tmp_path, kv_cache_dtype="float32")) as backend:
        np.testing.assert_allclose(logits_at_ends(backend), expected, atol=1e-4)


@pytest.mark.parametrize("block", [[128, 128], None])
def test_the_tests_pack_fp8_as_transformers_does(block):
    weight = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    theirs = Fp8Quantize(quantizer).convert({"module.weight": weight})

    ours, _ = quantize(weight, {"quant_method": "fp8"} | ({"weight_block_size": block} if block else {}))
    codes, scales = ours.values()
    torch.testing.assert_close(scales.flatten(), theirs["module.weight_scale_inv"].flatten())
    # Dividing by a scale and multiplying by its inverse round a few weights apart.
    assert (codes.float() == theirs["module.weight"].float()).float().mean() > 0.999
