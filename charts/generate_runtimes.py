"""Writes the runtimes' names, default images and metric names into the chart, for `make crds`."""

import json
import re
import textwrap
from pathlib import Path

import yaml

from modelfleet.runtimes.base import Runtime
from modelfleet.runtimes.registry import RUNTIMES

CHART = Path(__file__).parent / "modelfleet"
_METRICS = re.compile(r'(__name__=~\\?")([^"\\]+)')
_LABELS = re.compile(r"(max without \()([^)]+)")


def generated() -> dict[str, str]:
    """Return the up-to-date text of each file of the chart that lists something of every runtime."""
    editors = {
        "values.yaml": _with_images,
        "values.schema.json": _with_names,
        "files/alerts.yaml": _with_metrics,
        "files/dashboard.json": _with_metrics,
    }
    return {file: edit((CHART / file).read_text()) for file, edit in editors.items()}


def _with_images(values: str) -> str:
    images = yaml.safe_dump({name: _images(runtime) for name, runtime in RUNTIMES.items()}, sort_keys=False)
    return _replace(r"(?m)(?<=^runtimes:\n)(  .*\n)+", textwrap.indent(images, "  "), values)


def _images(runtime: Runtime) -> dict[str, str]:
    """Return the runtime's entry. Our own images stay empty, so that they follow `image.registry`."""
    images = {"image": runtime.default_image, "cpuImage": runtime.default_cpu_image}
    return {key: "" if runtime.has_own_images else image for key, image in images.items() if image}


def _with_names(schema: str) -> str:
    return _replace(r'(?<="runtime": \{"enum": )\[.*?\]', json.dumps(list(RUNTIMES)), schema)


def _replace(pattern: str, replacement: str, text: str) -> str:
    text, count = re.subn(pattern, lambda _: replacement, text)
    if count != 1:
        raise ValueError(f"the chart must have one match for {pattern}, and has {count}")
    return text


def _with_metrics(queries: str) -> str:
    """Complete the queries' lists: one that names a runtime's metric or rank label gets every runtime's."""
    metrics = [runtime.metrics for runtime in RUNTIMES.values()]
    # vLLM's hit rate has a query of its own, on counters that the others lack.
    caching = [
        each for each in metrics if each.cached_tokens and not each.cached_tokens[0].startswith("vllm:")
    ]
    kinds = [
        [name for each in metrics for name in each.waiting],
        [name for each in metrics for name in each.kv_utilization],
        [name for each in caching for name in each.cached_tokens],
        [name for each in caching for name in each.prompt_tokens],
        [label for each in metrics for label in each.repeated_by],
    ]

    def completed(names: list[str]) -> list[str]:
        return list(
            dict.fromkeys(names + [name for kind in kinds if set(kind) & set(names) for name in kind])
        )

    queries = _METRICS.sub(lambda found: found[1] + "|".join(completed(found[2].split("|"))), queries)
    return _LABELS.sub(lambda found: found[1] + ", ".join(completed(found[2].split(", "))), queries)


if __name__ == "__main__":
    for file, text in generated().items():
        (CHART / file).write_text(text)
