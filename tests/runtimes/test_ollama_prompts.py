"""The prompts that real Ollama makes of a conversation, once the sidecar has loaded the model."""

import json
import subprocess
from urllib.request import urlopen

import gguf
import pytest

from e2e.cluster.availability import fail_or_skip_if_unavailable
from e2e.cluster.host import free_ports, wait_for
from e2e.cluster.loopback import answers
from e2e.cluster.tools import tool
from e2e.other_runtimes import gguf_smollm
from modelfleet.agents.engines import Ollama, Unservable
from modelfleet.agents.inspection.model import read_model
from modelfleet.model.chat_style import style_of_template
from tests.agents.inspection.checkpoints import gguf_file
from tests.runtimes.rendering import ON_CPU, Rendered

pytestmark = pytest.mark.slow

TURNS = [{"role": role, "content": text} for role, text in (("user", "A"), ("assistant", "B"), ("user", "C"))]
TOOL = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}},
}
CHATML = "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    home, (port,) = tmp_path_factory.mktemp("ollama"), free_ports(1)
    with fail_or_skip_if_unavailable():
        program, (_, smollm) = tool("ollama"), gguf_smollm()
    facts, url = read_model(str(smollm)), f"http://127.0.0.1:{port}"

    def pod(template):
        styled = facts.model_copy(update={"chat": style_of_template(template)})
        return Rendered("ollama", styled, hardware=ON_CPU)

    def load(template, file=smollm):
        model = json.loads(pod(template).containers["attendant"]["args"][-1].removeprefix("--ollama="))
        before = file.stat().st_mtime_ns
        Ollama(url, **model | {"file": file, "blobs": home / "blobs"}).load()
        assert file.stat().st_mtime_ns == before, "in a pod, the file is read-only"
        return url

    local = {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    with subprocess.Popen([program, "serve"], env=pod("").environment() | local) as server:
        try:
            wait_for("Ollama", lambda: answers(url))
            yield load
        finally:
            server.terminate()


def prompt(url, **fields):
    body = {"model": "chat", "messages": TURNS, "stream": False, "_debug_render_only": True, **fields}
    with urlopen(f"{url}/api/chat", json.dumps(body).encode(), 120) as reply:
        return json.load(reply)["_debug_info"]["rendered_template"]


@pytest.mark.parametrize(
    ("marks", "ending"),
    [
        ("<|im_start|>", f"{CHATML}<|im_start|>assistant\n"),
        (
            "<|start_header_id|>",
            "user<|end_header_id|>\n\nC<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "<start_of_turn>",
            "model\nB<end_of_turn>\n<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n",
        ),
        ("[INST]", "[INST] A[/INST]B</s>[INST] C[/INST]"),
    ],
)
def test_a_conversation_is_marked_as_the_model_expects(load, marks, ending):
    assert prompt(load(marks)).endswith(ending)


@pytest.mark.parametrize("calls", ["<tool_call>", "<tool_call><function="])
@pytest.mark.parametrize("reasons", [False, True])
def test_a_chatml_model_is_offered_its_tools(load, calls, reasons):
    text = prompt(load(f"<|im_start|>{calls}" + " enable_thinking <think>" * reasons), tools=[TOOL])
    assert text.endswith(f"{CHATML}<|im_start|>assistant\n" + "<think>\n" * reasons)
    assert ("weather" in text, "<function=" in text) == (True, "function" in calls)


def test_a_template_that_ollama_does_not_know_is_refused(load, tmp_path):
    gguf_file(tmp_path, gguf.GGMLQuantizationType.Q8_0)
    with pytest.raises(Unservable, match="runtime: llamacpp"):
        load("<|something new|>", tmp_path / "written")
