"""Calls the planner's commands, and turns their statuses into exceptions."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from memplan import _core

StrPath = str | os.PathLike[str]
Scalar = int | float | StrPath
Option = (
    bool | Scalar | list[str] | tuple[str, ...] | Mapping[str, Scalar | None] | None
)
"""A flag's value. A list or a mapping repeats the flag; None leaves it out."""
Report = dict[str, Any]


class BadInputError(ValueError):
    """A model, a buffer or an option is wrong; the message says which."""


class DoesNotFitError(Exception):
    """A capacity or a budget cannot be met. `report` has the best figures found."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report or {}


def _text(value: Scalar) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def flags(options: Mapping[str, Option]) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield f"{flag}={key}" + ("" if item is None else f"={_text(item)}")
        elif isinstance(value, list | tuple):
            yield from (f"{flag}={item}" for item in value)
        elif value is not None and value is not False:
            yield from (flag, _text(value))


def execute(
    arguments: list[str], aliases: Mapping[str, str] | None = None
) -> tuple[Report, str]:
    """Returns the JSON and the text. Errors call temporary files by their aliases."""
    if any("\0" in argument for argument in arguments):
        raise BadInputError("an argument holds a null character")
    status, encoded, text = _core.execute(list(map(os.fsencode, arguments)))
    report: Report = json.loads(encoded)
    if status == 0:
        return report, text.decode(errors="replace")
    message: str = report["error"]
    for path, alias in (aliases or {}).items():
        message = message.replace(path, alias)
    if status == 3:
        raise OSError(message)
    if status == 2 or report.get("findings"):
        raise BadInputError(message)
    raise DoesNotFitError(message, report)
