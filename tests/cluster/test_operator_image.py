"""The operator's image takes only some of the engine's files, and a build would not notice one missing."""

import re
import subprocess
import sys

from e2e.cluster.host import REPOSITORY

IMPORT_THE_OPERATOR = """
import importlib, pkgutil, sys, modelfleet
for module in pkgutil.walk_packages(modelfleet.__path__, "modelfleet."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("modelfleet_engine")))
"""


def test_the_operators_image_has_every_engine_file_that_it_imports():
    dockerfile = (REPOSITORY / "operator/Dockerfile").read_text()
    copied = {
        path for source in re.findall(r"engine-image/\S+", dockerfile) for path in REPOSITORY.glob(source)
    }
    copied |= {file for folder in copied for file in folder.rglob("*.py")}

    imported = subprocess.check_output([sys.executable, "-c", IMPORT_THE_OPERATOR], text=True).split()

    assert imported
    assert set(imported) - set(map(str, copied)) == set()
