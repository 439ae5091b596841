"""What the measuring commands share: options, tables, progress bars and how they end."""

import json
import sys
import unicodedata
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from modelfleet.cli.plan import PlanFormat
from modelfleet.measure.errors import MeasureError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

T = TypeVar("T")
Advance = Callable[[], None]

UrlOption = Annotated[
    str, typer.Option(envvar="OPENAI_BASE_URL", help="The base URL, ending in /v1.", show_default=False)
]
ModelOption = Annotated[str | None, typer.Option(help="Default: the endpoint's only model.")]
ApiKeyOption = Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="Sent as a bearer token.")]
NamespaceOption = Annotated[str | None, typer.Option("--namespace", "-n", help="Default: the context's.")]
OutputOption = Annotated[PlanFormat, typer.Option("--output", "-o", help="Tables, or JSON.")]

_PIPE_COLUMNS = 160


def run(work: Coroutine[Any, Any, T]) -> T:
    import asyncio

    with faults_explained():
        return asyncio.run(work)


@contextmanager
def faults_explained() -> Iterator[None]:
    try:
        yield
    except MeasureError as error:
        sys.exit(f"modelfleet: {printable(str(error))}")


@contextmanager
def on_signals(act: Callable[[], object]) -> Iterator[None]:
    """Inside an event loop: Ctrl-C, a kill or a closed terminal calls `act`, and ends nothing."""
    import asyncio
    import signal

    loop = asyncio.get_running_loop()
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        if not (number.name == "SIGHUP" and before[number] == signal.SIG_IGN):  # nohup
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(act))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def printable(text: str) -> str:
    """Control characters spelled out, so that a model or a server can't drive the terminal."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cs") or _is_bidi(letter) else letter
        for letter in text
    )


def _is_bidi(letter: str) -> bool:
    return "\u202a" <= letter <= "\u202e" or "\u2066" <= letter <= "\u2069"


def plain(text: str, style: str = "") -> "Text":
    from rich.text import Text

    encoding = sys.stdout.encoding or "ascii"
    return Text(printable(text).encode(encoding, "replace").decode(encoding), style)


def console() -> "Console":
    from rich.console import Console

    return Console(highlight=False, width=None if sys.stdout.isatty() else _PIPE_COLUMNS)


def say(text: str = "", style: str = "") -> None:
    console().print(plain(text, style), soft_wrap=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.secho(f"Warning: {printable(warning)}", fg="yellow", err=True)


def show_table(header: Iterable[str], rows: Iterable[Iterable["str | Text"]], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold figures."""
    from rich import box
    from rich.table import Table

    names = list(header)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, show_header=any(names))
    for index, name in enumerate(names):
        table.add_column(name, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    say()
    console().print(table)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2))


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Advance]:
    """A bar on standard error, where that is a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,  # Drawing takes time from the loop that times tokens.
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def check_writable(path: Path) -> None:
    """Before a long run, not after it."""
    existed = path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise MeasureError(f"cannot write {path}: {error.strerror}") from None
    if not existed:
        path.unlink()


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise MeasureError(f"cannot write {path}: {error.strerror}") from None
