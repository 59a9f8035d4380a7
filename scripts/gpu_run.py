#!/usr/bin/env python3
"""Checks memplan's CUDA backend on this machine's GPU, and prints one table.

Exits with 1 if a step fails, if there is no GPU, or if a step that was asked
for by name cannot run. The benchmarks need a Python with PyTorch, transformers
and torchvision. scripts/gpu-bundle installs this file as the bundle's `run`.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent
MEMPLAN = ROOT / "bin" / "memplan"
TOOLKIT = Path("/usr/local/cuda")
PASSED, FAILED, NOT_RUN = "passed", "FAILED", "NOT RUN"
NO_DEVICE_STATUS = 3
NCCL_PROBE = """
from ctypes import CDLL, byref, c_int
CDLL("lib/libmemplan_mpi.so"), CDLL("lib/libmemplan_nccl.so")
version, gpus, driver = c_int(), c_int(), CDLL("libcuda.so.1")
CDLL("libnccl.so.2").ncclGetVersion(byref(version))
driver.cuInit(0), driver.cuDeviceGetCount(byref(gpus))
print(version.value, gpus.value)
"""
SHARDS = min(8, os.cpu_count() or 1)

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Row:
    name: str
    result: str
    lines: list[str]


@dataclass(frozen=True)
class Exit:
    # None if it ran out of time.
    status: int | None
    output: str

    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:200]


def end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@dataclass(frozen=True)
class Job:
    """A step's name, the log that all steps share, and when its time is up."""

    name: str
    log: Path
    deadline: float

    def run(self, commands: Sequence[Command], cwd: Path = ROOT) -> list[Exit]:
        """Runs the commands at once, and ends those that pass the deadline.

        Their output is added to the log.
        """
        with contextlib.ExitStack() as stack:
            started = []
            for command in commands:
                out = stack.enter_context(tempfile.TemporaryFile())
                process = subprocess.Popen(
                    command, cwd=cwd, stdout=out, stderr=out, start_new_session=True
                )
                stack.callback(end, process)
                started.append((process, out))
            for process, _ in started:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, self.deadline - time.monotonic()))
            exits = []
            for process, out in started:
                status = process.poll()
                end(process)
                out.seek(0)
                exits.append(Exit(status, out.read().decode(errors="replace")))
        with self.log.open("a") as file:
            for command, done in zip(commands, exits, strict=True):
                file.write(f"=== {self.name}: {shlex.join(map(str, command))}\n")
                file.write(f"{done.output}=== exit status {done.status}\n")
        return exits

    def failure(self, exits: Sequence[Exit], lines: Sequence[str] = ()) -> Row | None:
        bad = [done for done in exits if done.status != 0]
        if not bad:
            return None
        done = next((done for done in bad if done.status is not None), bad[0])
        print(f"--- the end of {self.name}\n{done.output[-1500:]}", file=sys.stderr)
        why = f"exited with {done.status}: {done.last_line()}"
        if done.status is None:
            why = "out of time; raise --seconds"
        return Row(self.name, FAILED, [*lines, why, f"see {self.log}"])

    def not_run(self, why: str) -> list[Row]:
        return [Row(self.name, NOT_RUN, [why])]


def prepare_environment() -> None:
    """PyTorch's copies of NVIDIA's libraries go first, so both sides use the same."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    folders = [path for root in roots for path in sorted(Path(root).glob("*/lib"))]
    paths = [*map(str, folders), str(TOOLKIT / "lib64")]
    paths += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    os.environ.update(LD_LIBRARY_PATH=":".join(paths), MEMPLAN=str(MEMPLAN))
    os.environ.pop("MEMPLAN_MODULE_DIR", None)


def find_device(job: Job) -> Row:
    """Profiles the smallest of models, which shows what a context takes."""
    model = ROOT / "tests" / "fixtures" / "pt2" / "no_inputs" / "model.pt2"
    with tempfile.TemporaryDirectory() as folder:
        files = ["-o", "plan", "--weights-out", "weights"]
        exits = job.run([[MEMPLAN, "plan", model, *files]], Path(folder))
        if failure := job.failure(exits):
            return failure
        flags = ["--weights", "weights", "--device", "cuda", "--json"]
        (done,) = job.run([[MEMPLAN, "profile", "plan", *flags]], Path(folder))
    with contextlib.suppress(ValueError, KeyError):
        report, _ = json.JSONDecoder().raw_decode(done.output, done.output.index("{"))
        if done.status == 0:
            device = report["device"]
            used = f"{device['context_bytes'] / 2**20:,.0f} MiB in use before loading"
            return Row(job.name, PASSED, [f"{device['name']}; {used}"])
        if done.status == NO_DEVICE_STATUS:
            return Row(job.name, NOT_RUN, [report["error"]])
    return job.failure([done]) or Row(job.name, FAILED, [f"no report in {job.log}"])


def conformance_commands(wrapper: Command = ()) -> list[Command]:
    program: Command = [ROOT / "bin" / "conformance_test", "--gtest_filter=*/cuda"]
    shards = f"GTEST_TOTAL_SHARDS={SHARDS}"
    return [
        ["env", shards, f"GTEST_SHARD_INDEX={i}", *wrapper, *program]
        for i in range(SHARDS)
    ]


def backend_command(wrapper: Command = ()) -> Command:
    return [*wrapper, ROOT / "bin" / "cuda_test", "--gtest_filter=*/cuda"]


def summarise_gtest(job: Job, exits: Sequence[Exit]) -> list[Row]:
    output = "\n".join(done.output for done in exits)

    def tests(result: str) -> list[str]:
        return re.findall(rf"\[ +{result} +\] ([\w./]+).* \(\d+ ms\)", output)

    passed, failed, skipped = tests("OK"), tests("FAILED"), tests("SKIPPED")
    lines = [f"{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped"]
    if failure := job.failure(exits, lines + failed[:8]):
        return [failure]
    reasons = sorted(set(re.findall(r": Skipped\n(.+)", output)))
    return [Row(job.name, PASSED if passed else NOT_RUN, lines + reasons)]


def command_test(job: Job, names: list[str], proves: str, gpus: int = 1) -> list[Row]:
    python = ["env", f"MEMPLAN_TEST_GPUS={gpus}", sys.executable, "-B"]
    exits = job.run(
        [[*python, "-m", "unittest", "-v", name] for name in names],
        ROOT / "tests" / "cli",
    )
    output = "".join(done.output for done in exits)
    failed = re.findall(r"^(?:FAIL|ERROR): .*", output, re.MULTILINE)
    if failure := job.failure(exits, failed[:8]):
        return [failure]
    if skipped := re.search(r"\.\.\. skipped (.+)", output):
        return job.not_run(skipped[1])
    return [Row(job.name, PASSED, [proves])]


def models(job: Job) -> list[Row]:
    proves = "small models, `generate` and `train` match the CPU"
    return command_test(job, ["test_cuda.GpuTest"], proves)


def threads(job: Job) -> list[Row]:
    name = "test_transports.GpuRanksTest.test_threads_share_a_gpu"
    return command_test(job, [name], "a tiny Llama's layouts on one GPU match the CPU")


def nccl(job: Job) -> list[Row]:
    if shutil.which("mpirun") is None:
        return job.not_run("there is no mpirun; install Open MPI 4")
    # In a process of its own, which starts with our LD_LIBRARY_PATH.
    (probe,) = job.run([[sys.executable, "-c", NCCL_PROBE]])
    if probe.status != 0:
        return job.not_run(probe.last_line())
    version, gpus = map(int, probe.last_line().split())
    tests = ["", "_replays_decoding", "_replays_training"]
    tests.append("_names_a_rank_that_stops_during_replays")
    names = [f"test_transports.GpuRanksTest.test_nccl{test}" for test in tests]
    proves = f"NCCL {version} on {gpus} GPU(s) matches the CPU, and names a lost rank"
    return command_test(job, names, proves, gpus)


def sanitize(job: Job) -> list[Row]:
    """Runs the test programs under the tool that the step is named for."""
    search = f"{os.environ.get('PATH', os.defpath)}:{TOOLKIT / 'bin'}"
    program = shutil.which("compute-sanitizer", path=search)
    if program is None:
        return job.not_run("compute-sanitizer is not installed")
    wrapper = [program, "--tool", job.name, "--error-exitcode", "1"]
    # The backend checks each call itself, and some tests make one fail.
    wrapper += ["--report-api-errors", "no"]
    if job.name == "racecheck":
        # NVIDIA's kernels are slow to check, and not ours to mend.
        wrapper += ["--kernel-name", "kns=memplan"]
    exits = job.run(conformance_commands(wrapper))
    if any("Device not supported" in done.output for done in exits):
        return job.not_run("compute-sanitizer says: Device not supported")
    # Alone, because it reads how much of the whole device is in use.
    return summarise_gtest(job, exits + job.run([backend_command(wrapper)]))


def benchmark(job: Job) -> list[Row]:
    """Runs the group of cases that the step is named for."""
    for package in "torch", "transformers", "torchvision":
        if importlib.util.find_spec(package) is None:
            return job.not_run(f"{sys.executable} has no {package}")
    script = [sys.executable, "-B", "bench/gpu/compare.py", job.name, "--json"]
    (done,) = job.run([script])
    rows = []
    for line in re.findall(r'^\{"name": .*\}$', done.output, re.MULTILINE):
        case = json.loads(line)
        result = PASSED if case["passed"] else FAILED
        rows.append(Row(case["name"], result, case["lines"]))
    if failure := job.failure([done]):
        rows.append(failure)
    return rows or job.not_run(f"it reported nothing; see {job.log}")


STEPS: dict[str, Callable[[Job], list[Row]]] = {
    "conformance": lambda job: summarise_gtest(job, job.run(conformance_commands())),
    "cuda_test": lambda job: summarise_gtest(job, job.run([backend_command()])),
    "models": models,
    "threads": threads,
    "nccl": nccl,
    "memcheck": sanitize,
    "racecheck": sanitize,
    "decoder": benchmark,
    "exported": benchmark,
}


def format_table(rows: Sequence[Row]) -> str:
    return "".join(
        f"{row.name:14}{row.result:9}" + f"\n{'':23}".join(row.lines) + "\n"
        for row in [Row("step", "result", ["details"]), *rows]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"default: {' '.join(STEPS)}")
    parser.add_argument("--seconds", type=int, default=480, help="for each step")
    parser.add_argument("--logs", type=Path, help="default: a new temporary folder")
    options = parser.parse_args()
    names: list[str] = options.steps or list(STEPS)
    if unknown := [name for name in names if name not in STEPS]:
        parser.error(f"no step is named {unknown[0]}; choose from {', '.join(STEPS)}")
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="memplan-gpu-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    log = logs / "gpu-bundle.log"

    prepare_environment()
    rows = [find_device(Job("device", log, time.monotonic() + options.seconds))]
    for name in names if rows[0].result == PASSED else []:
        start = time.monotonic()
        rows += STEPS[name](Job(name, log, start + options.seconds))
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    table = format_table(rows)
    with log.open("a") as file:
        file.write(table)
    print(f"{table}The log is {log}.")
    required = {"device", *options.steps}
    missing = any(row.result == NOT_RUN and row.name in required for row in rows)
    return int(missing or any(row.result == FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
