"""Native backtraces with one frame to a line: glibc's, libraries' own, the JVM's, Windows' and GCC's."""

import re

from safe_torch.base.incident import Frame
from safe_torch.evidence.demangle import demangle

# glibc's `backtrace_symbols`, bare or after a "[bt] (N)" label, and its memory map.
_GLIBC_END = re.compile(r"(?:\+0x[0-9a-f]{1,16}\)|\+0\)|\(\)|[\w.]) ?\[0x([0-9a-f]{1,16})\]$")
_MAPPING = re.compile(
    r"[0-9a-f]{8,16}-[0-9a-f]{8,16} [r-][w-](?P<execute>[x-])[ps] (?:\S{1,20} ){2}\d{1,20} *(?P<path>.*)"
)


def read_glibc_frame(line: str) -> Frame | None:
    end = _GLIBC_END.search(line, max(0, len(line) - 48))
    if not end:
        return None
    place, bracket, symbol = line[: line.rindex("[")].rstrip().partition("(")
    if bracket and place.rstrip().endswith("[bt]"):
        place, bracket, symbol = symbol.partition("(")
    words = place.split()
    # With no symbol in brackets, only a path tells a frame from a sentence that ends with an address.
    if not words or place.endswith(" ") or not (bracket or "/" in words[-1]):
        return None
    name = symbol.removesuffix(")").rpartition("+")[0]
    return Frame(function=demangle(name), library=words[-1], address=int(end[1], 16))


def read_mapping(line: str) -> str | None:
    """For a line of a memory map: the path if it maps code from a file, else ""."""
    match = _MAPPING.search(line)
    if not match:
        return None
    return match["path"] if match["execute"] == "x" and match["path"].startswith("/") else ""


# What libraries' own signal handlers print.
_ADDRESS = r"0x(?P<address>[0-9a-f]{1,16})"
_HANDLER_FORMATS = (
    # torch's C++ exceptions.
    rf"frame #\d{{1,4}}: (?P<function>.{{1,2000}}) \+ (?:0x)?[0-9a-f]{{1,16}} "
    rf"\({_ADDRESS} in (?P<library>[^()]{{1,400}})\)$",
    # glog and Abseil, as in TensorFlow and Ray. Abseil adds the frame's size, or "(unknown)", before the name.
    rf"@ {{1,20}}{_ADDRESS} {{1,20}}(?:(?:\d{{1,12}}|\(unknown\)) {{1,20}})?(?P<function>.+)",
    # UCX, which MPI and NVIDIA's containers load.
    rf"\d{{1,3}} {_ADDRESS} (?P<function>.{{1,2000}})\(\)  \S{{0,400}}:\d{{1,9}}$",
)
_HANDLER_FRAMES = [re.compile(each) for each in _HANDLER_FORMATS]
_NAMELESS = ("<unknown function>", "(unknown)", "???")


def read_handler_frame(line: str) -> Frame | None:
    match = next(filter(None, (pattern.match(line) for pattern in _HANDLER_FRAMES)), None)
    if not match:
        return None
    name = "" if match["function"] in _NAMELESS else demangle(match["function"])
    return Frame(name, library=match.groupdict().get("library", ""), address=int(match["address"], 16))


# A JVM's fatal error report.
_JVM_FRAME = re.compile(
    r"(?:# )?[CV] {1,2}\[(?P<library>[^\]]{1,200})\+0x[0-9a-f]{1,16}\](?: {1,2}(?P<function>.{1,2000}))?$"
)

_JAVA_FRAME = re.compile(
    r"(?:# )?[Jj] {1,2}(?:\d{1,9}%? {1,2}(?:[Cc][12] )?)?(?P<function>(?:[\w$]{1,80}\.){1,20}[\w$<>]{1,200})\("
)


def read_jvm_frame(line: str) -> Frame | None:
    if method := _JAVA_FRAME.match(line):
        # Java names its packages from the outside in: org.apache.spark.
        package = ".".join(method["function"].split(".")[:-2][:3])
        return Frame(method["function"], library=package or "Java code", package=package)
    match = _JVM_FRAME.match(line)
    if not match:
        return None
    return Frame(demangle((match["function"] or "").rpartition("+0x")[0]), library=match["library"])


# WinDbg, Visual Studio and Process Explorer all write a frame as `module!function`.
_COLUMNS = r"(?:[0-9a-f`]{2,17} {1,8}(?:: )?){0,8}"  # WinDbg's addresses and arguments
_WINDOWS_FRAME = re.compile(
    rf"{_COLUMNS}(?P<module>[\w.+-]{{1,100}})!(?P<function>[\w~`?][^\s(]{{0,1000}}?)(?P<end>\+0x[0-9a-f]{{1,16}}|\(|$)"
)
_BINARY = re.compile(r"(?i)\.(dll|pyd|exe)$")
# With no symbols, a frame is given as an address, or as the module's only export.
_NO_SYMBOL = re.compile(r"[0-9a-f]{8,16}$|PyInit_.*\+0x[0-9a-f]{3}")


def read_windows_frame(line: str) -> Frame | None:
    match = _WINDOWS_FRAME.match(line) if "!" in line else None
    if not match:
        return None
    module, has_suffix = match["module"], _BINARY.search(match["module"])
    if not (has_suffix or match["end"].startswith("+")):
        return None
    name = "" if _NO_SYMBOL.match(match["function"] + match["end"].strip("(")) else match["function"]
    return Frame(name, library=module if has_suffix else f"{module}.dll")


# Under GCC's "internal compiler error": an address and a name, then a line with the source.
_GCC_FRAME = re.compile(r"(?:^|\s)0x([0-9a-f]{5,16}) ([A-Za-z_?].*)")
_GCC_SOURCE = re.compile(r"(?:^|\s)(\S{1,400}):(\d{1,9})$")
_GCC_REPORTING = ("internal_error", "crash_signal", "fancy_abort", "diagnostic_", "emit_diagnostic")


def read_gcc_frame(line: str) -> Frame | None:
    match = _GCC_FRAME.search(line)
    if not match:
        return None
    return Frame(function="" if match[2] == "???" else demangle(match[2]), address=int(match[1], 16))


def read_gcc_source(line: str) -> tuple[str, int] | None:
    match = _GCC_SOURCE.search(line)
    return (match[1], int(match[2])) if match and match[1] != "???" else None


def is_gcc_reporting(frame: Frame) -> bool:
    """Whether the frame belongs to GCC's report of the error, not to the error."""
    return frame.function.startswith(_GCC_REPORTING)
