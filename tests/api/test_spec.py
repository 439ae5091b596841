import pytest
from pydantic import ValidationError

from modelfleet.api.base import describe_errors
from modelfleet.api.source import BucketSource, ClaimSource, HubSource, RegistrySource, parse_source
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
        ("a/b:Q8_0", None, HubSource("a/b", "main", gguf="Q8_0")),
        ("hf.co/a/b:Q8_0", None, HubSource("a/b", "main", gguf="Q8_0")),
        ("hf://a/b@v2/c/d/", None, HubSource("a/b", "v2", "c/d")),
        ("a/b/c:Q8_0", "v2", HubSource("a/b", "v2", "c", "Q8_0")),
        ("a/b/c/m-00002-of-00003.gguf", None, HubSource("a/b", "main", gguf="c/m-00001-of-00003.gguf")),
        ("https://huggingface.co/a/b/tree/main/run%201/", None, HubSource("a/b", "main", "run 1")),
        ("https://huggingface.co/a/b/blob/v1/c/model.safetensors", None, HubSource("a/b", "v1", "c")),
        (
            "https://huggingface.co/a/b/resolve/v1/m.gguf?download=true",
            None,
            HubSource("a/b", "v1", "", "m.gguf"),
        ),
        ("s3://models", None, BucketSource("s3://models", "")),
        ("s3://models/a/b/", "2", BucketSource("s3://models/a/b", "2")),
        ("s3://models/m.gguf", None, BucketSource("s3://models", "", gguf="m.gguf")),
        ("s3://models/a:Q8_0", None, BucketSource("s3://models/a", "", gguf="Q8_0")),
        ("oci://r.test:5000/a/b", None, RegistrySource("oci://r.test:5000/a/b", "latest")),
        ("oci://r.test/a:v1//c/d", None, RegistrySource("oci://r.test/a", "v1", "c/d")),
        (
            f"oci://r.test/a:v1@sha256:{'a' * 64}",
            None,
            RegistrySource("oci://r.test/a", f"sha256:{'a' * 64}"),
        ),
        ("pvc://models", "x", ClaimSource("models", "")),
        ("pvc://models/a/b/", None, ClaimSource("models", "a/b")),
    ],
)
def test_each_form_of_model_names_its_source(model, revision, source):
    assert parse_source(model, revision) == source


def test_units_are_read():
    assert [duration_seconds(text) for text in ("60ms", "1.5s", "1h30m")] == [0.06, 1.5, 5400]
    assert [memory_bytes(text) for text in ("1.5Gi", "900Mi", "2G")] == [3 * 2**29, 900 * 2**20, 2 * 10**9]
