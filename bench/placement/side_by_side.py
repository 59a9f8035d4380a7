"""Places buffer lists with memplan and with other allocators, side by side.

Prints Markdown tables, and whether each target is met. A missed target is not a
failure; a solver that crashes or writes an invalid placement is.

Run it on Linux, with a Python that has `omnimalloc` and `executorch` from PyPI.
MiniMalloc takes part when given the path of its binary.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import sections
from lists import read_list
from python_peers import PACKAGES
from solvers import MEMPLAN, MINIMALLOC, PEERS, Solvers
from targets import SCALE_FIRST_BUFFERS, SCALE_LAST_BUFFERS, VERDICTS, judge

ROOT = Path(__file__).resolve().parents[2]
SECTIONS = ("default", "hard", "scale")


def program(text: str) -> Path:
    path = Path(text).resolve()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path


def duration(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text} must be above 0 and at most 1e6")
    return float(text)


def count(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text} must be above 0")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help="of CSV lists; `scale` needs none")
    add("--memplan", type=program, default=str(ROOT / "build" / "bin" / "memplan"))
    add("--minimalloc", type=program, help="its binary")
    add("--section", action="append", choices=SECTIONS, help="default: all")
    add("--without", action="append", choices=PEERS, default=[], help="a peer")
    add("--list", action="append", metavar="NAME", help="default: all")
    add(
        "--buffers",
        type=count,
        action="append",
        help="of a generated list; default: 100000, 300000 and 1000000",
    )
    add("--seed", type=int, default=1, help="of shuffled and generated lists")
    for flag, default, meaning in [
        ("--timeout", 300, "for a process that is given no capacity"),
        ("--fit-timeout", 30, "for MiniMalloc or memplan to fit a capacity"),
        ("--supermalloc-seconds", 10, "for supermalloc to search"),
    ]:
        text = f"{meaning}; default: {default}"
        add(flag, type=duration, default=default, metavar="SECONDS", help=text)
    add("--json", type=Path, metavar="FILE", help="also write every figure there")
    return parser


def read_lists(folder: Path | None, names: list[str] | None) -> sections.Lists:
    if folder is None:
        raise ValueError("give the folder of lists, or only --section scale")
    paths = {path.stem: path for path in sorted(folder.glob("*.csv"))}
    if not paths:
        raise ValueError(f"{folder} has no CSV files")
    for name in names or ():
        if name not in paths:
            raise ValueError(f"{folder} has no {name}.csv")
    return {name: read_list(paths[name]) for name in names or paths}


def find_versions(solvers: Solvers) -> dict[str, str]:
    banner = subprocess.run(
        [solvers.memplan_path, "--version"], capture_output=True, text=True, check=False
    ).stdout.split()
    if len(banner) < 2 or banner[0] != MEMPLAN:
        raise ValueError(f"{solvers.memplan_path} is not memplan")
    versions = {MEMPLAN: banner[1]}
    for peer in filter(PACKAGES.__contains__, solvers.peers):
        package = PACKAGES[peer]
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError as error:
            raise ValueError(f"install {package}, or pass --without {peer}") from error
    return versions


def show(blocks: Iterable[str]) -> None:
    for block in blocks:
        print(block, end="\n\n", flush=True)


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    chosen = set(options.section or SECTIONS)
    absent = options.without + [MINIMALLOC] * (options.minimalloc is None)
    if chosen == {"scale"}:
        absent += [peer for peer in PEERS if peer != "omni"]
    solvers = Solvers(
        memplan_path=options.memplan,
        minimalloc_path=options.minimalloc,
        peers=[peer for peer in PEERS if peer not in absent],
        timeout_seconds=options.timeout,
        fit_timeout_seconds=options.fit_timeout,
        supermalloc_seconds=options.supermalloc_seconds,
    )
    try:
        lists = {} if chosen == {"scale"} else read_lists(options.folder, options.list)
        versions = find_versions(solvers)
        if options.json:
            options.json.touch()  # A bad path should not cost a whole run.
    except (OSError, ValueError) as error:
        parser.error(str(error))

    show(sections.preamble(versions, solvers, options.seed))
    measured = sections.Measurements()
    if "default" in chosen:
        show(sections.default_section(solvers, lists, measured.default))
    if "hard" in chosen:
        show(sections.hard_section(solvers, lists, options.seed, measured.hard))
    if "scale" in chosen:
        counts = options.buffers or [SCALE_FIRST_BUFFERS, 300_000, SCALE_LAST_BUFFERS]
        show(sections.scale_section(solvers, counts, options.seed, measured.scale))

    faults = list(measured.faults())
    if faults:
        show(["## Faults", "\n".join(f"- {fault}" for fault in faults)])
    show(["## Targets"])
    verdicts = []
    for target, (met, figure) in judge(measured, options.list is None).items():
        print(f"- {target}: {VERDICTS[met]} ({figure})")
        verdicts.append({"target": target, "met": met, "figure": figure})
    if options.json:
        document = {"versions": versions, "seed": options.seed, **asdict(measured)}
        document["targets"] = verdicts
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
