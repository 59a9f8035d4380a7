"""Runs models with random weights in memplan and in PyTorch eager, side by side.

Needs PyTorch, transformers and torchvision. The MEMPLAN environment variable
names the program.
"""

import argparse
import dataclasses
import importlib
import json
import sys
import tempfile
from pathlib import Path

from harness import Bench


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["decoder", "exported"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, as a trial")
    parser.add_argument("--json", action="store_true", help="one object a line")
    options = parser.parse_args()

    status = 0
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.device, options.toy)
        for outcome in importlib.import_module(options.group).compare(bench):
            result = "passed" if outcome.passed else "FAILED"
            text = "\n  ".join([f"{outcome.name}: {result}", *outcome.lines])
            if options.json:
                text = "\n" + json.dumps(dataclasses.asdict(outcome))
            print(text, flush=True)
            status |= not outcome.passed
    return status


if __name__ == "__main__":
    sys.exit(main())
