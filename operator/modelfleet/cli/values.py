"""The `--values` option: a file of the chart's values."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from modelfleet.api.settings import Settings

ValuesOption = Annotated[
    Path | None,
    typer.Option(help="Read settings, such as GPU prices and images, from this file of Helm values."),
]


def read_values(path: Path | None) -> "Settings":
    """Return the settings in a values file, or the defaults without one. Exit if the file is faulty."""
    import yaml
    from pydantic import ValidationError

    from modelfleet.api.base import describe_errors
    from modelfleet.api.settings import Settings
    from modelfleet.runtimes.registry import name_fault

    try:
        settings = Settings.model_validate((path and yaml.safe_load(path.read_bytes())) or {})
    except OSError as error:
        sys.exit(f"modelfleet: cannot read {path}: {error.strerror}")
    except yaml.YAMLError as error:
        sys.exit(f"modelfleet: {path} is not YAML: {error}")
    except ValidationError as error:
        sys.exit(f"modelfleet: {path}: {describe_errors(error, '')}")
    if unknown := name_fault(settings.default_runtime):
        sys.exit(f"modelfleet: {path}: defaultRuntime: {unknown}")
    return settings
