"""Bad pointers"""

import re

from safe_torch.base import patterns, windows
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.families.blame import package_bug
from safe_torch.diagnosis.rules import Rank, Verdict, rule

_BUS_ADRALN = 1
# x86 refuses these at an address that is not a multiple of their width, and then gives no address, as for a wild one.
_NEEDS_ALIGNMENT = re.compile(
    r"(66)?(4.)?0f(28|29|2b|5[1-9c-f]|c2|c6|1[45])"  # SSE: movaps, movntps and packed arithmetic
    r"|66(4.)?0f(6[0-9a-df]|7[04-6f]|d[1-58-9a-f]|e.|f[1-68-9a-e]|38(0.|1.|2[89b]|3[7-9a-f]|40))"  # movdqa etc.
    r"|(c5..|c4.1..|62.[159d]....)(28|29|2b|e7)"  # AVX: only the moves that say so
    r"|(c5.[159d]|c4.1.[159d]|62.[159d].[5d]..)(6f|7f)"  # vmovdqa
)


def _advice(clues: Clues) -> str:
    if not clues.owner and clues.uses_ctypes:
        return "Check the addresses passed through ctypes, and declare `argtypes` and `restype` for pointers."
    return f"Check for empty, closed or freed arguments. If they are valid, {clues.last_resort}"


@rule("misaligned-data")
def misaligned_data(clues: Clues) -> Verdict | None:
    """The system reports a misaligned access, or x86 refuses an instruction that needs aligned data."""
    fault, message, value = clues.fault, clues.said(patterns.MISALIGNED), clues.with_trait("misaligned")
    if fault.access == "execute":  # on Arm, a jump to an odd address
        return None
    if (clues.died_of("SIGBUS") and fault.code == _BUS_ADRALN) or clues.incident.windows_status == windows.MISALIGNMENT:
        evidence = "the signal's code says so"
    elif message and clues.died_of("SIGBUS", "SIGSEGV", "SIGABRT"):
        evidence = message[0]
    elif clues.died_of("SIGSEGV") and fault.region == "wild" and _NEEDS_ALIGNMENT.match(fault.instruction):
        evidence = f"the processor refused an instruction that needs aligned data ({fault.instruction[:10]})"
    elif value and clues.died_of("SIGSEGV", "SIGBUS") and fault.region in ("wild", ""):
        evidence = f"{value.name} starts at an address that is not a multiple of its elements' size"
    else:
        return None
    is_stated = message or clues.incident.windows_status or (fault.code == _BUS_ADRALN and clues.died_of("SIGBUS"))
    return Verdict(
        "certain" if is_stated else "likely",
        f"{f'`{value.name}`' if value else 'The data'} is misaligned: its address does not suit the instruction. "
        "That happens to arrays that are views of a file or of bytes, at an odd offset.",
        "Copy it into memory of its own first: `array.copy()`, or for a tensor `torch.from_numpy(t.numpy().copy())`, "
        "since `clone()` can crash on it too.",
        [evidence],
    )


@rule("null-pointer", rank=Rank.SYMPTOM)
def null_pointer(clues: Clues) -> Verdict | None:
    """A fault at or near address zero."""
    if not clues.died_of("SIGSEGV") or clues.fault.region != "null" or package_bug(clues):
        return None
    verb = {"read": "read through", "write": "wrote through", "execute": "called"}.get(clues.fault.access, "used")
    cause = f"Native code {verb} a null pointer. Why it was null is unknown."
    return Verdict("likely", cause, _advice(clues), [f"the address is {clues.fault.address or 0:#x}"])


@rule("wild-pointer", rank=Rank.SYMPTOM)
def wild_pointer(clues: Clues) -> Verdict | None:
    """A fault at an address where nothing is mapped or could be, or a jump to one that holds no code."""
    is_unmapped = clues.fault.region in ("wild", "unmapped")
    is_data = clues.fault.access == "execute" and clues.fault.permissions and "x" not in clues.fault.permissions
    if not clues.died_of("SIGSEGV", "SIGBUS") or not (is_unmapped or is_data) or package_bug(clues):
        return None
    cause = "Native code used an invalid address, perhaps from an index out of range or memory already freed or closed."
    return Verdict(
        "possible", cause, _advice(clues), [f"{'no code is' if is_data else 'nothing is mapped'} at the address"]
    )


@rule("write-to-constant", rank=Rank.SYMPTOM)
def write_to_constant(clues: Clues) -> Verdict | None:
    """A write to read-only memory that is not a mapped data file."""
    fault = clues.fault
    if not clues.bad_access or fault.access != "write" or not fault.permissions.startswith("r-"):
        return None
    cause = "Native code wrote to read-only memory: a constant, a protected buffer, or where a stray pointer led."
    advice = f"Pass a writable copy of any read-only buffer. Otherwise {clues.last_resort}"
    return Verdict("likely", cause, advice, [f"the memory is mapped {fault.permissions}"])
