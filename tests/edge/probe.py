"""Builds a model into probe.c, runs it under QEMU, and measures what it takes.

It uses the program in build/, or MEMPLAN, and what scripts/edge has installed.
"""

import json
import os
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MEMPLAN = os.environ.get("MEMPLAN", ROOT / "build" / "bin" / "memplan")
PREFIX = ROOT / "build-edge" / "prefix"
BOARD = ROOT / "examples" / "cortex_m4"
PROCESSOR = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
LINK = ["arm-none-eabi-g++", *PROCESSOR, "-nostartfiles", "-Wl,--gc-sections"]
LIBRARIES = [f"-L{PREFIX / 'lib'}", "-lmemplan_reference", "-lmemplan_core"]
QEMU = "qemu-system-arm -machine mps2-an386 -nographic -semihosting -kernel firmware"
# With -icount shift=0 an instruction takes 1 ns, and the board's clock has 25 MHz.
INSTRUCTIONS_A_TICK = 40


@dataclass
class Measured:
    report: dict[str, int]
    output: bytes
    flash_bytes: int
    # With the stack.
    ram_bytes: int
    stack_bytes: int
    instructions: int


def call(folder: Path, *words: str | Path, status: int = 0) -> str:
    done = subprocess.run(
        words,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    if done.returncode != status:
        raise AssertionError(f"{words[0]}: {done.stdout}{done.stderr}")
    return done.stdout if status == 0 else done.stdout + done.stderr


def sizes(folder: Path, *files: str) -> tuple[int, int]:
    """Their flash, and their RAM without the board's stack."""
    flash = ram = 0
    for line in call(folder, "arm-none-eabi-size", "-A", *files).splitlines():
        name, *numbers = line.split() or [""]
        if name.startswith((".text", ".rodata", ".data", ".vectors", ".ARM.ex")):
            flash += int(numbers[0])
        if name.startswith((".data", ".bss")):
            ram += int(numbers[0])
    return flash, ram


def measure(folder: Path, model: Path, inputs: bytes, *flags: str) -> Measured:
    plan = (MEMPLAN, "plan", model, "--json", "--firmware", "model.c", *flags)
    report = json.loads(call(folder, *plan))
    sources = ("model.c", BOARD / "board.c", Path(__file__).with_name("probe.c"))
    options = ("-c", "-Os", "-I.", f"-I{BOARD}", f"-I{PREFIX / 'include'}")
    call(folder, "arm-none-eabi-gcc", *PROCESSOR, *options, *sources)
    objects = ("model.o", "board.o", "probe.o", *LIBRARIES)
    call(folder, *LINK, f"-T{BOARD / 'board.ld'}", "-ofirmware", *objects)
    (folder / "input.raw").write_bytes(inputs)
    call(folder, *QEMU.split(), "-icount", "shift=0")
    stack, ticks = struct.unpack("<2I", (folder / "measured.raw").read_bytes())
    flash, ram = sizes(folder, "firmware")
    own_flash, own_ram = sizes(folder, "board.o", "probe.o")
    return Measured(
        report,
        (folder / "output.raw").read_bytes(),
        flash - own_flash,
        ram - own_ram + stack,
        stack,
        ticks * INSTRUCTIONS_A_TICK,
    )
