"""The log of our own errors. What is expected is caught by its type; the rest goes here, for `%safe status` to name.

A kernel's processes share one file, which is made at the first error. With no kernel, errors go to `logging`.
"""

import contextlib
import logging
import os
import time
import traceback
from collections.abc import Iterator

PATTERN = "errors-*.log"  # in the folder of the reports
_LARGEST = 1 << 18

_path = ""


def log_to(path: str) -> None:
    global _path
    _path = path


def log_error(doing: str, error: BaseException) -> None:
    """`doing` follows "while". Only the error's type and frames are kept, since its text may hold the user's data."""
    heading = f"{time.strftime('%F %T')} {type(error).__name__} in process {os.getpid()}, while {doing}\n"
    frames = traceback.walk_tb(error.__traceback__)
    entry = heading + "".join(f"  {f.f_code.co_filename}:{line} in {f.f_code.co_name}\n" for f, line in frames)
    if not _path:
        logging.getLogger("safe_torch").warning(entry.rstrip())
        return
    with contextlib.suppress(OSError):  # there is nowhere left to say it
        os.makedirs(os.path.dirname(_path), 0o700, exist_ok=True)
        with open(os.open(_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            if file.tell() < _LARGEST:
                file.write(os.fsencode(entry))


@contextlib.contextmanager
def logged(doing: str) -> Iterator[None]:
    """For work that the kernel can do without."""
    try:
        yield
    except Exception as error:
        log_error(doing, error)
