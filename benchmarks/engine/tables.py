"""Turns measurements into the Markdown of docs/contributing/engine-speed.md."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.engine.limits import Limits
from benchmarks.engine.serving import SEQUENCES, Run
from modelfleet_engine.spec import footprint

DOCUMENT = Path(__file__).parents[2] / "docs/contributing/engine-speed.md"


@dataclass(frozen=True)
class Comparison:
    model: str
    sizes: footprint.Dimensions
    ours: Sequence[Run]
    theirs: Sequence[Run]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _of_load(concurrency: int, name: str, run: Run) -> float:
    return float(getattr(run.loads[concurrency], name))


def _median(runs: Sequence[Run], read: Callable[[Run], float]) -> float:
    return statistics.median(map(read, runs))


def speed(comparisons: Sequence[Comparison]) -> str:
    concurrencies = list(comparisons[0].ours[0].loads)
    figures: list[tuple[str, str, Callable[[Run], float]]] = [
        *(
            (f"Tokens a second, concurrency {count}", ",.0f", partial(_of_load, count, "tokens_per_second"))
            for count in concurrencies
        ),
        (
            f"p99 time to first token at {concurrencies[-1]}, s",
            ".2f",
            partial(_of_load, concurrencies[-1], "p99_first_token_seconds"),
        ),
        ("Peak memory, MiB", ",.0f", lambda run: run.peak_bytes / 2**20),
        ("Start to first token, s", ".2f", lambda run: run.start_seconds),
    ]
    header = ["", *(cell for each in comparisons for cell in (each.model, "llama.cpp", "Ratio"))]
    rows = []
    for label, style, read in figures:
        row = [label]
        for each in comparisons:
            ours, theirs = _median(each.ours, read), _median(each.theirs, read)
            row += [format(ours, style), format(theirs, style), f"**{ours / theirs:.2f}**"]
        rows.append(row)
    return table(header, rows)


def shares(comparisons: Sequence[Comparison], limits: Limits) -> str:
    def bandwidth(each: Comparison) -> str:
        rate = _median(each.ours, partial(_of_load, 1, "stream_tokens_per_second"))
        return f"{rate * footprint.weights_bytes(each.sizes, 'int8') / limits.bytes_per_second:.0%}"

    def compute(each: Comparison) -> str:
        sizes = each.sizes
        columns = sizes.qkv_size + sizes.heads * sizes.head_dim + 3 * sizes.intermediate_size
        rate = _median(each.ours, partial(_of_load, SEQUENCES, "prompt_tokens_per_second"))
        return f"{rate * sizes.layers * sizes.hidden_size * columns / limits.multiply_adds_per_second:.0%}"

    return table(
        ["Share of the machine's limit", "Limit", *(each.model for each in comparisons)],
        [
            [
                "Weights read while one request decodes",
                f"{limits.bytes_per_second / 1e9:.0f} GB/s",
                *map(bandwidth, comparisons),
            ],
            [
                f"int8 multiply-adds while {SEQUENCES} prompts are read",
                f"{limits.multiply_adds_per_second / 1e9:.0f} G/s",
                *map(compute, comparisons),
            ],
        ],
    )


def quality(model: str, perplexities: Mapping[str, float]) -> str:
    exact = next(iter(perplexities.values()))
    rows = ([name, f"{value:.2f}", f"{value / exact - 1:+.1%}"] for name, value in perplexities.items())
    return table([model, "Perplexity", "Change"], rows)


def replace_section(document: str, name: str, content: str) -> str:
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    if not pattern.search(document):
        raise ValueError(f"{DOCUMENT} has no section marked {name}")
    return pattern.sub(lambda match: f"{match[1]}{content}\n{match[2]}", document)


def publish(name: str, content: str) -> None:
    DOCUMENT.write_text(replace_section(DOCUMENT.read_text(), name, content))
