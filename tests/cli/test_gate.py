import json

import pytest

from tests.measure.fake_endpoint import fake_endpoint, modelfleet, refusal


def echoing(only=""):
    async def answer(_, body):
        prompt = body["messages"][-1]["content"]
        return prompt if only in prompt else "no idea"

    return answer


async def refusing(_, body):
    return refusal(400, f"cannot read {body['messages']}")


async def gate(tmp_path, old, new, has_cases=True):
    cases, report = tmp_path / "cases.jsonl", tmp_path / "report"
    if has_cases:
        cases.write_text(
            "\n".join(json.dumps({"prompt": f"secret {n}", "expected": str(n)}) for n in range(4))
        )
    async with fake_endpoint(old) as baseline, fake_endpoint(new) as candidate:
        code, out, err = await modelfleet(
            *("gate", "--model=m", f"--baseline={baseline.url}", f"--candidate={candidate.url}"),
            *(f"--cases={cases}", f"--report={report}"),
        )
    assert "secret" not in out + err + report.read_text()
    return code, json.loads(report.read_text())


async def test_both_revisions_are_scored_on_the_same_cases(tmp_path):
    code, report = await gate(tmp_path, echoing(), echoing("2"))
    assert (code, report["scores"]) == (0, {"cases": 4, "baseline": 1, "candidate": 0.25})


@pytest.mark.parametrize(
    ("old", "new", "has_cases", "words"),
    [
        (echoing(), echoing(), False, "has no key cases.jsonl"),
        (refusing, echoing(), True, "modelfleet eval"),
        (echoing("x"), echoing("x"), True, "neither revision passed"),
    ],
)
async def test_a_comparison_that_would_pass_anything_fails(tmp_path, old, new, has_cases, words):
    code, report = await gate(tmp_path, old, new, has_cases)
    assert (code, "scores" in report) == (1, False)
    assert words in report["failure"]
