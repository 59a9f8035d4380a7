"""Runs clang-tidy in parallel, skipping files that have passed as they are now.

Run from the root of the checkout. A pass is remembered under a hash of the tool,
its configuration, the compile command and every file that the compiler would
read. The checkout's own path is left out, so clones share the results.
"""

import argparse
import functools
import hashlib
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path.cwd()
EXTRA_FLAGS = [
    # The compile commands are GCC's.
    "-Wno-unknown-warning-option",
    # GCC 12's std::stable_sort calls a function that its own headers deprecate.
    "-Wno-deprecated-declarations",
    # Clang cannot parse LLVM 14's JSON.h as C++20. With LLVM 14 in the build,
    # this also holds the code to the API that both versions have.
    "-isystem/usr/lib/llvm-19/include",
]
# Gets a compile command for each source, as editors also want.
DATABASE = Path("build/sources")
# Only the wheel's build compiles the Python extension.
WHEEL_DATABASE = Path("build-wheel/compile_commands.json")
# This version skips the libraries' headers, which halves its time.
TIDY = ["clang-tidy-22", f"-p={DATABASE}", "--quiet"]
TIDY += [f"--extra-arg-before={flag}" for flag in EXTRA_FLAGS]

# An entry of compile_commands.json.
Command = dict[str, str]


def run(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        arguments, capture_output=True, text=True, errors="replace", check=False
    )


@functools.cache
def tool_version() -> str:
    lines = run(*TIDY, "--version").stdout.splitlines()
    # The other lines describe the host's processor.
    return "".join(line for line in lines if "version" in line)


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def with_extra_flags(command: Command) -> Command:
    compiler, *flags = shlex.split(command["command"])
    return command | {"command": shlex.join([compiler, *EXTRA_FLAGS, *flags])}


def files_read(commands: list[Command]) -> set[Path] | None:
    """The source and all that it includes; None if it does not preprocess."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as database:
        json.dump([with_extra_flags(command) for command in commands], database)
        database.flush()
        scan = run(
            "clang-scan-deps-22",
            f"--compilation-database={database.name}",
            "--format=experimental-full",
        )
    if scan.returncode != 0:
        print(f"{commands[0]['file']}: not cached: {scan.stderr}", flush=True)
        return None
    return {
        Path(name)
        for unit in json.loads(scan.stdout)["translation-units"]
        for command in unit["commands"]
        for name in command["file-deps"]
    }


def cache_key(commands: list[Command]) -> str | None:
    files = files_read(commands)
    if not files:
        return None
    # Naming rules come from the configuration nearest to each header.
    folders = {folder for file in files for folder in file.parents}
    configs = (f / ".clang-tidy" for f in folders if f.is_relative_to(ROOT))
    files.update(config for config in configs if config.exists())
    facts = [tool_version(), *TIDY, *(command["command"] for command in commands)]
    facts += [f"{file} {digest(file)}" for file in files]
    portable = sorted(fact.replace(f"{ROOT}", "<root>") for fact in facts)
    return hashlib.sha256("\n".join(portable).encode()).hexdigest()


def flags_of(commands: list[Command]) -> tuple[str, ...]:
    """What sources must share to be checked together."""
    return tuple(
        f"{Path(command['file']).parent} {command['command'].rpartition(' -c ')[0]}"
        for command in commands
    )


def check(batch: list[Path]) -> list[Path]:
    """Returns the sources that fail, and prints their findings.

    Nearly all of clang-tidy's time goes to the libraries' headers, so a batch is
    read as one unit. File-local names may then clash, so only a source that is
    checked alone can fail.
    """
    first, *others = batch
    includes = [f"--extra-arg=-include{source}" for source in others]
    result = run(*TIDY, *includes, str(first))
    if result.returncode == 0:
        return []
    if not others:
        print(result.stdout + result.stderr, end="", flush=True)
        return batch
    errors = "".join(line for line in result.stdout.splitlines() if ": error: " in line)
    named = [source for source in batch if f"{source}:" in errors]
    if len(named) in (0, len(batch)):
        named = batch[::2]
    return check([source for source in batch if source not in named]) + check(named)


def commands_by_source(database: Path) -> dict[Path, list[Command]]:
    """A unit that CMake made of several sources stands for each of them."""
    commands: dict[Path, list[Command]] = {}
    for command in json.loads(database.read_text()):
        unit = command["file"]
        sources = [unit]
        if Path(unit).parent.name == "Unity":
            sources = re.findall(r'#include "(.*)"', Path(unit).read_text())
        for source in sources:
            flags = command["command"].partition(" -o ")[0]
            # Clang refuses this option of GCC's.
            flags = flags.replace(" -mstringop-strategy=libcall", "")
            line = f"{flags} -c {shlex.quote(source)}"
            commands.setdefault(Path(source).resolve(), []).append(
                {"directory": command["directory"], "command": line, "file": source}
            )
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("sources", type=Path, nargs="+")
    options = parser.parse_args()

    database = ROOT / "build" / "compile_commands.json"
    if not database.exists():
        sys.exit(f"{database} is missing; run scripts/build first")
    commands = commands_by_source(database)
    if WHEEL_DATABASE.exists():
        commands = commands_by_source(WHEEL_DATABASE) | commands
    DATABASE.mkdir(exist_ok=True)
    listed = [command for group in commands.values() for command in group]
    (DATABASE / database.name).write_text(json.dumps(listed))
    options.cache.mkdir(parents=True, exist_ok=True)

    sources = [source.resolve() for source in options.sources]
    failed = [source for source in sources if source not in commands]
    for source in failed:
        print(f"{source}: no target builds it; add it to one", flush=True)
    built = [source for source in sources if source in commands]

    with ThreadPoolExecutor(options.jobs) as pool:
        found = pool.map(cache_key, (commands[source] for source in built))
        keys = dict(zip(built, found, strict=True))
        batches: dict[tuple[str, ...], list[Path]] = {}
        for source, key in keys.items():
            if not key or not (options.cache / key).exists():
                batches.setdefault(flags_of(commands[source]), []).append(source)

        def check_and_remember(batch: list[Path]) -> None:
            failures = check(batch)
            failed.extend(failures)
            for source in batch:
                if source not in failures and (key := keys[source]):
                    (options.cache / key).touch()

        work = sorted(batches.values(), key=len, reverse=True)
        list(pool.map(check_and_remember, work))
    checked = sum(map(len, work))
    print(f"{len(built) - checked} cached, {checked} checked, {len(failed)} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
