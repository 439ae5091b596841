"""Measures what the prefix cache and speculation gain over HTTP, against the same engine without them.

Writes its table into docs/contributing/engine-speed.md, and fails if a gain is under its target.
"""

import contextlib
import io
import json
import re
import secrets
import statistics
import sys
import time
import urllib.request
from pathlib import Path

from tests.engine.servers import serving

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PAGE = Path(__file__).parents[1] / "docs/contributing/engine-speed.md"
HEADER = "| Feature and load | Model | Without | With | Gain |"
ROUNDS = 3
PREFIX_TOKENS = 1000
PREFIX_TARGET, SPECULATION_TARGET = 5, 1.5
NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
DRAFT = {"method": "draft_model", "model": SMALL, "num_speculative_tokens": 2}

PASSAGE = (
    "The ferry leaves the north pier at seven and calls at three islands before noon. Passengers with "
    "bicycles board first, and cars follow when the ramp is clear. In winter the last crossing is cancelled "
    "if the wind passes forty knots, so travellers should ring the harbour office before they set out. "
    "Tickets bought on board cost two pounds more than those bought at the kiosk, and dogs travel free."
)
CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("quantity must not be negative")
        subtotal += item.price * item.quantity
    return round(subtotal * (1 + tax_rate), 2)
"""
REPEATING = [
    f"Repeat this text exactly:\n\n{PASSAGE}",
    f"Rename the function to order_total, and give the whole code:\n\n```python\n{CODE}```",
]
FRESH = ["Why is the sky blue?", "Suggest a plan for a weekend in Lisbon."]


def post(server, route, **body):
    """Sends a greedy request, and returns its response and the seconds that it took."""
    start = time.perf_counter()
    data = json.dumps(body | {"temperature": 0}).encode()
    with urllib.request.urlopen(f"{server.url}/v1/{route}", data, timeout=600) as response:
        return json.load(response), time.perf_counter() - start


def engine(model, speculation=None):
    flags = [f"--speculative-config={json.dumps(speculation)}"] if speculation else []
    return serving(model, "--quantization=int8", *flags)


def first_token_seconds(server):
    """Returns the median time to first token for a new prefix, and for the same one with another ending."""
    misses, hits = [], []
    for number in range(ROUNDS):
        prefix = list(range(1000 + number, 1000 + number + PREFIX_TOKENS))
        for times, first_id in ((misses, 3000), (hits, 4000)):
            prompt = prefix + list(range(first_id, first_id + 24))
            times.append(post(server, "completions", prompt=prompt, max_tokens=1)[1])
    return statistics.median(misses), statistics.median(hits)


def tokens_per_second(servers, questions):
    """Returns each server's median rate, prefill included. They take turns, and must answer alike."""
    rates = [[] for _ in servers]
    for _ in range(ROUNDS):
        answers = []
        for server, own in zip(servers, rates, strict=True):
            options = {"max_tokens": 96, "cache_salt": secrets.token_hex()}
            replies = [
                post(server, "chat/completions", messages=[{"role": "user", "content": question}], **options)
                for question in questions
            ]
            tokens = sum(reply["usage"]["completion_tokens"] for reply, _ in replies)
            own.append(tokens / sum(seconds for _, seconds in replies))
            answers.append([reply["choices"] for reply, _ in replies])
        if answers[0] != answers[1]:
            sys.exit("Speculation changed the output.")
    return [statistics.median(own) for own in rates]


def measure():
    """Yields each row's name, model, two figures, gain and target."""
    for model in (SMALL, LARGE):
        with engine(model) as plain:
            miss, hit = first_token_seconds(plain)
            name = f"Prefix cache: first token after {PREFIX_TOKENS:,} shared tokens and 24 new"
            yield name, model, f"{miss * 1000:.0f} ms", f"{hit * 1000:.0f} ms", miss / hit, PREFIX_TARGET
            cases = [("n-gram", NGRAM, SPECULATION_TARGET)] + [("135M as draft", DRAFT, 0)] * (model == LARGE)
            for method, config, target in cases:
                with engine(model, config) as speculating:
                    for load, questions in (("repeats its prompt", REPEATING), ("is new", FRESH)):
                        slow, fast = tokens_per_second([plain, speculating], questions)
                        name = f"{method}, {config['num_speculative_tokens']} tokens: text that {load}"
                        figures = (f"{rate:.0f} tokens/s" for rate in (slow, fast))
                        yield name, model, *figures, fast / slow, target if questions is REPEATING else 0


def main():
    with contextlib.redirect_stdout(io.StringIO()):  # Each server's log.
        rows = sorted(measure(), key=lambda row: not row[0].startswith("Prefix"))
    lines = [
        f"| {name} | {model.split('-')[1]} | {without} | {with_it} | {gain:.1f}x |"
        for name, model, without, with_it, gain, _ in rows
    ]
    table = "\n".join([HEADER, "|---|---|---|---|---|", *lines, ""])
    print(table)
    PAGE.write_text(re.sub(rf"{re.escape(HEADER)}\n(\|.*\n)*", lambda _: table, PAGE.read_text()))
    if missed := [f"{name} ({model})" for name, model, *_, gain, target in rows if gain < target]:
        sys.exit(f"Under target: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
