"""Other people's logs, traces and metrics pages, which are not ours to ship. Tests skip without them."""

import os
from pathlib import Path

DATA = Path(os.environ.get("MODELFLEET_TEST_DATA") or Path(__file__).parents[2] / "shared/data")
