"""The command's entry point. Each command imports what it needs when it runs, to start quickly."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Size, run and scale self-hosted language models on Kubernetes."""


def main() -> None:
    app()
