import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from modelfleet_engine.backends import selection
from modelfleet_engine.backends.torch.devices import CudaDevice, require_gpus
from modelfleet_engine.cli import parse_settings
from modelfleet_engine.spec.errors import StartupError
from tests.engine.servers import COMMAND

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


def refusal(*flags):
    with pytest.raises(StartupError) as caught:
        selection.choose_backend(parse_settings(["model", *flags]))
    return str(caught.value)


@needs_triton
def test_the_engine_fails_in_one_line_before_it_looks_for_the_model(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*COMMAND, tmp_path / "absent", "--device=cuda"],
        env=hidden,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 1
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("modelfleet-engine: error: --device cuda")
    assert last_line.endswith("The engine never falls back to the CPU.")


def test_the_cpu_image_names_the_cuda_image():
    with mock.patch.object(selection, "find_spec", return_value=None):
        assert "Use the image modelfleet-engine-cuda" in refusal("--device=cuda")


def test_flags_that_contradict_the_device_are_refused():
    assert "needs --backend torch" in refusal("--device=cuda", "--backend=native")
    assert "is for the CPU" in refusal("--device=cuda", "--kv-cache-dtype=float32")


def test_a_cuda_build_with_no_driver_or_too_few_cards_says_so(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("Found no NVIDIA driver.")))
    with pytest.raises(StartupError, match=r"Found no NVIDIA driver\. Check .* supports CUDA 13\.0"):
        require_gpus(1)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    require_gpus(1)
    with pytest.raises(StartupError, match="needs 2 GPUs, and CUDA shows 1"):
        require_gpus(2)


@needs_triton
def test_a_card_computes_in_bfloat16_if_it_has_it(monkeypatch):
    def card(major, minor):
        properties = SimpleNamespace(name="card", major=major, minor=minor, multi_processor_count=40)
        monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return CudaDevice(0)

    assert (card(7, 5).dtype, card(8, 0).dtype) == (torch.float16, torch.bfloat16)
    with pytest.raises(StartupError, match=r"compute capability 7\.0, and the bundled engine needs 7\.5"):
        card(7, 0)
