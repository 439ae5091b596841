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
    int | None, typer.Option(min=1, max=10_000, help="Requests kept in flight: a closed loop.")
]
RateOption = Annotated[
    float | None, typer.Option(parser=above_zero, metavar="N", help="Requests a second, as Poisson arrivals.")
]
PromptTokensOption = Annotated[
    str | None, typer.Option(metavar="LENGTH", help="128, a range 64-256, or a mean and deviation 200~50.")
]
OutputTokensOption = Annotated[str | None, typer.Option(metavar="LENGTH", help="Likewise.")]
PromptsOption = Annotated[Path | None, typer.Option(help="Your own prompts: JSON Lines, CSV or .txt.")]
PrefixTokensOption = Annotated[
    int, typer.Option(min=0, max=2**24, help="Tokens that prompts share at the start.")
]
PrefixesOption = Annotated[int, typer.Option(min=1, help="How many different prefixes.")]
TtftOption = Annotated[float | None, time_option("The SLO's first token, such as 1s.")]
TpotOption = Annotated[float | None, time_option("The SLO's time for each later token, such as 60ms.")]
TimeoutOption = Annotated[float | None, time_option("For a whole request. Default: 5m.")]


def allow_many_connections() -> None:
    """A shell's usual limit of 256 or 1,024 open files would show as the server's errors."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 10_240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
