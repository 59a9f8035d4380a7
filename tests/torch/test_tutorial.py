"""Follows docs/tutorial.md, and holds the page to what the commands print."""

import os
import re
import subprocess
import sys
from pathlib import Path

from program import MEMPLAN, ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text()


def shell(command, folder):
    path = [Path(MEMPLAN).parent, Path(sys.executable).parent, os.environ["PATH"]]
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env={**os.environ, "PATH": os.pathsep.join(map(str, path))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def test_the_gate_names_the_changed_line_first(tmp_path):
    source = (ROOT / "examples" / "gate" / "model.py").read_text()
    model = tmp_path / "model.py"
    model.write_text(source)
    old, new = re.search(r"```diff\n-(.*)\n\+(.*)\n```", PAGE).groups()
    line = source.splitlines().index(old) + 1

    failures = []
    for kind, block in re.findall(r"```(console|diff)\n(.*?)```", PAGE, re.DOTALL):
        if kind == "diff":
            model.write_text(source.replace(old, new))
            continue
        for exchange in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, shown = exchange.partition("\n")
            done = shell(command, tmp_path)
            for excerpt in shown.split("...\n"):
                assert excerpt in done.stdout, command
            if done.returncode != 0:
                failures.append(done)

    (failure,) = failures
    assert failure.returncode == 1
    assert f"model.py:{line}" in "\n".join(failure.stdout.splitlines()[:4])
