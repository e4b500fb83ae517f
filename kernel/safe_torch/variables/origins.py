"""Whose code a module is."""

import functools
import importlib.machinery
import os
import sys
from typing import Any

# The kernel, its debugger and its completer. Each process has its own, and nothing of them moves.
_KERNEL_PACKAGES = frozenset(
    {
        "IPython",
        "__main__",
        "__mp_main__",
        "comm",
        "debugpy",
        "ipykernel",
        "ipykernel_launcher",
        "jedi",
        "jupyter_client",
        "parso",
        "prompt_toolkit",
        "safe_torch",
    }
)
_DEBUGGER_PREFIXES = ("pydev", "_pydev")
_INSTALLATION_FOLDERS = frozenset({"site-packages", "dist-packages"})


def library_of(module: str) -> str:
    return module.partition(".")[0]


@functools.cache
def is_the_kernels(module: str) -> bool:
    if module.startswith("IPython.extensions."):
        return False
    return library_of(module) in _KERNEL_PACKAGES or module.startswith(_DEBUGGER_PREFIXES)


def globals_of(module: Any) -> dict[str, Any]:
    """Does not wake a module that loads itself on first use."""
    try:
        return object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}


def file_of(module: str) -> str | None:
    file = globals_of(sys.modules.get(module)).get("__file__")
    return file if type(file) is str else None


def is_standard(module: str) -> bool:
    file = file_of(library_of(module))
    is_shadowed = file is not None and not file.startswith(os.path.dirname(os.__file__))
    return library_of(module) in sys.stdlib_module_names and not is_shadowed


@functools.cache
def is_installed(module: str) -> bool:
    """False for the user's own code, in which nothing is taken for a mere cache."""
    file = file_of(module) or file_of(library_of(module))
    if file is None:
        return module not in sys.modules or globals_of(sys.modules[module]).get("__spec__") is not None or "." in module
    return is_standard(module) or not _INSTALLATION_FOLDERS.isdisjoint(file.split(os.sep))


@functools.cache
def has_native_code(library: str) -> bool:
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    parts = (name for name in list(sys.modules) if library_of(name).lstrip("_") == library.lstrip("_"))
    return any((file_of(name) or "").endswith(suffixes) for name in parts)


def globals_of_the_users_modules() -> dict[str, Any]:
    """By dotted name. A live move carries them as it does variables."""
    modules = (name for name in list(sys.modules) if not is_installed(name) and not is_the_kernels(name))
    scopes = {module: list(globals_of(sys.modules.get(module)).items()) for module in modules}
    return {f"{module}.{name}": value for module in scopes for name, value in scopes[module] if str(name)[:2] != "__"}


def globals_made_by_compilers() -> set[str]:
    """Dynamo keeps its compiled code among the globals of what it compiled, and fails if such a name is taken."""
    manager = globals_of(sys.modules.get("torch._dynamo.utils")).get("CleanupManager")
    return {hook.name for hooks in manager.instance.values.values() for hook in hooks} if manager else set()


def forget() -> None:
    """Modules come and go, so no answer may outlive the save that it was worked out for."""
    is_installed.cache_clear()
    has_native_code.cache_clear()
