"""Plans of models."""

from __future__ import annotations

import html
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from memplan import _hub
from memplan._commands import BadInputError, Option, Report, StrPath, execute, flags


class ExportedProgram(Protocol):
    """Stands for torch.export.ExportedProgram, so that PyTorch stays optional."""

    @property
    def graph_signature(self) -> object: ...


Model = StrPath | ExportedProgram


@dataclass(frozen=True, eq=False)
class Plan:
    """A verified plan. The figures are those of the rank that needs most."""

    name: str
    arena_bytes: int
    lower_bound_bytes: int
    as_given_bytes: int
    weight_bytes: int
    state_bytes: int
    total_bytes: int
    optimal: bool
    report: Report = field(repr=False)
    """All that `memplan plan --json` prints."""
    data: bytes = field(repr=False)
    """The plan's file."""
    _text: str = field(repr=False)
    weights_out: Path | None = field(default=None, kw_only=True, repr=False)
    """Where the weights were written, if they were."""

    @property
    def required_bytes(self) -> int:
        """What a capacity must hold."""
        return int(self.report["required_bytes"])

    @property
    def tensor_arena_bytes(self) -> int | None:
        """All that TFLite Micro needs for the files as they are; else None."""
        size: int | None = self.report["tensor_arena_bytes"]
        return size

    def __str__(self) -> str:
        return self._text

    def html(self) -> str:
        """The page of `memplan inspect --html`."""
        with tempfile.TemporaryDirectory() as folder:
            # The page takes its title from the file.
            plan, page = Path(folder, "plan", self.name), Path(folder, "page")
            plan.parent.mkdir(parents=True)
            plan.write_bytes(self.data)
            execute(["inspect", str(plan), "--html", str(page)])
            return page.read_text(encoding="utf-8")

    def _repr_html_(self) -> str:
        try:
            page = html.escape(self.html())
        except BadInputError as too_large:
            return f"<pre>{html.escape(f'{self}{too_large}')}</pre>"
        return (
            f'<iframe srcdoc="{page}" sandbox="allow-scripts" title="memplan" '
            'style="width: 100%; height: 720px; border: 0"></iframe>'
        )


def plan_files(
    paths: list[str],
    name: str,
    options: Mapping[str, Option],
    folder: str,
    aliases: Mapping[str, str],
) -> Plan:
    output = options.get("output") or os.path.join(folder, "plan")
    if not isinstance(output, str | os.PathLike):
        raise TypeError("`output` must be a path")
    # The result is read back from it.
    if os.path.exists(output) and not os.path.isfile(output):
        raise BadInputError(f"{output}: `output` must be a regular file")
    # So that no path can pass for a flag.
    paths = [f"./{path}" if path.startswith("-") else path for path in paths]
    arguments = ["plan", *paths, *flags({**options, "output": output})]
    report, text = execute(arguments, aliases)
    if "help" in report:
        raise BadInputError(text)
    weights = options.get("weights_out")
    return Plan(
        name,
        report["arena_bytes"],
        report["lower_bound_bytes"],
        report["as_given_bytes"],
        report["weight_bytes"],
        report["state_bytes"],
        report["total_bytes"],
        report["optimal"],
        report,
        Path(output).read_bytes(),
        text,
        weights_out=(
            Path(weights).absolute() if isinstance(weights, str | os.PathLike) else None
        ),
    )


def _save(program: object, path: str) -> None:
    if not hasattr(program, "graph_signature"):
        raise TypeError(
            f"cannot plan a {type(program).__name__}: give a path, or the result "
            "of torch.export.export"
        )
    import torch  # type: ignore[import-not-found]

    torch.export.save(program, path)


def plan(model: Model | Sequence[Model], /, **options: Option) -> Plan:
    """Plans a model, one for each rank, or `.tflite` files that share an arena.

    A string that is no path may name a model on the Hugging Face Hub.
    The options are the flags of `memplan plan`, such as `arena_budget="256MiB"`,
    `dim={"x.0": 8}`, `output=path` and `weights_out=path`.
    """
    several = isinstance(model, Sequence) and not isinstance(model, str | bytes)
    models: Sequence[object] = model if several else [model]  # type: ignore[assignment]
    paths: list[str] = []
    aliases: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        for rank, each in enumerate(models):
            if isinstance(each, str) and _hub.is_name(each):
                weights = any(map(options.get, _hub.WEIGHT_OPTIONS))
                paths.append(_hub.fetch(each, weights=weights))
                aliases[paths[-1]] = each
                continue
            if isinstance(each, str | os.PathLike):
                paths.append(os.fspath(each))
                continue
            paths.append(os.path.join(folder, f"rank{rank}.pt2"))
            aliases[paths[-1]] = f"program {rank}" if several else "program"
            _save(each, paths[-1])
        if not paths:
            raise BadInputError("there is no model to plan")
        name = aliases.get(paths[0]) or Path(os.path.abspath(paths[0])).name
        return plan_files(paths, name, options, folder, aliases)
