import tomllib
from pathlib import Path

import pytest
import yaml

from modelfleet.api.settings import VERSION
from modelfleet.manifests.crd import definition, definition_yaml

ROOT = Path(__file__).parents[2]


def fields(schema, path=""):
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field.get("items", field), f"{path}.{name}")


def schema():
    return definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


@pytest.mark.parametrize(
    "path", ["crds/inferenceservices.modelfleet.dev.yaml", "charts/modelfleet/files/crd.yaml"]
)
def test_the_committed_crd_is_current(path):
    assert (ROOT / path).read_text() == definition_yaml(), "run `make crds`"


def test_every_field_is_described():
    assert [path for path, field in fields(schema()) if not field.get("description")] == []


def test_the_api_server_writes_no_default_into_a_spec():
    assert [path for path, field in fields(schema()) if "default" in field] == [".status"]


def test_the_chart_and_the_package_name_the_same_versions():
    chart = yaml.safe_load((ROOT / "charts/modelfleet/Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert chart["appVersion"] == project["version"] == VERSION
