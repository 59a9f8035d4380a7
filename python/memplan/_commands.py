"""Calls the planner's commands, and turns their statuses into exceptions."""

import json
import numbers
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

_FILE_OPTIONS = ("output", "weights_out", "buffers", "header", "firmware")


class BadInputError(ValueError):
    """A model, a buffer or an option is wrong; the message says which."""


class DoesNotFitError(Exception):
    """A capacity or a budget cannot be met. `report` has the best figures found."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report or {}


def _text(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value)
    raise TypeError(f"`{name}` cannot be a {type(value).__name__}")


def flags(options: Mapping[str, Option]) -> Iterator[str]:
    """A flag and its value are one word, so that neither can take another's."""
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield f"{flag}={key}" + (
                    "" if item is None else f"={_text(name, item)}"
                )
        elif isinstance(value, list | tuple):
            yield from (f"{flag}={_text(name, item)}" for item in value)
        elif value is True:
            if name in _FILE_OPTIONS:
                raise TypeError(f"`{name}` must be a path")
            yield f"{flag}=true"
        elif value == "":
            raise BadInputError(f"`{name}` is empty")
        elif value is not None and value is not False:
            yield f"{flag}={_text(name, value)}"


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
