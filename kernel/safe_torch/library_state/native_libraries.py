"""Libraries that were loaded through `ctypes`. Their code can be loaded again; what it had stored cannot follow."""

import ctypes
import os
import sys
from collections.abc import Collection
from typing import Any

from safe_torch.base.procfs import Maps
from safe_torch.base.words import listed
from safe_torch.library_state import trial
from safe_torch.library_state.labels import mapping_at
from safe_torch.variables.origins import file_of
from safe_torch.variables.reasons import CannotMove

_DYNAMIC_SECTION = 2  # the word of a `link_map` that points into the library's own memory
_SYSTEM_FOLDERS = ("/lib", "/usr/lib", "/usr/local/cuda", "/usr/local/lib", "/nix/store/")
STARTS_AFRESH = "its compiled code was loaded again, and what that had stored is gone"


def reduce(value: Any) -> tuple[str | None, Any]:
    """For a library or one of its functions: its file, and what `__reduce__` would give."""
    attributes = dict(vars(value))
    if isinstance(value, ctypes.CDLL):
        handle = attributes.pop("_handle")
        file = value._name and _file_at((ctypes.c_size_t * 3).from_address(handle)[_DYNAMIC_SECTION])
        return file, (_library, (type(value), file), attributes, None, None, _set_attributes)
    if "__name__" not in attributes:
        raise CannotMove("it is or holds a pointer to a function")
    file = _file_at(ctypes.cast(value, ctypes.c_void_p).value or 0)
    attributes |= {name: part for name in ("argtypes", "errcheck") if (part := getattr(value, name)) is not None}
    attributes["restype"] = value.restype
    return file, (_function, (type(value), file, value.__name__), attributes, None, None, _set_attributes)


def _file_at(address: int) -> str | None:
    mapping = mapping_at(address)
    return mapping.path if mapping and mapping.path.startswith("/") else None


def _load(file: str | None) -> ctypes.CDLL:
    if file is not None and file not in _loaded():
        trial.refuse_if_it_has_effects(lambda: ctypes.CDLL(file))
    return ctypes.CDLL(file)


def _library(kind: Any, file: str | None) -> Any:
    library = object.__new__(kind)
    library._name, library._handle = file, _load(file)._handle
    return library


def _function(kind: Any, file: str | None, name: str) -> Any:
    return kind((name, _load(file)))


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name, part in attributes.items():
        setattr(value, name, part)


def _loaded() -> list[str]:
    return Maps.of(os.getpid()).libraries


def loaded_by_the_user(sent: Collection[str], sources: Collection[str]) -> dict[str, bool]:
    """Those that were sent, or that the user's code mentions or keeps beside it. True for the user's own."""
    imported = {os.path.realpath(file) for name in list(sys.modules) if (file := file_of(name) or "").endswith(".so")}
    here, found = os.readlink("/proc/self/cwd") + os.sep, {}  # It works in a folder that was deleted.
    for file in set(_loaded()) - imported - {os.path.realpath(sys.executable)}:
        is_installed = file.startswith((*_SYSTEM_FOLDERS, f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"))
        is_own = not is_installed and "-packages/" not in file
        is_beside = is_own and file.startswith(here) and "/." not in file[len(here) - 1 :]
        name = os.path.basename(file).partition(".so")[0] + ".so"
        if file in sent or is_beside or any(name in source for source in sources):
            found[file] = is_own
    return found


def refuse_the_changed(files: dict[str, bool]) -> None:
    """In the new process, once all has arrived."""
    loaded = _loaded()
    missing = sorted(os.path.basename(file) for file in files if file not in loaded)
    afresh = sorted(os.path.basename(file) for file, is_own in files.items() if is_own and file in loaded)
    clauses = [f"{listed(names)}: {why}" for names, why in ((missing, "not loaded"), (afresh, STARTS_AFRESH)) if names]
    if clauses:
        raise CannotMove("; ".join(clauses))
