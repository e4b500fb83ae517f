"""Modules, which are imported again."""

import contextlib
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from safe_torch.variables.origins import file_of, globals_of, is_the_kernels, library_of
from safe_torch.variables.packing import Packing
from safe_torch.variables.reasons import error_in_words
from safe_torch.variables.steps import Step


class Import(NamedTuple):
    name: str
    file: str | None


def imported_modules() -> list[Import]:
    """In the order in which their imports ended."""
    names = [name for name, module in sys.modules.copy().items() if module is not None and type(name) is str]
    wanted = (name for name in names if not is_the_kernels(name) or library_of(name) == "IPython")
    return [Import(name, file_of(name)) for name in wanted if not name.endswith(".__main__")]


def import_all(imports: list[Import], skipped: dict[str, str], work_on: Callable[[Step], None]) -> dict[str, str]:
    """Returns why each library that is still missing could not be imported.

    `barred` gives the libraries whose import crashed or hung an earlier attempt, with the reason.
    """
    failures = dict(skipped)
    if skipped:
        sys.meta_path.insert(0, _Bar(skipped))
    files = dict(imports)
    # A module comes after those that it imported. Going backwards lets it import them itself, as it did before, which
    # matters where imports run in a circle.
    packages = [name for name in files if "." not in name]
    for name in (*packages, *reversed(files)):
        library = library_of(name)
        if name in sys.modules or (library in failures and library not in sys.modules):
            continue
        work_on(Step("import", library))
        try:
            if library in files:
                _import(library, files[library])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failures[library] = f"importing it raised {error_in_words(error)}"
            continue
        # Libraries register entries that are no real modules; what matters fails again when it is used.
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)
    return {library: why for library, why in failures.items() if library not in sys.modules and files.get(library)}


class _Bar:
    """Keeps other libraries and variables from importing what has crashed. It stays until `lift_bars`."""

    def __init__(self, skipped: dict[str, str]) -> None:
        self._skipped = skipped

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self._skipped:
            raise ImportError(f"{name} could not be imported", name=name)


def lift_bars() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Bar)]


def reduce_module(packing: Packing, module: types.ModuleType) -> Any:
    name = globals_of(module).get("__name__", "")
    if sys.modules.get(name) is not module:
        return NotImplemented
    return _import, (name, file_of(name))


def _import(name: str, file: str | None) -> types.ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    found = importlib.util.find_spec(name)
    if file is not None and (found is None or found.origin != file):
        with contextlib.suppress(FileNotFoundError):
            return _import_file(name, file)
    return importlib.import_module(name)


def _import_file(name: str, file: str) -> types.ModuleType:
    """For a module that was loaded by its path, or whose name now leads elsewhere, as after a change of folder."""
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return sys.modules[name]


def create_handmade(names: list[str]) -> None:
    """Modules that code made and registered. They start empty, and their contents arrive as changes."""
    for name in names:
        sys.modules.setdefault(name, types.ModuleType(name))


def handmade_modules() -> list[str]:
    return [
        name
        for name, module in sys.modules.copy().items()
        if type(module) is types.ModuleType and vars(module).get("__name__") == name and not is_the_kernels(name)
        if vars(module).get("__spec__") is None and file_of(name) is None and file_of(library_of(name)) is None
    ]
