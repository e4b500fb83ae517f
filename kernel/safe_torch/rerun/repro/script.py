"""Writes the code that leads up to a failing statement. It runs in a confined fork of the failed process.

Each name that the statement reads is given its value, or else the notebook's statements that made it, and so on for
the names that those read. Values make a short script. Statements keep what saving loses, such as a mapping or a handle.
"""

import ast
import builtins
import functools
import os
import shutil
import site
import subprocess
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from safe_torch.base import secrets
from safe_torch.base.objects import attributes_of
from safe_torch.rerun.experiments import statements
from safe_torch.rerun.experiments.failure import Cannot, FailedFrames
from safe_torch.rerun.experiments.operands import tables_queried
from safe_torch.rerun.experiments.reruns import Reruns, first_environment
from safe_torch.rerun.repro import history
from safe_torch.rerun.repro.history import PastStatement
from safe_torch.rerun.repro.inputs import SEARCHED_FOR_SECRETS, InputWriter, Unwritable, WrittenInput, holds_secret
from safe_torch.variables.origins import is_installed

SCRIPT, VERSIONS = "repro.py", "versions.txt"

_PROCESS_SETTINGS = ("os.environ", "sys.set", "resource.", "gc.")
_FUTURE = "from __future__ "
_LARGEST_FILE = 50 << 20
_SYSTEM_FOLDERS = (sys.prefix, sys.base_prefix, "/usr/", "/proc/", "/sys/", "/etc/")


@dataclass(frozen=True)
class Recipe:
    # "values": the statement at `level`. "slice": the cell's statement, after those that it needs. "all": every cell.
    source: Literal["values", "slice", "all"]
    level: int = 0
    inputs: Mapping[str, str] = field(default_factory=dict)  # operands, each with code for a smaller value
    with_settings: bool = True
    with_imports: bool = False  # all the notebook's, needed or not
    is_for_others: bool = False  # its folder can be moved, and secrets are masked


@dataclass
class Script:
    folder: Path
    setup: str = ""
    entry: str = ""
    files: dict[str, str] = field(default_factory=dict)  # each with what it holds
    literals: list[str] = field(default_factory=list)  # variables whose values are in the text
    outside: list[str] = field(default_factory=list)  # paths that it names, and that are not in the folder
    suspect: list[str] = field(default_factory=list)  # files that may hold a secret
    is_masked: bool = False
    search_path: list[str] = field(default_factory=lambda: list(sys.path))  # the notebook's
    module_files: list[str] = field(default_factory=list)


def script_for(recipe: Recipe, reruns: Reruns, seconds: float) -> Script | str:
    """Or why there is none."""
    answers, outcome = reruns.ask(functools.partial(_write, recipe), seconds)
    return answers[0] if answers else f"the process that was saving the inputs {outcome.in_words()}"


def _write(recipe: Recipe, scene: FailedFrames, scratch: Path, answer: Callable[[Script | str], None]) -> None:
    try:
        answer(_Builder(recipe, scene, scratch / "script").build())
    except Cannot as reason:
        answer(str(reason))


class _Builder:
    def __init__(self, recipe: Recipe, scene: FailedFrames, folder: Path) -> None:
        self._recipe, self._scene, self._script = recipe, scene, Script(folder)
        before, self._last = _split_off_last(scene.failure.cell)
        self._history = history.steps_of([*scene.failure.earlier_cells, before])
        self._steps: set[PastStatement] = set()
        self._values: dict[str, WrittenInput] = {}
        self._known: set[str] = set()
        folder.mkdir()

    def build(self) -> Script:
        recipe, script = self._recipe, self._script
        script.entry, scope = self._statement() if recipe.source == "values" else (self._last, self._scene.namespace)
        if not script.entry:
            raise Cannot("no cell was running")
        try:
            needed, _ = history.globals_of(script.entry)
        except SyntaxError:
            raise Cannot("the statement cannot run outside its function") from None
        if "get_ipython" in needed:
            raise Cannot("the statement is a magic, which only IPython can run")
        for name in sorted({*needed, *tables_queried(script.entry, scope)}):
            self._need(name, scope)
        for step in self._history:
            if recipe.source == "all" or (recipe.with_imports and step.is_import) or step.text.startswith(_FUTURE):
                self._use(step)
        if recipe.with_settings:
            self._add_settings()
        script.setup = self._setup()
        self._find_modules()
        if recipe.is_for_others:
            self._gather_files()
            self._mask()
        return script

    def _statement(self) -> tuple[str, dict[str, Any]]:
        if not self._scene.failure.has_frames:
            raise Cannot("the failed process could not be kept, and its values are gone")
        text, scope = self._scene.failure.statements[self._recipe.level].text, self._scene.scope(self._recipe.level)
        values = {operand: eval(code, scope) for operand, code in self._recipe.inputs.items()}
        spare = (name for number in range(100) if (name := f"data{number or ''}") not in scope)
        names = {operand: operand if operand.isidentifier() else next(spare) for operand in values}
        node = statements.replaced(ast.parse(text).body[0], names)
        return ast.unparse(node), scope | {names[operand]: value for operand, value in values.items()}

    def _need(self, name: str, scope: Mapping[str, Any]) -> None:
        if name in self._known or name == "get_ipython":
            return
        self._known.add(name)
        is_global = scope.get(name) is self._scene.namespace.get(name)
        steps = history.makers_of(name, self._history) if is_global else []
        is_code = bool(steps) and (steps[-1].is_import or steps[-1].is_definition)
        if name in scope and not is_code and (self._recipe.source == "values" or not steps):
            try:
                self._add_value(name, scope[name])
                return
            except Unwritable as reason:
                if not steps:
                    raise Cannot(f"`{name}` cannot go into a script: {reason}") from None
        for step in steps:
            self._use(step)

    def _use(self, step: PastStatement) -> None:
        if step not in self._steps:
            self._steps.add(step)
            for name in sorted(step.reads):
                self._need(name, self._scene.namespace)

    def _add_value(self, name: str, value: Any) -> None:
        if importing := _import_of(name, value):
            self._values[name] = WrittenInput(imports={importing})
            return
        if self._recipe.is_for_others and type(value) is str and os.path.isabs(value):
            value = f"./{os.path.basename(value)}" if self._copy(value, os.path.basename(value)) else value
        written = self._values[name] = InputWriter(name, self._script.folder, self._recipe.is_for_others).write(value)
        self._script.files |= written.files
        self._script.literals += [name] * (not written.files)
        for definition in sorted(written.definitions):
            self._need(definition, self._scene.namespace)

    def _add_settings(self) -> None:
        """Such as `torch.set_num_threads(2)`, for the libraries that the script uses."""
        libraries = _libraries_in(self._setup()) - sys.stdlib_module_names
        # The statements of a slice may write the very module that they then import.
        general = _PROCESS_SETTINGS + ("sys.path",) * (self._recipe.source != "values")
        for step in self._history:
            roots = [self._scene.namespace.get(setting.partition(".")[0]) for setting in step.settings]
            modules = {root.__name__.partition(".")[0] if isinstance(root, types.ModuleType) else "" for root in roots}
            is_wanted = modules <= libraries or all(setting.startswith(general) for setting in step.settings)
            if step.settings and is_wanted and not (self._recipe.is_for_others and _has_secret(step.text)):
                self._use(step)

    def _setup(self) -> str:
        steps, values = sorted(self._steps, key=lambda step: step.number), self._values
        early: list[PastStatement] = []  # an environment variable must be set before its library is imported
        for step in steps:
            is_ready = step.reads <= {*dir(builtins), *(name for each in early for name in each.binds)}
            if step.is_import or (step.settings and is_ready):
                early.append(step)
            elif self._recipe.source != "values":
                break
        texts = [step.text for step in early]
        imports = sorted({line for each in values.values() for line in each.imports} - set(texts))
        lines = {f"{name} = {each.code}": bool(each.definitions) for name, each in values.items() if each.code}
        plain, late = ([line for line in lines if lines[line] == is_late] for is_late in (False, True))
        parts = [texts + imports, plain, []]
        for step in steps:
            if step not in early:
                parts += [[step.text], []] if step.is_definition else [[*parts.pop(), step.text]]
        return "\n\n".join("\n".join(part) for part in (*parts, late) if part)

    def _find_modules(self) -> None:
        """Python finds a library where it is installed. The user's own module, if it is one file, comes along."""
        script, folders = self._script, []
        libraries = sorted(_libraries_in(f"{script.setup}\n{script.entry}"))
        for library in libraries:  # it grows meanwhile
            file = attributes_of(sys.modules.get(library)).get("__file__")
            if type(file) is not str or library in sys.stdlib_module_names:
                continue
            script.module_files.append(file)
            is_package = os.path.basename(file).startswith("__init__.")
            is_own = file.endswith(".py") and not is_package and not is_installed(library)
            if self._recipe.is_for_others and is_own and self._copy(file, os.path.basename(file)):
                libraries += sorted(_libraries_in(Path(file).read_text(errors="replace")) - set(libraries))
            elif not _is_searched(folder := str(Path(file).parents[is_package])):
                folders.append(folder)
        script.outside += list(dict.fromkeys(folders))
        if self._recipe.is_for_others and (path := script.outside):
            lines = [line for line in script.setup.split("\n") if line != "import sys"]
            lines[:0] = ["import sys", f"sys.path[:0] = {path!r}"]
            script.setup = "\n".join(sorted(lines, key=lambda line: not line.startswith(_FUTURE)))

    def _gather_files(self) -> None:
        script = self._script
        for text in dict.fromkeys(statements.strings_in(f"{script.setup}\n{script.entry}")):
            if text.removeprefix("./") in script.files or text in script.outside or text in ("", ".", "/"):
                continue
            is_below = not os.path.isabs(text) and ".." not in Path(text).parts
            if os.path.exists(text) and not (is_below and self._copy(text, os.path.normpath(text))):
                script.outside.append(text)

    def _copy(self, path: str, name: str) -> bool:
        """Not what is installed, since that would lose its neighbours, nor a text that holds a secret."""
        is_users = os.path.isfile(path) and not os.path.realpath(path).startswith(_SYSTEM_FOLDERS)
        if not is_users or os.path.getsize(path) > _LARGEST_FILE or name in (*self._script.files, SCRIPT, VERSIONS):
            return False
        if b"\0" not in (head := _head_of(path)) and holds_secret(head):
            return False
        (self._script.folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, self._script.folder / name)
        self._script.files[name] = f"a copy of {path}"
        return True

    def _mask(self) -> None:
        script = self._script
        script.is_masked = _has_secret(script.setup) or _has_secret(script.entry) or repr(secrets.MASK) in script.setup
        script.setup, script.entry = secrets.mask_source(script.setup), secrets.mask_source(script.entry)
        if not statements.parsed(f"{script.setup}\n{script.entry}").body:
            raise Cannot("its code holds a secret that could not be masked")
        script.suspect = [name for name in script.files if holds_secret(_head_of(script.folder / name))]


def _has_secret(source: str) -> bool:
    return secrets.mask_source(source) != source


def _head_of(path: str | Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(SEARCHED_FOR_SECRETS)


def _libraries_in(source: str) -> set[str]:
    nodes = ast.walk(statements.parsed(source))
    return {name.partition(".")[0] for node in nodes for name in statements.imported_by(node)}


def _split_off_last(cell: str) -> tuple[str, str]:
    body = ast.parse(cell).body
    if not body:
        return "", ""
    lines = cell.split("\n")[: body[-1].lineno]
    lines[-1] = lines[-1].encode()[: body[-1].col_offset].decode()
    return "\n".join(lines), ast.unparse(body[-1])


def _import_of(name: str, value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__}" + f" as {name}" * (value.__name__ != name)
    if callable(value) and isinstance(module := getattr(value, "__module__", None), str) and module != "__main__":
        own = getattr(value, "__name__", "")
        if isinstance(own, str) and getattr(sys.modules.get(module), own, None) is value:
            return f"from {module} import {own}" + f" as {name}" * (own != name)
    return ""


def _is_searched(folder: str) -> bool:
    """By a Python that is started as the kernel was."""
    return folder in site.getsitepackages() or folder in _first_path()


@functools.cache
def _first_path() -> list[str]:
    command = [sys.executable, "-P", "-c", "import sys; print(*sys.path, sep='\\n')"]
    return subprocess.run(command, env=first_environment(), capture_output=True, text=True).stdout.splitlines()
