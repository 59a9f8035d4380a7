"""What each kernel takes of flash and of the stack, read from its machine code."""

import functools
import re
import struct
from pathlib import Path

from probe import LIBRARIES, LINK, ROOT, call, sizes

# Any firmware with a general kernel has what this one links.
GENERAL = "convert"
BRANCH = re.compile(r"b(l|[a-z]{2})?(\.[nw])?")
ROWS = re.findall(
    r"ROW\(\w+, (\w+), (true|false), (\d+), (\d+), (\d+)\)",
    (ROOT / "runtime" / "reference" / "routines.h").read_text(),
)


def stated() -> dict[str, tuple[int, ...]]:
    """The flash, the stack and the statics in each row of the kernels' table."""
    return {name: tuple(map(int, figures)) for name, _, *figures in ROWS}


def link(folder: Path, *symbols: str) -> int:
    """The flash of these, with all that they need."""
    roots = [f"-u{symbol}" for symbol in symbols]
    script = f"-T{ROOT / 'examples' / 'cortex_m4' / 'board.ld'}"
    call(folder, *LINK, script, f"-e{symbols[0]}", *roots, "-opart", *LIBRARIES)
    return sizes(folder, "part")[0]


def pushed(mnemonic: str, operands: str) -> int:
    """By how much an instruction lowers the stack pointer."""
    if mnemonic.startswith("vpush"):
        first, *last = map(int, re.findall(r"\d+", operands))
        return (max([first, *last]) - first + 1) * (8 if "d" in operands else 4)
    if mnemonic.startswith("push") or f"{mnemonic} {operands[:3]}" == "stmdb sp!":
        return 4 * operands[operands.index("{") :].count(",") + 4
    if mnemonic.startswith("sub") and operands.startswith("sp,"):
        return int(operands.split("#")[1].split()[0])
    lowered = re.search(r"\[sp, #-(\d+)\]!", operands)
    return int(lowered[1]) if lowered else 0


def deepest_stack(folder: Path, symbol: str) -> int:
    """A bound for the functions that `symbol` points to. It takes each to push all
    that it ever does, and an indirect call to reach any whose address is stored."""
    link(folder, symbol)
    call(folder, "arm-none-eabi-objcopy", "-Obinary", "-j.text", "part", "part.bin")
    image = (folder / "part.bin").read_bytes()
    words = {word for (word,) in struct.iter_unpack("<I", image[: len(image) & ~3])}
    listing = call(folder, "arm-none-eabi-objdump", "-d", "--no-show-raw-insn", "part")
    frames: dict[str, int] = {}
    callees: dict[str, set[str]] = {}
    stored, indirect = set(), set()
    for address, name, body in re.findall(
        r"^(\w+) <(.*)>:\n((?:.+\n)*)", listing, re.M
    ):
        code = re.findall(r"^ *\w+:\t(\S+)\t(.*)", body, re.M)
        frames[name] = sum(pushed(*instruction) for instruction in code)
        targets = (operands for kind, operands in code if BRANCH.fullmatch(kind))
        callees[name] = set(re.findall(r"<([^+>]+)", " ".join(targets)))
        if int(address, 16) + 1 in words:
            stored.add(name)
        if any(kind in ("blx", "bx") and to != "lr" for kind, to in code):
            indirect.add(name)
    called = {callee for name in frames for callee in callees[name] - {name}}
    # No kernel is recursive.
    path: set[str] = set()

    @functools.cache
    def depth(name: str) -> int:
        path.add(name)
        reached = callees[name] | (stored if name in indirect else set())
        below = max(map(depth, sorted(reached - path)), default=0)
        path.remove(name)
        return frames[name] + below

    def from_the_top(name: str) -> int:
        depth.cache_clear()
        return depth(name)

    return max(map(from_the_top, sorted(stored - called) or sorted(stored)))


def measured(folder: Path) -> dict[str, tuple[int, ...]]:
    """As `stated`. A general kernel's flash is beyond that of GENERAL."""
    core = "memplan_start_firmware"
    bases = {"false": [core], "true": [core, f"memplan_routine_{GENERAL}"]}
    base_bytes = {general: link(folder, *base) for general, base in bases.items()}
    rows: dict[str, tuple[int, ...]] = {}
    for name, general, *_ in ROWS:
        symbol = f"memplan_routine_{name}"
        flash = link(folder, *bases[general], symbol) - base_bytes[general]
        statics = sizes(folder, "part")[1]
        rows[name] = (flash, deepest_stack(folder, symbol), statics)
    return rows
