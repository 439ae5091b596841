import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import openai
import pytest

from tests.engine.servers import serving, start_stream, wait_for

HELLO = [{"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama, "--max-num-seqs", "2", "--kv-cache-memory-bytes", str(65536 * 512)) as server:
        yield server


def complete(server, **options):
    defaults = {"model": "test", "prompt": "Once", "max_tokens": 60, "extra_body": {"ignore_eos": True}}
    return server.client.completions.create(**defaults | options)


def text(server, **options):
    return complete(server, **options).choices[0].text


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == ["test"]
    assert server.client.models.retrieve("test").max_model_len == 65536
    with pytest.raises(openai.NotFoundError, match="This server has 'test'"):
        complete(server, model="other")


def test_a_streamed_chat_equals_the_whole_one(server):
    options = {"model": "test", "messages": HELLO, "seed": 1, "max_completion_tokens": 300}
    options["extra_body"] = {"ignore_eos": True}
    whole = server.client.chat.completions.create(**options)
    *chunks, last = server.client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    content = whole.choices[0].message.content
    assert set(content) - set(map(chr, range(128))) - {"\ufffd"}, "no character spanned two tokens"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == 300
    assert whole.usage.prompt_tokens == len("user: héllo".encode()) + 1 + len("assistant: ")


def test_a_stream_ends_with_done(server):
    status, body = server.fetch("/v1/completions", b'{"prompt": "a", "stream": true}')
    assert status == 200
    assert body.endswith("\n\ndata: [DONE]\n\n")


def test_sampling_parameters_take_effect(server):
    greedy = text(server, temperature=0)
    assert text(server, top_p=1e-9) == greedy
    assert text(server, extra_body={"ignore_eos": True, "top_k": 1}) == greedy
    assert text(server, seed=7) == text(server, seed=7) != text(server, seed=8)
    assert text(server) != text(server)


def test_generation_ends_at_the_end_token_unless_that_is_ignored(server):
    answer = complete(server, seed=1, max_tokens=5000, extra_body={})
    assert answer.choices[0].finish_reason == "stop"
    longer = answer.usage.completion_tokens + 5
    assert complete(server, seed=1, max_tokens=longer).usage.completion_tokens == longer


def test_a_stop_string_ends_the_text_and_frees_the_cache(server):
    whole = text(server, seed=3)
    stop = whole[20:23]
    (choice,) = complete(server, seed=3, stop=stop, max_tokens=60000).choices
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
    wait_for(lambda: server.metric("kv_cache_usage_perc") == 0, seconds=20)


def test_other_spellings_of_a_request_give_the_same_answer(server):
    expected = text(server, prompt="!", seed=1)
    assert text(server, prompt=[0], seed=1) == expected
    assert text(server, prompt=["!"], seed=1, n=1, presence_penalty=0, logprobs=None, user="u") == expected
    parts = [{"role": "user", "content": [{"type": "text", "text": "héllo"}]}]
    first, second = (
        server.client.chat.completions.create(model="test", messages=messages, seed=1, max_tokens=9).choices
        for messages in (HELLO, parts)
    )
    assert first == second


@pytest.mark.parametrize(
    ("route", "change", "param"),
    [
        ("completions", {"n": 2}, "n"),
        ("completions", {"logprobs": 0}, "logprobs"),
        ("completions", {"frequency_penalty": 0.5}, "frequency_penalty"),
        ("completions", {"temprature": 0}, "temprature"),
        ("completions", {"temperature": -1}, "temperature"),
        ("completions", {"temperature": float("nan")}, "temperature"),
        ("completions", {"max_tokens": 0}, "max_tokens"),
        ("completions", {"max_tokens": True}, "max_tokens"),
        ("completions", {"max_tokens": 65536}, "prompt"),
        ("completions", {"stream": "yes"}, "stream"),
        ("completions", {"stream_options": {"x": 1}}, "stream_options.x"),
        ("completions", {"stop": [""]}, "stop"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": ["a", "b"]}, "prompt"),
        ("completions", {"prompt": [259]}, "prompt"),
        ("completions", {"prompt": [-1]}, "prompt"),
        ("completions", {"prompt": "a" * 2_000_000}, "prompt"),
        ("completions", {"prompt": "\ud800"}, None),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": ["hi"]}, "messages[0]"),
        ("chat/completions", {"messages": [{"role": "cat", "content": ""}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content"),
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(server, route, change, param):
    body = ({"prompt": "a"} if route == "completions" else {"messages": HELLO}) | change
    status, reply = server.fetch(f"/v1/{route}", json.dumps(body).encode())
    error = json.loads(reply)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff", 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", b" " * (4 * 2**20 + 1), 413),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=["cut", "list", "binary", "deep", "large", "method", "route"],
)
def test_every_error_has_the_openai_shape(server, path, body, status):
    answer = server.fetch(path, body)
    assert answer[0] == status
    assert json.loads(answer[1])["error"].keys() == {"message", "type", "param", "code"}


def test_metrics_count_a_request(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count", "e2e_request_latency_seconds_count"]

    def read():
        counts = [server.metric(name, engine="0", model_name="test") for name in names]
        return [*counts, server.metric("request_success_total", finished_reason="length")]

    before = read()
    complete(server, max_tokens=10)
    assert [after - earlier for after, earlier in zip(read(), before, strict=True)] == [4, 10, 1, 9, 1, 1]
    assert server.metric(
        "cache_config_info", block_size="16", num_gpu_blocks="4096", kv_cache_size_tokens="65536"
    )


def test_the_queue_shows_in_metrics_and_clients_that_leave_free_everything(server):
    def load():
        return server.metric("num_requests_running"), server.metric("num_requests_waiting")

    aborts = server.metric("request_success_total", finished_reason="abort")
    with ExitStack() as clients:
        address = urlsplit(server.url)
        unstreamed = clients.enter_context(socket.create_connection((address.hostname, address.port)))
        body = b'{"prompt": "a", "max_tokens": 60000, "ignore_eos": true}'
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        unstreamed.sendall(head.encode() + body)
        for _ in range(4):
            clients.enter_context(start_stream(server))
        wait_for(lambda: load() == (2, 3))
        assert server.metric("kv_cache_usage_perc") > 0
        assert server.fetch("/health")[0] == 200
    wait_for(lambda: load() == (0, 0) and server.metric("kv_cache_usage_perc") == 0)
    assert server.metric("request_success_total", finished_reason="abort") == aborts + 5


def test_a_small_cache_preempts_and_still_answers_everyone_alike(tiny_llama):
    with (
        serving(tiny_llama, f"--kv-cache-memory-bytes={1024 * 512}") as server,
        ThreadPoolExecutor(6) as pool,
    ):
        answers = set(pool.map(lambda _: text(server, seed=1, max_tokens=1000), range(6)))
        assert len(answers) == 1
        assert server.metric("num_preemptions_total") > 0
