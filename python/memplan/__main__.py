"""The `memplan` command: becomes the program that the package holds."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("bin") / "memplan", ["memplan", *sys.argv[1:]])


if __name__ == "__main__":
    main()
