"""Plans a folder of real configs, and compares the planned sizes with the published ones.

python -m tests.sizing.model_sizes [DATA_FOLDER]
"""

import json
import statistics
import sys
from pathlib import Path

from modelfleet.api.plan import Unplannable
from modelfleet.model.config import facts_from_config
from modelfleet.model.facts import UnsupportedModel
from tests.outside_data import DATA
from tests.sizing.cases import size

CARDS = ["L4", "L40S", "H100", "H200", "B200", "B300"]


def facts_of(model, data=DATA):
    path = data / "model-configs" / f"{model.replace('/', '--')}.json"
    config, packing = json.loads(path.read_text()), path.with_suffix(".hf_quant_config")
    if packing.exists():
        config.setdefault("quantization_config", json.loads(packing.read_text())["quantization"])
    return facts_from_config(config)


def unplanned(data=DATA):
    """Returns the popular models that get no plan from their config alone, with the reasons."""
    reasons = {}
    for model in (data / "popular-models.txt").read_text().split():
        try:
            size(facts_of(model, data), CARDS)
        except (Unplannable, UnsupportedModel) as refusal:
            reasons[model] = str(refusal)
    return reasons


def published(data=DATA):
    return [json.loads(line) for line in (data / "model-sizes.jsonl").read_text().splitlines()]


def weight_errors(data=DATA):
    """Returns the error of the weights that are always loaded, and of those with the prediction layers."""
    errors = {}
    for row in published(data):
        if real := row.get("weights_bytes"):
            facts = facts_of(row["model"], data)
            loaded = facts.weights_bytes.total
            errors[row["model"]] = loaded / real - 1, (loaded + facts.mtp_bytes) / real - 1
    return errors


def kv_errors(data=DATA):
    return {
        row["model"]: size(facts_of(row["model"], data), CARDS).plan.kv_bytes_per_token / real - 1
        for row in published(data)
        if (real := row.get("kv_bytes_per_token"))
    }


def main():
    data = Path(sys.argv[1]) if sys.argv[1:] else DATA
    if not data.is_dir():
        print(f"The configs are not at {data}, so no sizes are compared.")
        return
    errors = weight_errors(data)
    print(f"{'Weights against the files':48}{'loaded':>10}{'with MTP':>10}")
    for model, (loaded, whole) in errors.items():
        print(f"{model:48}{loaded:10.2%}{whole:10.2%}")
    for summary in (statistics.median, max):
        cells = (summary(map(abs, column)) for column in zip(*errors.values(), strict=True))
        print(f"{summary.__name__:48}", *(f"{cell:10.2%}" for cell in cells), sep="")
    for model, error in kv_errors(data).items():
        print(f"{f'KV bytes a token, {model}':48}{error:10.2%}")
    reasons = unplanned(data)
    print(f"Popular models with no plan: {len(reasons)}")
    for model, reason in reasons.items():
        print(f"  {model}: {reason}")


if __name__ == "__main__":
    main()
