"""Run the engine's real command, with a failed self-check in place of loading the model.

The real check needs torch and Triton, which would add gigabytes to the image.
"""

from unittest import mock

from modelfleet_engine import cli
from modelfleet_engine.spec.errors import SelfCheckError

if __name__ == "__main__":
    failure = SelfCheckError("on the test's stand-in card, the attention kernel gave NaN or infinity")
    with mock.patch("modelfleet_engine.loading.load_model", side_effect=failure):
        cli.main()
