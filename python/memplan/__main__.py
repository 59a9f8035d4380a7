"""The `memplan` command: fetches Hub models, and becomes the package's program."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from memplan import _hub
from memplan._commands import BadInputError

_PROGRAM = Path(__file__).with_name("bin") / "memplan"
# The flag whose values are models, for each command that takes any; "" for none.
_MODEL_FLAGS = {"plan": "", "inspect": "", "check": "", "fit": "", "verify": "--model"}


def _switches(command: str) -> set[str]:
    """The flags that take no value, which in the help no hint follows."""
    done = subprocess.run(
        [_PROGRAM, command, "--help"], capture_output=True, text=True, check=False
    )
    return set(re.findall(r"^ +(--[\w-]+)(?=  |$)", done.stdout, re.MULTILINE))


def _with_folders(command: str, words: list[str]) -> list[str]:
    """Replaces each model that is a Hub name. Other flags' values stay as they are."""
    words = [
        part
        for word in words
        for part in (word.split("=", 1) if word.startswith("--model=") else [word])
    ]
    if not any(map(_hub.is_name, words)) or {"-h", "--help"} & set(words):
        return words
    given = {word.partition("=")[0].replace("-", "_") for word in words}
    weights = any(f"__{option}" in given for option in _hub.WEIGHT_OPTIONS)
    switches = _switches(command) | {"--"}
    result = []
    flag = ""
    for word in words:
        is_model = flag == _MODEL_FLAGS[command] and _hub.is_name(word)
        result.append(_hub.fetch(word, weights=weights) if is_model else word)
        if is_model:
            os.environ.setdefault("MEMPLAN_MODEL_NAME", word)
        has_value = "=" in word or (not word.startswith("--") and len(word) > 2)
        flag = "" if word[:1] != "-" or has_value or word in switches else word
    return result


def main() -> None:
    words = sys.argv[1:]
    try:
        if words and words[0] in _MODEL_FLAGS:
            words[1:] = _with_folders(words[0], words[1:])
    except (BadInputError, OSError) as error:
        bad_input = isinstance(error, BadInputError)
        print(f"memplan: {error}", file=sys.stderr)
        if "--json" in words:
            status = "bad_input" if bad_input else "environment_failure"
            report = {"error": str(error), "options": {}, "schema_version": 1}
            print(json.dumps(report | {"status": status}, indent=2))
        sys.exit(2 if bad_input else 3)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(_PROGRAM, ["memplan", *words])


if __name__ == "__main__":
    main()
