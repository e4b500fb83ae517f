"""Gives the new process the modules that the old one had.

Libraries are imported again. The top-level code of the user's own modules never runs again, since it may empty a log
or remove a folder. Each of those starts as an empty module, and the survey then finds all of its globals missing and
sends them like any other change. Compiled code cannot travel, so it is loaded again if a trial shows that to be safe.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import mmap
import os
import sys
import types
import zipimport
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from safe_torch.library_state import trial
from safe_torch.library_state.caches import for_this_move
from safe_torch.protocol.steps import Step
from safe_torch.variables.origins import file_of, globals_of, is_installed, is_the_kernels, library_of
from safe_torch.variables.reasons import CannotMove, error_in_words

# Wherever they were built, these are libraries: much of what their import does is native.
_ALWAYS_LIBRARIES = frozenset(
    {"jax", "jaxlib", "matplotlib", "numba", "numpy", "pandas", "polars", "scipy", "sklearn", "torch", "triton"}
)
_COMPILERS_FOLDERS = ("/torchinductor_", "/.triton/", "/compiledir_")
_GENERATED_SUFFIXES = ("_pb2.py",)  # They only register with protobuf's native code.
MADE_BY_THE_IMPORT = frozenset(
    {"__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__path__", "__spec__"}
)


class UserModule(NamedTuple):
    """What a module has before its code runs."""

    name: str  # its own, which differs from its key in `sys.modules` if that is an alias
    file: str | None
    path: list[str] | None
    doc: str | None
    archive: str | None  # where it lies in a zip file
    is_module: bool  # False if it put some other object in its place

    def spec(self) -> ModuleSpec:
        loader: Any = None
        if self.archive is not None:
            with contextlib.suppress(zipimport.ZipImportError):
                loader = zipimport.zipimporter(self.archive)
        elif self.file is not None and self.file.endswith(".pyc"):
            loader = importlib.machinery.SourcelessFileLoader(self.name, self.file)
        if loader is None and self.file is not None:
            loader = importlib.machinery.SourceFileLoader(self.name, self.file)
        spec = ModuleSpec(self.name, loader, origin=self.file)
        spec.submodule_search_locations, spec.has_location = self.path, self.file is not None
        return spec

    def empty(self) -> types.ModuleType:
        module = importlib.util.module_from_spec(self.spec())
        vars(module).update(__doc__=self.doc, __builtins__=vars(sys.modules["builtins"]))
        return module


class Listing(NamedTuple):
    """The old process's modules, each kind in the order in which their imports ended."""

    libraries: dict[str, str | None]  # with the file
    users: dict[str, UserModule]
    compiled: dict[str, str]  # the user's, with the file
    handmade: list[str]  # made and registered by code


def listing() -> Listing:
    found = Listing({}, {}, {}, [])
    modules = {name: module for name, module in sys.modules.copy().items() if module is not None and type(name) is str}
    for name, module in modules.items():
        if is_the_kernels(name) and library_of(name) != "IPython":
            continue
        if not (own := _as_the_users(name, module)):
            if not name.endswith(".__main__"):
                found.libraries[name] = file_of(name)
        elif own.file is None or _is_source(own.file):
            found.users[name] = own
        else:
            found.compiled[name] = own.file
    for name, file in list(found.libraries.items()):
        scope, is_among_the_users = globals_of(modules[name]), library_of(name) in found.users
        is_bare = type(modules[name]) is types.ModuleType and scope.get("__spec__") is None and file is None
        if is_bare and scope.get("__name__") == name and (is_among_the_users or file_of(library_of(name)) is None):
            found.handmade.append(name)
        if is_among_the_users and file is None:
            del found.libraries[name]
    return found


def is_generated(module: str) -> bool:
    return (file_of(module) or "").endswith(_GENERATED_SUFFIXES)


def _is_source(file: str) -> bool:
    is_compiled = file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return not is_compiled and not file.endswith(_GENERATED_SUFFIXES)


def _as_the_users(key: str, module: Any) -> UserModule | None:
    scope, is_module = globals_of(module), issubclass(type(module), types.ModuleType)
    name = scope.get("__name__") if is_module else key
    name = name if type(name) is str and sys.modules.get(name) is module else key
    library = library_of(name)
    file, spec = file_of(name), scope.get("__spec__")
    if is_the_kernels(name) or library in _ALWAYS_LIBRARIES:
        return None
    if _is_a_compilers_output(name, file):
        return None
    if file_of(library) and is_installed(library) and not os.path.isabs(file or ""):  # else it may be a plug-in
        return None
    path = list(map(str, scope["__path__"])) if is_module and scope.get("__path__") is not None else None
    if file is None and spec is None and type(module) is not types.ModuleType:
        file = _file_that_would_be_imported(name)
    places = [file] if file is not None else path
    if not places or any(_is_a_librarys(place, library) for place in places) or places[0].startswith("<"):
        return None
    loader, doc = scope.get("__loader__"), scope.get("__doc__")
    archive = os.path.join(loader.archive, loader.prefix) if type(loader) is zipimport.zipimporter else None
    return UserModule(name, file, path, doc if type(doc) is str else None, archive, is_module)


def _is_a_compilers_output(name: str, file: str | None) -> bool:
    """Its compiler loads it when it is needed. Inductor's kernels take an address from the environment as they load."""
    is_orphan = library_of(name) not in sys.modules and not _is_source(file or "")
    return is_orphan or any(folder in (file or "") for folder in _COMPILERS_FOLDERS)


def _file_that_would_be_imported(name: str) -> str | None:
    path = globals_of(sys.modules.get(name.rpartition(".")[0])).get("__path__")
    specs = (finder.find_spec(name, path) for finder in sys.meta_path) if path or "." not in name else ()
    return next((spec.origin for spec in specs if spec is not None and spec.has_location), None)


def _is_a_librarys(place: str, library: str) -> bool:
    """In Python's own folder, or where an installer put it, as `pip install --target` does in any folder."""
    folders = place.split(os.sep)
    if place.startswith(os.path.dirname(os.__file__) + os.sep) or {"site-packages", "dist-packages"} & set(folders):
        return True
    if library in sys.stdlib_module_names and place.startswith(os.path.join(sys.base_prefix, "lib")):
        return True
    homes = (os.sep.join(folders[:end]) for end, part in enumerate(folders) if library_of(part) == library)
    return any(library in _installed_in(home) for home in homes)


@for_this_move
def _installed_in(folder: str) -> set[str]:
    """An editable install leaves no record of files beside the sources."""
    records = (each.read_text("RECORD") or "" for each in importlib.metadata.distributions(path=[folder]))
    return {library_of(line.partition("/")[0]) for record in records for line in record.splitlines()}


Fill = Callable[[str], None]


class Importer:
    """In the new process. While it is entered, no import finds the code of the user's modules, or what has crashed."""

    def __init__(self, listing: Listing, skipped: dict[str, str], fill: Fill, work_on: Callable[[Step], None]) -> None:
        """`skipped` gives the libraries whose import crashed or hung an earlier attempt, with the reason.

        `fill` fetches the globals of a user's module that a library imports, which cannot wait for the survey.
        """
        self._listing, self._fill, self._work_on = listing, fill, work_on
        self._refused = dict(skipped)
        self._begun: set[str] = set()
        self._wanted_in_a_trial: mmap.mmap | None = None
        self.failures = dict(skipped)  # why each library that is missing could not be imported
        self.already_here = [name for name in listing.users if name in sys.modules]  # as `sitecustomize` is

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def import_all(self) -> None:
        files = self._listing.libraries
        # A module comes after those that it imported. Going backwards lets it import them itself, as it did before,
        # which matters where imports run in a circle.
        packages = [name for name in files if "." not in name]
        for name in (*packages, *reversed(files)):
            library = library_of(name)
            if name in sys.modules or (library in self.failures and library not in sys.modules):
                continue
            if self._attempt(library, functools.partial(import_from, library, files.get(library)), library in files):
                # Libraries register entries that are no real modules; what matters fails again when it is used.
                with contextlib.suppress(Exception, SystemExit):
                    importlib.import_module(name)
        for name, file in self._listing.compiled.items():
            if name not in sys.modules and name not in self._refused:
                self._attempt(name, functools.partial(self._import_compiled, name, file))
        self._create_the_rest()
        missing = (name for name in self.failures if name not in sys.modules)
        self.failures = {name: self.failures[name] for name in missing if files.get(name, name)}

    def _attempt(self, name: str, action: Callable[[], object], is_needed: bool = True) -> bool:
        self._work_on(Step("import", name))
        self._come_first()
        try:
            if is_needed:
                action()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.failures[name] = self._refused.get(name) or f"importing it raised {error_in_words(error)}"
            return False
        return True

    def _come_first(self) -> None:
        """A library may have put a finder of its own in front."""
        if sys.meta_path[0] is not self:
            sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def _import_compiled(self, name: str, file: str) -> None:
        self._try_first(name, file)
        _import_file(name, file)

    def _try_first(self, name: str, file: str) -> None:
        """Once only, since its own initialisation may lead back to it."""
        if name in self._begun:
            raise ImportError(f"{name} could not be imported", name=name)
        self._begun.add(name)
        try:
            while wanted := self._trial(name, file):
                importlib.import_module(wanted)
        except CannotMove as refusal:
            self._refused[name] = self.failures[name] = str(refusal)
            raise ImportError(f"{name} could not be imported", name=name) from None

    def _trial(self, name: str, file: str) -> str:
        """It ends early at an import, whose effects would be blamed on it. Returns that module, if so."""

        def load() -> None:
            self._wanted_in_a_trial = wanted
            _import_file(name, file)

        with mmap.mmap(-1, mmap.PAGESIZE) as wanted:
            trial.refuse_if_it_has_effects(load)
            return wanted.read().rstrip(b"\0").decode()

    def _create_the_rest(self) -> None:
        for key, own in self._listing.users.items():
            if own.is_module and key not in sys.modules:
                sys.modules[key] = sys.modules.setdefault(own.name, own.empty())
        for name in self._listing.handmade:
            sys.modules.setdefault(name, types.ModuleType(name))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        own = self._listing.users.get(name)
        if name in self._refused or (own and not own.is_module):
            raise ImportError(f"{name} could not be imported", name=name)
        if self._wanted_in_a_trial and name not in self._begun and any(name in kind for kind in self._listing):
            self._wanted_in_a_trial.write(name.encode())
            os._exit(0)
        if file := self._listing.compiled.get(name):
            self._try_first(name, file)
            return importlib.util.spec_from_file_location(name, file)
        return ModuleSpec(name, self) if own else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        return self._listing.users[spec.name].empty()

    def exec_module(self, module: types.ModuleType) -> None:
        module.__spec__ = self._listing.users[module.__name__].spec()
        self._fill(module.__name__)


def reduce_module(module: types.ModuleType) -> Any:
    name = globals_of(module).get("__name__", "")
    listed = sys.modules.get(name)
    # A lazy package may have listed a second copy of itself, as transformers does. The two are alike.
    is_a_twin = type(listed) is type(module) is not types.ModuleType and file_of(name) == vars(module).get("__file__")
    if listed is not module and not is_a_twin:
        return NotImplemented
    return import_from, (name, file_of(name))


def import_from(name: str, file: str | None) -> types.ModuleType:
    """The module may have been loaded by its path, or its name may now lead elsewhere, as after a change of folder."""
    if name in sys.modules:
        return sys.modules[name]
    found = importlib.util.find_spec(name)
    if file is not None and (found is None or (found.origin != file and not isinstance(found.loader, Importer))):
        with contextlib.suppress(FileNotFoundError):
            return _import_file(name, file)
    return importlib.import_module(name)


def put(name: str, replacement: Any) -> None:
    """For an object that a module's code has put in its place."""
    sys.modules[name] = replacement
    package, _, child = name.rpartition(".")
    globals_of(sys.modules.get(package)).setdefault(child, replacement)


def _import_file(name: str, file: str) -> types.ModuleType:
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
