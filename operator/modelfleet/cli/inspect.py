"""`modelfleet inspect`, which the operator runs in a Job."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def inspect(
    model: Annotated[str, typer.Option(help="A hub id, or a folder's absolute path.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    draft: Annotated[str | None, typer.Option(help="A draft model, likewise.")] = None,
    report: Annotated[Path | None, typer.Option(help="Where to write the report, besides the log.")] = None,
) -> None:
    """Read a model's config and weight sizes, and report them as JSON."""
    from modelfleet.agents.inspection.model import inspect_model

    outcome = inspect_model(model, revision, draft)
    text = outcome.to_text()
    print(text)
    if report:
        try:
            report.write_text(text, encoding="utf-8")
        except OSError as error:
            sys.exit(f"modelfleet: cannot write {report}: {error.strerror}")
    sys.exit(0 if type(outcome).model_validate_json(text).facts else 1)
