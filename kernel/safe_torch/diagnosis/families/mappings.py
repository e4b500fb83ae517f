"""Mapped files"""

from safe_torch.base import frames, patterns
from safe_torch.base.incident import Fault
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.rules import DEATHS, Rank, Verdict, rule

_NEARLY_FULL = 1 << 20
_PERMISSION_DENIED = 2  # SEGV_ACCERR


def _past_the_end(fault: Fault) -> bool:
    return fault.file_offset is not None and fault.file_size is not None and fault.file_offset >= fault.file_size


def _is_full(fault: Fault) -> bool:
    return fault.filesystem_free is not None and fault.filesystem_free < _NEARLY_FULL


def _mapped_file_failed(clues: Clues) -> bool:
    return clues.died_of("SIGBUS") and clues.fault.region == "file"


@rule("read-only-mapping")
def read_only_mapping(clues: Clues) -> Verdict | None:
    """A write to a data file that is mapped without write permission."""
    fault = clues.fault
    if not clues.died_of("SIGSEGV") or fault.region != "file" or clues.is_library(fault.path):
        return None
    wrote = fault.access == "write" or (not fault.access and fault.code == _PERMISSION_DENIED)
    if not wrote or not fault.permissions.startswith("r-"):
        return None
    return Verdict(
        "certain" if fault.access else "likely",
        f"The code wrote to memory shared with {frames.file_name(fault.path)}, which is mapped read-only.",
        'Copy the data before changing it, or map it copy-on-write, as `np.load(path, mmap_mode="c")` does.',
        [f"{fault.path} is mapped {fault.permissions}"],
    )


@rule("read-only-array")
def read_only_array(clues: Clues) -> Verdict | None:
    """A fault at an unknown address, with a read-only array on the line or after torch's warning about one."""
    if not clues.died_of("SIGSEGV") or clues.fault.region:
        return None
    value = next((value for value in clues.incident.values if value.read_only), None)
    warning = clues.said(patterns.NOT_WRITABLE)
    if not value and not warning:
        return None
    return Verdict(
        "possible",
        "The code may have written to a read-only array, through a tensor that shares its memory.",
        "Copy the array before making a tensor of it: `torch.from_numpy(array.copy())`.",
        [f"{value.name} is read-only" if value else "torch warned of a buffer that is not writable"],
    )


@rule("truncated-mapping")
def truncated_mapping(clues: Clues) -> Verdict | None:
    """A bus error in a mapped file, at an offset past the file's present end."""
    fault = clues.fault
    if not _mapped_file_failed(clues) or not _past_the_end(fault):
        return None
    advice = (
        "What lay past its new end is lost: restore the file from a copy. To write over a file that is mapped, first "
        "load it whole (`mmap=False`, `.clone()`), or save under another name and rename that."
    )
    if clues.is_library(fault.path):
        advice = "Do not overwrite a library that is in use. If it stays short, reinstall its package."
    return Verdict(
        "certain",
        f"{frames.file_name(fault.path)} is shorter than its memory map, as when truncated or rewritten in use.",
        advice,
        [f"the access was at offset {fault.file_offset}, and the file has {fault.file_size} bytes"],
    )


@rule("shared-memory-full", DEATHS)
def shared_memory_full(clues: Clues) -> Verdict | None:
    """A bus error in a file of a full `/dev/shm`; or, with no address to check, one in NCCL, or torch's guess."""
    fault = clues.fault
    advice = "Use fewer DataLoader workers or smaller batches, or enlarge /dev/shm (in Docker, `--shm-size`)."
    if _mapped_file_failed(clues) and fault.path.startswith("/dev/shm/") and not _past_the_end(fault):
        if _is_full(fault):
            evidence = f"/dev/shm has {fault.filesystem_free} bytes free"
            return Verdict("certain", "Shared memory (/dev/shm) is full.", advice, [evidence])
        # The space may have come back since, as the dead process's files were removed.
        return Verdict("possible", "Shared memory (/dev/shm) may have run out.", advice, [f"it touched {fault.path}"])
    # torch prints this for every bus error in a worker, whatever the cause.
    guess = not fault.region and clues.died_of("SIGBUS") and clues.said(patterns.SHARED_MEMORY)
    # NCCL joins the ranks on one machine through files there.
    nccl = not fault.region and clues.died_of("SIGBUS") and clues.find("^nccl", among=clues.native[:8])
    cause = "Shared memory (/dev/shm) may have run out. A mapped file that was truncated gives the same error."
    if nccl:
        return Verdict("possible", cause, "Enlarge /dev/shm (in Docker, `--shm-size`).", ["a bus error inside NCCL"])
    return Verdict("possible", cause, advice, [guess[0]]) if guess else None


@rule("disk-full")
def disk_full(clues: Clues) -> Verdict | None:
    """A bus error on writing inside a mapped file whose file system is full."""
    fault = clues.fault
    if not _mapped_file_failed(clues) or fault.path.startswith("/dev/shm/") or _past_the_end(fault):
        return None
    if not _is_full(fault) or fault.access == "read":
        return None
    return Verdict(
        "likely",
        f"The file system that holds {frames.file_name(fault.path)} is full, so the mapped page had nowhere to go.",
        "Free some space there, or put the file on a larger disk.",
        [f"{fault.filesystem_free} bytes are free"],
    )


@rule("unreadable-mapping", rank=Rank.SYMPTOM)
def unreadable_mapping(clues: Clues) -> Verdict | None:
    """Any other bus error in a mapped file, or one whose address is not known."""
    if not clues.died_of("SIGBUS") or clues.fault.region not in ("", "file") or clues.overflowed_stack:
        return None
    name = frames.file_name(clues.fault.path) or "a mapped file"
    return Verdict(
        "possible",
        f"Part of {name} could not be reached: it may have been truncated, or its storage may be full or offline."
        + ("" if clues.fault.region else " On Arm, misaligned data gives the same error."),
        "Check that nothing rewrites the file while it is mapped, and check the free space on its disk. "
        "Workers and NCCL map files in /dev/shm, which Docker keeps small: raise `--shm-size`.",
        ["SIGBUS"],
    )


@rule("closed-mapping")
def closed_mapping(clues: Clues) -> Verdict | None:
    """A fault at an unmapped address while the failing line names a memory map."""
    if not clues.bad_access or clues.fault.region != "unmapped":
        return None
    maps = ("memmap", "mmap", "SharedMemory")
    value = next((value for value in clues.incident.values if value.type in maps and value.dtype != "object"), None)
    if not value:
        return None
    return Verdict(
        "possible",
        f"The memory map behind `{value.name}` may have been closed while an array still pointed into it.",
        "Copy what you need before closing the map, or drop every reference and let it close by itself.",
        [f"{value.name} is a {value.type}", "nothing is mapped at the address"],
    )


@rule("mapped-objects")
def mapped_objects(clues: Clues) -> Verdict | None:
    """A memory fault on a `memmap` of Python objects, or as NumPy fetches an element of an object array."""
    if not clues.died_of("SIGSEGV", "SIGBUS"):
        return None
    advice = "Map files with a numeric or fixed-width string dtype. Store objects with pickle."
    for value in clues.incident.values:
        if (value.type, value.dtype) == ("memmap", "object"):
            cause = f"`{value.name}` maps a file as Python objects, so its bytes are followed as pointers."
            return Verdict("likely", cause, advice, [f"{value.name} is a memmap of dtype object"])
    frame = clues.bad_access and clues.find("^OBJECT_(getitem|copyswap)", "numpy|_multiarray", clues.native[:3])
    if not frame:
        return None
    cause = "An object array holds an invalid pointer. It may have been made from raw bytes, as by `memmap`."
    return Verdict("possible", cause, advice, [f"it crashed in {frames.describe(frame)}"])
