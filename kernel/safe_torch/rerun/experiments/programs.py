"""Turns some code and one change into the text that a rerun executes. What the user is given to paste is what ran."""

import ast
import functools
import gc
import linecache
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from safe_torch.rerun.experiments import statements
from safe_torch.rerun.experiments.failure import Statement
from safe_torch.rerun.experiments.statements import Edit

MAIN_FILE, PATCH_FILE = "rerun.py", "rerun_patch.py"
FINISHED = "<the rerun finished>"

_TIMER = "__import__('signal').setitimer(0, {})"
_STOP_TIMER = _TIMER.format(0)
_START_TIMER = _TIMER.partition("{")[0]
_OPENING = "__import__('faulthandler').enable(); __import__('faulthandler').register(14, chain=True)"
_CLOSING = f"__import__('os').write(2, b'\\n{FINISHED}\\n'); __import__('os')._exit(0)"
_NEVER = 1e8  # seconds


@dataclass(frozen=True)
class Variation:
    """One experiment, made out for one failure."""

    name: str  # follows "Cured by" and "Still fails with"
    edit: Edit | None = None
    prelude: str = ""  # run just before
    first: str = ""  # run before any import, so in a fresh process only
    environment: Mapping[str, str] = field(default_factory=dict)  # likewise
    is_check: bool = False  # it can show more of the cause, and cures nothing
    is_last_resort: bool = False  # not worth a fresh process once there is a cure

    @property
    def needs_fresh_process(self) -> bool:
        return bool(self.first or self.environment)


UNCHANGED = Variation("nothing changed")


@dataclass(frozen=True)
class Code:
    """What to run. Reaching the end of `entry` is a pass."""

    entry: str
    setup: str = ""
    calls: Statement | None = None  # the failing statement, if it lies in a function that is already defined

    @functools.cached_property
    def statements(self) -> set[str]:
        """Those that an edit can reach."""
        nodes = (node for source in (self.setup, self.entry) for node in ast.walk(ast.parse(source)))
        own = {statements.runnable(node) for node in nodes if isinstance(node, ast.stmt)}
        return own | {self.calls.text, *self.calls.makers} if self.calls else own


@dataclass(frozen=True)
class Program:
    text: str
    watched_lines: frozenset[tuple[str, int]]  # where the failing statement now stands
    environment: Mapping[str, str] = field(default_factory=dict)
    patch: str = ""  # the new source of the file or cell that holds `patched`
    patched: Statement | None = None

    @property
    def announces_end(self) -> bool:
        """Else a native `exit(0)` looks like a pass."""
        return self.text.endswith(_CLOSING)


def verbatim(script: str, failing: str) -> Program:
    nodes = [each for each in ast.walk(ast.parse(script)) if isinstance(each, ast.stmt)]
    spans = [range(node.lineno, (node.end_lineno or 0) + 1) for node in nodes if statements.runnable(node) == failing]
    return Program(script, frozenset((MAIN_FILE, line) for span in spans for line in span))


def _timed(text: str) -> Iterator[int]:
    is_timed = False
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        is_timed = line != _STOP_TIMER and (is_timed or line.startswith(_START_TIMER))
        if is_timed:
            yield number


def build(code: Code, failing: str, change: Variation, hang_seconds: float | None) -> Program:
    """A hang is one run of the failing statement that outlasts `hang_seconds`, however long the code round it takes."""
    futures: list[str] = []

    def rewritten(node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            futures.append(ast.unparse(node))
            return []
        is_failing, nodes = statements.runnable(node) == failing, statements.apply(change.edit, node)
        return _with_timer(nodes, hang_seconds or _NEVER) if is_failing else nodes

    sources = (code.setup, code.entry, code.calls.source if code.calls else "")
    setup, entry, patch = (statements.rewrite(source, rewritten) for source in sources)
    parts = [*futures, _OPENING, change.first, setup, change.prelude, entry, _CLOSING]
    texts = {MAIN_FILE: "\n".join(filter(None, parts)), PATCH_FILE: "\n".join([*futures, patch])}
    watched = frozenset((file, line) for file, text in texts.items() for line in _timed(text))
    return Program(texts[MAIN_FILE], watched, change.environment, texts[PATCH_FILE], code.calls)


def _with_timer(nodes: list[ast.stmt], seconds: float) -> list[ast.stmt]:
    start, stop = ast.parse(f"{_TIMER.format(seconds)}\n{_STOP_TIMER}").body
    last = nodes[-1]
    for block in ("body", "orelse"):
        if hasattr(last, block) and not isinstance(last, statements.DEFINITIONS):
            getattr(last, block).insert(0, stop)
    if isinstance(last, ast.For | ast.While | ast.With):  # its heading runs again after the body
        last.body.append(start)
    return [start, ast.Try(nodes, [], [], [stop])]


def execute(program: Program, scope: dict[str, Any]) -> None:
    """In a throwaway process."""
    if program.patched:
        _swap_code(program.patched, _compiled(program.patch, PATCH_FILE))
    exec(_compiled(program.text, MAIN_FILE), scope)


def _compiled(text: str, file: str) -> types.CodeType:
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # compilers read the source
    return compile(text, file, "exec", dont_inherit=True)


def _swap_code(statement: Statement, module: types.CodeType) -> None:
    """Gives the functions of that cell or file their new code, wherever they are held."""
    new = {(code.co_qualname, code.co_freevars): code for code in _nested(module) if "<" not in code.co_name}
    outermost = statement.function.partition(".")[0]
    for item in gc.get_objects():
        old = item.__code__ if type(item) is types.FunctionType else None
        if old and old.co_filename == statement.file and old.co_qualname.partition(".")[0] == outermost:
            item.__code__ = new.get((old.co_qualname, old.co_freevars), old)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)


def to_paste(change: Variation, failing: Statement) -> list[str]:
    if change.needs_fresh_process:
        lines = [f"%env {name}={value}" for name, value in change.environment.items()]
        return ["# Restart the kernel, and run this first:", *lines, *change.first.splitlines()]
    if change.edit is None:
        return change.prelude.splitlines()
    original = failing.shown if change.edit.statement == failing.text else change.edit.statement
    edited = statements.rewrite(original, functools.partial(statements.apply, change.edit))
    return [*change.prelude.splitlines(), *edited.removesuffix("\n    pass").splitlines()]
