"""Processor traps"""

import re

from safe_torch.base import frames, patterns
from safe_torch.diagnosis import recursion
from safe_torch.diagnosis.clues import Clues, change_version
from safe_torch.diagnosis.families.platforms import failing_cuda_library
from safe_torch.diagnosis.rules import DEATHS, Verdict, rule

_INTEGER_DIVISION_CODES = (None, 1, 2)  # not known, FPE_INTDIV, FPE_INTOVF
_DELIBERATE_TRAPS = ("0f0b", "0fb9", "670fb9")  # x86's ud2 and ud1
# The first byte of an x86 instruction names its encoding, and so the extension that it needs.
_EXTENSIONS = {"62": "AVX-512", "c4": "AVX, AVX2, FMA, BMI or a later extension", "c5": "AVX or a later extension"}
_WALKS_DATA = r"^(save(_\w+)?|batch_(list|dict)\w*|_?deepcopy\w*|encoder_\w+|scan_once\w*|\w+_repr|w_object)$"
_BIGGER_STACK = "run it in a thread started after `threading.stack_size(512 * 2**20)`."


@rule("stack-overflow", DEATHS)
def stack_overflow(clues: Clues) -> Verdict | None:
    """A fault in the stack's guard page, a long repetition of frames, or Rust's own report of an overflow."""
    message = clues.gave_up and clues.said(patterns.RUST_OVERFLOW)
    if not message and not clues.overflowed_stack:
        return None
    guard = clues.fault.region == "stack_guard"
    depth = sum(1 + frame.omitted for frame in clues.stack)
    cause, advice = _why_so_deep(clues)
    is_deep = depth >= 60
    return Verdict(
        "certain" if message or guard else "likely" if is_deep else "possible",
        f"Stack overflow: {cause}",
        advice,
        [message[0] if message else "the address is just past the stack" if guard else f"{depth} or more frames"],
    )


def _why_so_deep(clues: Clues) -> tuple[str, str]:
    """A bigger stack is advised only where the work is known to end."""
    turn = recursion.repeating(clues.stack)
    if any(recursion.DESTRUCTOR.search(frames.bare_name(frame)) for frame in turn):
        if clues.find("autograd", among=turn):
            return (
                "freeing a very long autograd graph took one level of recursion for each of its steps.",
                "Cut the graph: `detach()` what you carry from step to step, or work under `torch.no_grad()`.",
            )
        return (
            "freeing a very long chain of objects took one level of recursion for each link.",
            "Keep the chain shorter, or unlink it in a loop before you drop it.",
        )
    if clues.find(library="/_?(pickle|json|copy|marshal)[./]", among=turn) or clues.find(_WALKS_DATA, among=turn):
        return (
            "the recursion followed deeply nested data.",
            f"Flatten the data, and leave `sys.setrecursionlimit` low. If it must be that deep, {_BIGGER_STACK}",
        )
    if not turn and clues.native and len(clues.stack) > 1 and not clues.from_log:
        return (
            "no recursion is in sight, so a function's local data may be too large.",
            f"Pass less data, or {_BIGGER_STACK}",
        )
    name = next(
        (frames.bare_name(frame).partition("<")[0] for frame in turn if frame.function and not frame.plumbing), ""
    )
    what = f"the recursion through {name} went too deep" if name else "the recursion went too deep"
    cause = f"{what}. It may be endless, and then a bigger stack cannot help."
    if clues.package and not any(frame.python for frame in turn):
        return (
            cause,
            "Look for input that cannot be split: duplicate, constant, NaN or cyclic data. "
            f"{change_version(clues.package)}",
        )
    return (
        cause,
        "Look for a missing base case or a cycle. With `sys.setrecursionlimit` low, Python code raises an error.",
    )


@rule("integer-division")
def integer_division(clues: Clues) -> Verdict | None:
    """An arithmetic trap that is not known to come from floating point."""
    if not clues.died_of("SIGFPE") or clues.fault.code not in _INTEGER_DIVISION_CODES:
        return None
    library = failing_cuda_library(clues) or clues.package.partition(" ")[0]
    library = library or ("" if clues.stack else "the library that was running")
    return Verdict(
        "likely" if clues.fault.code is None else "certain",
        "An integer division trapped: the divisor was zero, or the smallest integer was divided by -1 (an overflow).",
        "Look for empty inputs, zero divisors, strides or groups of zero, and for `iinfo(dtype).min`, "
        "which NaT becomes." + (f" Otherwise, try another version of {library}." if library else ""),
        ["SIGFPE"],
    )


@rule("floating-point-trap")
def floating_point_trap(clues: Clues) -> Verdict | None:
    """An arithmetic trap whose code says floating point."""
    if not clues.died_of("SIGFPE") or clues.fault.code not in range(3, 8):
        return None
    return Verdict(
        "certain",
        "Floating-point traps are turned on, and an operation such as an overflow or a division by zero hit one.",
        "Check the inputs, or find what turned traps on: `feenableexcept`, or Fortran built with `-ffpe-trap`.",
        [f"SIGFPE with code {clues.fault.code}"],
    )


@rule("trap-instruction")
def trap_instruction(clues: Clues) -> Verdict | None:
    """An illegal instruction that is x86's deliberate trap."""
    if not clues.died_of("SIGILL") or not _instruction(clues).startswith(_DELIBERATE_TRAPS):
        return None
    return Verdict(
        "certain",
        "The code ran a trap instruction, which every CPU refuses. Compilers put one where a check fails "
        "or where the program should never arrive.",
        f"If it happens on import, check that the build suits this CPU. Otherwise {clues.last_resort}",
        [f"the instruction begins {_instruction(clues)[:6]}"],
    )


@rule("unsupported-instruction")
def unsupported_instruction(clues: Clues) -> Verdict | None:
    """Any other illegal instruction, or a library's own notice that the CPU lacks a feature."""
    message = clues.died_of("SIGILL", "SIGABRT") and clues.said(patterns.CPU_FEATURE)
    if not message and (not clues.died_of("SIGILL") or trap_instruction(clues)):
        return None
    x86 = not re.search("aarch64|arm64", " ".join([*clues.incident.versions.values(), *clues.incident.libraries]))
    extension = message[1] if message else _EXTENSIONS.get(_instruction(clues)[:2]) if x86 else None
    culprit = clues.package or clues.owner or "The code"
    advice = "Install a build for older CPUs, or build it on this machine. `lscpu` lists what this CPU supports."
    if clues.from_log and not clues.incident.windows_status:
        advice += " On Apple silicon, use an arm64 Python: an x86-64 one runs under Rosetta, which may lack AVX."
    return Verdict(
        "certain"
        if message
        else "likely"
        if extension or (clues.owner and not frames.in_runtime(clues.stack[0]))
        else "possible",
        f"{culprit} uses an instruction that this CPU lacks{f' ({extension})' if extension else ''}: "
        "it was built for another processor.",
        advice,
        [message[0] if message else f"SIGILL in {frames.describe(clues.stack[0])}" if clues.stack else "SIGILL"],
    )


def _instruction(clues: Clues) -> str:
    return clues.fault.instruction.replace(" ", "").lower()
