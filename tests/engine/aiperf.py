"""NVIDIA's load generator, as an outside client. It is heavy, so it has an environment of its own."""

import subprocess
import sys
from pathlib import Path

VERSION = "0.13.0"


def install_aiperf():
    """The command's path."""
    folder = Path.home() / ".cache/modelfleet" / f"aiperf-{VERSION}"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", f"aiperf=={VERSION}"], check=True)
        (folder / "installed").touch()
    return folder / "bin/aiperf"
