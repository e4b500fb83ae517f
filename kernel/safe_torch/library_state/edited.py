"""Modules whose file has changed since they were imported. The new process imports the new code."""

import contextlib
import os
import types
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path

from safe_torch.library_state.code import code_in, nested_code
from safe_torch.variables.origins import file_of


def edited_modules(modules: Iterable[str], since: float) -> list[str]:
    """No module was imported before `since`, so older files need not be read."""
    edited = []
    for module in modules:
        file = file_of(module) or ""
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if file.endswith(".py") and os.stat(file).st_ctime > since and _runs_other_code(module, file):
                edited.append(module)
    return edited


def _runs_other_code(module: str, file: str) -> bool:
    on_disk: defaultdict[str, set[Hashable]] = defaultdict(set)
    for code in nested_code(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)):
        on_disk[code.co_qualname].add(_meaning(code))
    # A function that is no longer in the file may be left over from before a reload.
    in_both = (code for code in code_in(module) if code.co_filename == file and code.co_qualname in on_disk)
    return any(_meaning(code) not in on_disk[code.co_qualname] for code in in_both)


def _meaning(code: types.CodeType) -> Hashable:
    """Without line numbers."""
    constants = tuple(constant for constant in code.co_consts if not isinstance(constant, types.CodeType))
    return code.co_code, code.co_names, constants
