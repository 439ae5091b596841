"""The options that describe a load, which `bench` and `tune` share."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer


def seconds(text: str) -> float:
    from modelfleet.api.units import duration_seconds, is_duration

    if not is_duration(text) or not duration_seconds(text):
        raise typer.BadParameter("give a time above zero with its unit, such as 60ms, 1.5s or 10m")
    return duration_seconds(text)


def above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise typer.BadParameter("give a number above zero, such as 2.5")


def time_option(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(parser=seconds, metavar="TIME", help=text)
    return option


ConcurrencyOption = Annotated[
    int | None, typer.Option(min=1, max=10_000, help="Keep this many requests in flight (a closed loop).")
]
RateOption = Annotated[
    float | None,
    typer.Option(
        parser=above_zero, metavar="N", help="Send this many requests a second, at random (Poisson)."
    ),
]
PromptTokensOption = Annotated[
    str | None,
    typer.Option(
        metavar="LENGTH",
        help="Tokens in each prompt: a number (128), a range (64-256), or a mean and deviation (200~50).",
    ),
]
OutputTokensOption = Annotated[
    str | None,
    typer.Option(
        metavar="LENGTH",
        help="Tokens in each answer: a number (128), a range (64-256), or a mean and deviation (200~50).",
    ),
]
PromptsOption = Annotated[
    Path | None,
    typer.Option(help="Send your own prompts: JSON Lines or CSV with a `prompt`, or a .txt with one a line."),
]
PrefixTokensOption = Annotated[
    int,
    typer.Option(
        min=0, max=2**24, help="Start each prompt with this many shared tokens, to use the prefix cache."
    ),
]
PrefixesOption = Annotated[
    int, typer.Option(min=1, help="Spread the prompts over this many different shared prefixes.")
]
TtftOption = Annotated[
    float | None, time_option("The SLO's limit on the time to the first token, such as 1s.")
]
TpotOption = Annotated[
    float | None, time_option("The SLO's limit on the time for each later token, such as 60ms.")
]
TimeoutOption = Annotated[float | None, time_option("Give up on a request after this long. Default: 5m.")]


def allow_many_connections() -> None:
    """Raise the limit on open files. A shell's usual 256 or 1,024 would show as the server's errors."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 10_240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
