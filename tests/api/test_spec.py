import pytest
from pydantic import ValidationError

from modelfleet.api.base import describe_errors
from modelfleet.api.source import ClaimSource, HubSource, parse_source
from modelfleet.api.spec import Spec
from modelfleet.api.units import duration_seconds, memory_bytes
from tests.api.cases import ACCEPTED, REFUSED


@pytest.mark.parametrize("spec", ACCEPTED)
def test_a_sound_spec_survives_being_stored(spec):
    parsed = Spec.model_validate(spec)
    assert Spec.model_validate(parsed.model_dump(mode="json", by_alias=True, exclude_defaults=True)) == parsed


@pytest.mark.parametrize(("spec", "words"), REFUSED)
def test_a_faulty_spec_is_refused_by_name(spec, words):
    with pytest.raises(ValidationError) as refusal:
        Spec.model_validate(spec)
    assert words in describe_errors(refusal.value, "spec")


@pytest.mark.parametrize(
    ("model", "revision", "source"),
    [
        ("a/b", None, HubSource("a/b", "main")),
        ("https://huggingface.co/a/b/", None, HubSource("a/b", "main")),
        ("https://huggingface.co/a/b?library=vllm", "v2", HubSource("a/b", "v2")),
        ("https://hf.co/a/b/blob/v1/config.json", None, HubSource("a/b", "v1")),
        ("pvc://models", "x", ClaimSource("models", "")),
        ("pvc://models/a/b/", None, ClaimSource("models", "a/b")),
    ],
)
def test_each_form_of_model_names_its_source(model, revision, source):
    assert parse_source(model, revision) == source


def test_units_are_read():
    assert [duration_seconds(text) for text in ("60ms", "1.5s", "1h30m")] == [0.06, 1.5, 5400]
    assert [memory_bytes(text) for text in ("1.5Gi", "900Mi", "2G")] == [3 * 2**29, 900 * 2**20, 2 * 10**9]
