"""`modelfleet images`."""

from pathlib import Path
from typing import Annotated

import typer

from modelfleet.cli.values import ValuesOption, read_values


def images(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Manifests, to list only what they need. Default: every runtime.", metavar="[FILE]..."
        ),
    ] = None,
    values: ValuesOption = None,
) -> None:
    """List the images that a cluster with no route out must mirror, one a line."""
    from modelfleet.cli.manifest import read_services
    from modelfleet.runtimes.registry import RUNTIMES, runtime_for

    settings = read_values(values)
    if files:
        specs = [service.spec for file in files for service in read_services(file)]
        engines = [runtime_for(spec, settings).image(spec, settings) for spec in specs]
    else:
        engines = [
            each.chart_image(settings, on_cpu) for each in RUNTIMES.values() for on_cpu in (False, True)
        ]
    # The gateway, the Jobs, the downloads and the sidecar all run from the operator's image.
    print("\n".join(dict.fromkeys([settings.own_image("operator"), *engines])))
