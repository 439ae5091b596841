"""A real model, used as outside clients use it."""

import json
import subprocess
from typing import Literal

import pydantic
import pytest

from modelfleet_engine.model.source import ModelSource
from modelfleet_engine.model.tokenizer import Tokenizer
from tests.engine.aiperf import install_aiperf
from tests.engine.models import SMOLLM
from tests.engine.servers import serving

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


@pytest.fixture(scope="module")
def server():
    with serving(SMOLLM, "--quantization=int8") as server:
        yield server


def test_the_openai_client_parses_a_schemas_answer(server):
    answer = server.client.chat.completions.parse(
        model="test", messages=QUESTION, response_format=Place, temperature=0
    )
    assert "Paris" in answer.choices[0].message.parsed.city


def test_the_openai_client_streams_a_tool_call_and_sends_its_result_back(server):
    function = {"name": "weather", "parameters": Place.model_json_schema()}
    options = {"model": "test", "tools": [{"type": "function", "function": function}], "temperature": 0}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with server.client.chat.completions.stream(messages=QUESTION, **options, **forced) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert "Paris" in Place.model_validate_json(call.function.arguments).city
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    answer = server.client.chat.completions.create(
        messages=[*QUESTION, message, result], max_tokens=4, **options
    )
    assert answer.usage.prompt_tokens_details.cached_tokens > 64


def test_tokens_bytes_add_up_to_their_text():
    tokenizer, text = Tokenizer(ModelSource(SMOLLM)), "Héllo,\n 你好 🙂<|im_end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_aiperf_completes_a_profile(server, endpoint, tmp_path):
    before = server.metric("generation_tokens_total")
    command = [install_aiperf(), "profile", "--model=test", f"--url={server.url}", f"--tokenizer={SMOLLM}"]
    command += [f"--endpoint-type={endpoint}", "--streaming", "--concurrency=4", "--request-count=8"]
    command += ["--isl=64", "--osl=16", "--extra-inputs=ignore_eos:true", "--use-server-token-count"]
    command += ["--no-gpu-telemetry", "--no-server-metrics", "--ui-type=none", f"--artifact-dir={tmp_path}"]
    subprocess.run(command, check=True, cwd=tmp_path)
    report = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert (report["request_count"]["avg"], report["output_sequence_length"]["avg"]) == (8, 16)
    assert server.metric("generation_tokens_total") == before + 8 * 16
