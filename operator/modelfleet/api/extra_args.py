"""Reads `engine.extraArgs` as an engine's own parser would."""

import math
import re
import shlex
from collections.abc import Iterable

_FLAG = r"--?[A-Za-z][\w.-]*"


def split_arguments(items: Iterable[str]) -> list[str]:
    """Return one argument for each item, except that an item such as `--flag value` is split.

    No engine takes a flag with a space in its name, so such an item can only mean several arguments.
    """
    arguments = []
    for item in items:
        if not (joined := re.fullmatch(rf"\s*({_FLAG})\s+(\S.*)", item, re.DOTALL)):
            arguments.append(item)
        else:
            arguments += [joined[1], *_words(joined[2].rstrip())]
    return arguments


def _words(text: str) -> list[str]:
    if text.startswith(("{", "[")):
        return [text]  # JSON keeps its quotes.
    try:
        return shlex.split(text)
    except ValueError:
        return [text]


class ExtraFlags:
    """The flags of `engine.extraArgs`, by name. Names are kept with dashes in place of underscores."""

    def __init__(self, items: Iterable[str]) -> None:
        self.values: dict[str, list[str]] = {}
        """Each flag's values. If a flag is repeated, the last one wins."""
        values: list[str] = []
        for argument in split_arguments(items):
            if flag := re.fullmatch(rf"({_FLAG}\+?)(?:=(.*))?", argument, re.DOTALL):
                values = self.values[flag[1].replace("_", "-")] = [] if flag[2] is None else [flag[2]]
            else:
                values.append(argument)

    def has(self, *names: str) -> bool:
        """Return True if any of the flags is given, whole or by one key as in `--hf-overrides.key`."""
        wanted = {name.replace("_", "-") for name in names}
        return any(given.partition(".")[0] in wanted for given in self.values)

    def text(self, *names: str) -> str | None:
        """Return the value of the first of these flags that has one."""
        return next((self.values[name][0] for name in names if self.values.get(name)), None)

    def number(self, *names: str) -> float | None:
        """Return a flag's value if it is a number from 0 up. A variable such as `$(SIZE)` is not."""
        try:
            number = float(self.text(*names) or "")
        except ValueError:
            return None
        return number if math.isfinite(number) and 0 <= number < 2**31 else None
