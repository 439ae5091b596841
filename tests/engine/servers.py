"""Runs the real command on loopback."""

import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "modelfleet_engine"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    client: openai.OpenAI
    log: Path

    def fetch(self, path, body=None):
        try:
            with urllib.request.urlopen(self.url + path, body, timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def samples(self):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for sample in self.samples()
            if sample.name in (name, f"vllm:{name}") and labels.items() <= sample.labels.items()
        )
        return value


@contextmanager
def serving(model, *flags, command=COMMAND, env=None):
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*command, str(model), "--port=0", "--served-model-name=test", *flags]
        process = subprocess.Popen(arguments, stderr=log, env=env)

        def address():
            text = Path(log.name).read_text()
            assert process.poll() is None, text
            return re.search(r"Serving at (\S+)/v1", text)

        try:
            url = wait_for(address, seconds=400)[1]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120) as client:
                yield Server(process, url, client, Path(log.name))
        finally:
            process.kill()
            process.wait()
            print(Path(log.name).read_text())


def start_stream(server, max_tokens=60000):
    """By default it outlasts any test, so the test decides when it ends."""
    return server.client.completions.create(
        model="test",
        prompt="Once",
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
