"""Say why a program crashed or hung, from its log or from a saved report."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import webencodings

from safe_torch.base import frames
from safe_torch.base.incident import Incident
from safe_torch.base.secrets import mask_fields
from safe_torch.base.words import plain, size_in_words
from safe_torch.diagnosis import diagnose, diagnose_again
from safe_torch.evidence.logs import macos, read_log
from safe_torch.report import explanation, json_format

SIZE_LIMIT = 256 * 2**20
JSON_SIZE_LIMIT = 32 * 2**20  # a document is parsed whole, which takes ten times its size
FOUND, NOTHING_FOUND, UNREADABLE = 0, 1, 2
_PIECE = 2**20
_REPORT = re.compile(rf'"format"\s{{0,9}}:\s{{0,9}}"{json_format.FORMAT}"')
_MACOS_REPORT = re.compile(r'\{[^\n]{0,2000}"bug_type" ?: ?"309"')
_UNPACK = "it is compressed with {}; unpack it first"
_NOT_TEXT = {
    b"\x1f\x8b": _UNPACK.format("gzip"),
    b"PK\x03\x04": _UNPACK.format("zip"),
    b"\xfd7zXZ": _UNPACK.format("xz"),
    b"\x28\xb5\x2f\xfd": _UNPACK.format("zstd"),
    b"BZh91AY": _UNPACK.format("bzip2"),
    b"\x7fELF": "it is a program or a core dump; give the text of its backtrace, from gdb's `bt`",
}


class NotALog(ValueError):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", default="-", help="a log or a saved report (default: standard input)")
    parser.add_argument("--json", action="store_true", help="print the failures and their findings as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        with _opened(arguments.file) as file:
            text, _ = webencodings.iter_decode(_pieces(file), "utf-8")
            incidents = mask_fields(explain(text))
    except (OSError, MemoryError, NotALog, json_format.UnreadableReport) as error:
        name = "standard input" if arguments.file == "-" else arguments.file
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        reason = "there is not enough memory" if isinstance(error, MemoryError) else reason
        print(plain(f"safe-torch explain: cannot read {name}: {reason}"), file=sys.stderr)
        return UNREADABLE
    if arguments.json:
        _print(json.dumps({"failures": [dataclasses.asdict(incident) for incident in incidents]}, indent=1))
    else:
        _print(explanation.render(incidents) or "No failure found: no crash, hang or loader error is recorded here.")
    return FOUND if incidents else NOTHING_FOUND


def explain(pieces: Iterable[str]) -> list[Incident]:
    """The failures in a log or a saved report, with their findings."""
    pieces = iter(pieces)
    first = next(pieces, "")
    text: Iterable[str] = itertools.chain([first], pieces)
    if first.lstrip().startswith("{") and _REPORT.search(first):
        report = json_format.from_json(_whole(text))
        report.findings = diagnose_again(report)
        return [report]
    if _MACOS_REPORT.match(first):
        document = _whole(text)
        try:
            text = macos.as_text(document)
        except ValueError as error:
            raise NotALog(f"it is a damaged macOS crash report: {error}") from None
    told: list[Incident] = []
    for incident in read_log(text):
        # One crash is often pasted twice, or printed by every rank, so a repeat in a log proves nothing.
        signature = frames.signature(incident)
        incident.findings = diagnose(
            incident, [each for each in told if not signature or frames.signature(each) != signature]
        )
        retold = next((index for index, each in enumerate(told) if _is_same_failure(incident, each)), None)
        if retold is None:
            told.append(incident)
        elif incident.stack and not told[retold].stack:
            told[retold] = incident
    return told


def _whole(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > JSON_SIZE_LIMIT:
            raise NotALog(f"it is a JSON report, and larger than their limit of {size_in_words(JSON_SIZE_LIMIT)}")
    return "".join(kept)


def _is_same_failure(one: Incident, other: Incident) -> bool:
    """Two accounts of it differ in detail, as when one rank raises an error and another aborts."""
    if not (one.findings and other.findings) or one.findings[0].cause != other.findings[0].cause:
        return False
    if one.program and other.program and one.program != other.program:
        return False
    if one.signal and other.signal and one.signal != other.signal:
        return False
    tops = [[frames.bare_name(frame) for frame in each.stack[:3]] for each in (one, other)]
    return tops[0] == tops[1] or not all(tops) or "exception" in (one.kind, other.kind)


def _opened(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if path != "-":
        return open(path, "rb")
    if sys.stdin is None or sys.stdin.isatty():
        raise NotALog("name a file, or pipe a log in")
    return contextlib.nullcontext(sys.stdin.buffer)


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    size, read = os.fstat(file.fileno()).st_size, 0
    while max(size, read) <= SIZE_LIMIT:
        piece = file.read(_PIECE)
        if not piece:
            return
        for magic, reason in _NOT_TEXT.items():
            if read == 0 and piece.startswith(magic):
                raise NotALog(reason)
        read += len(piece)
        yield piece
    raise NotALog(f"it is larger than {size_in_words(SIZE_LIMIT)}; pass its end, as in `tail -c 100M FILE | ...`")


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
