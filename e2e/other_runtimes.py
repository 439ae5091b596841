"""Images of conda-forge's llama.cpp and Ollama, which stand in for their makers' images, and a GGUF model."""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

from e2e.cluster.base import Cluster, Image
from e2e.cluster.images import image_name
from e2e.cluster.mirror import add_converted, mirror_directory, mirror_model
from e2e.cluster.tools import package
from e2e.service import SMOLLM

_REPOSITORY = "converted/SmolLM2-135M-Instruct-GGUF"
_PROGRAMS = {"llamacpp": ("llama.cpp", "llama-server"), "ollama": ("ollama", "ollama")}
# Most of the package's 900 MB is builds of Intel's MKL, which is held here to one.
_UNUSED = (
    "*.a",
    "libicu*",
    "libmkl_*_thread*",
    "libmkl_*ilp64*",
    "libmkl_gf*",
    "libmkl_vml*",
    "libmkl_avx[15]*",
)
_DOCKERFILE = """\
ARG BASE=docker.io/library/python:3.11-slim
FROM ${{BASE}}
LABEL dev.modelfleet.stand-in="conda-forge's build, for tests"
COPY engine /engine
ENV MKL_THREADING_LAYER=SEQUENTIAL MKL_ENABLE_INSTRUCTIONS=AVX2
ENTRYPOINT {entry_point}
"""


def provide_image(cluster: Cluster, runtime: str) -> str:
    name, program = _PROGRAMS[runtime]
    prefix = package(name)
    image = image_name(f"test-{runtime}", prefix.name)
    with tempfile.TemporaryDirectory() as scratch:
        engine = Path(scratch, "engine")
        shutil.copytree(
            prefix / "lib", engine / "lib", symlinks=True, ignore=shutil.ignore_patterns(*_UNUSED)
        )
        (engine / "bin").mkdir()
        shutil.copy(prefix / "bin" / program, engine / "bin")
        entry_point = json.dumps([f"/engine/bin/{program}"])
        Path(scratch, "Dockerfile").write_text(_DOCKERFILE.format(entry_point=entry_point))
        cluster.provide(Image(image, "Dockerfile"), Path(scratch))
    return image


def gguf_smollm() -> tuple[str, Path]:
    """Its name on the mirror, and its file."""
    from e2e.gguf_model import convert  # It imports torch.

    root, file = mirror_directory(), "smollm2-Q8_0.gguf"
    mirror_model(SMOLLM, root)
    add_converted(_REPOSITORY, file, partial(convert, root / SMOLLM), root)
    return f"{_REPOSITORY}:Q8_0", root / _REPOSITORY / file
