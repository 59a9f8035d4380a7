"""Wall time and peak memory of a command, on Linux.

A process starts with its parent's peak RSS on its record, and the benchmark may
hold a million buffers. So this file runs as a small process between the two.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

MAX_RUNS = 3
REPEAT_BELOW_SECONDS = 2.0


class Finished(NamedTuple):
    status: int | None  # None if it was killed at the timeout.
    seconds: float
    peak_rss_bytes: int
    stdout: str
    stderr: str


def wants_another_run(seconds: Sequence[float]) -> bool:
    """The rule for every solver: short runs are noisy, and long ones costly."""
    return not seconds or (
        len(seconds) < MAX_RUNS and seconds[0] < REPEAT_BELOW_SECONDS
    )


def run(command: Sequence[str], timeout_seconds: float) -> Finished:
    done = subprocess.run(
        [sys.executable, "-S", __file__, str(timeout_seconds), *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode != 0:  # The command could not be started.
        return Finished(127, 0.0, 0, done.stdout, done.stderr)
    stdout, _, figures = done.stdout.rpartition("\n")
    status, seconds, peak_rss_bytes = json.loads(figures)
    return Finished(status, seconds, peak_rss_bytes, stdout, done.stderr)


def main() -> None:
    timeout_seconds, command = float(sys.argv[1]), sys.argv[2:]
    start = time.perf_counter()
    pid = os.posix_spawn(command[0], command, os.environ)
    exited = False
    try:
        exited = bool(select.select([os.pidfd_open(pid)], [], [], timeout_seconds)[0])
        seconds = time.perf_counter() - start if exited else timeout_seconds
    finally:
        if not exited:
            os.kill(pid, signal.SIGKILL)
    _, wait_status, usage = os.wait4(pid, 0)
    status = os.waitstatus_to_exitcode(wait_status) if exited else None
    sys.stdout.write("\n" + json.dumps([status, seconds, 1024 * usage.ru_maxrss]))


if __name__ == "__main__":
    main()
