"""What the notebook was doing when it failed, read from the frames of the failed process into plain data."""

import ast
import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, MappingProxyType
from typing import Any

from safe_torch.base import patterns, procfs
from safe_torch.base.incident import Frame, Incident, Thread
from safe_torch.forking.interpreter import is_users_code
from safe_torch.rerun.experiments import statements

_TIMING_MAGICS = ("time", "capture")  # these run their text once, as it stands


class Cannot(Exception):
    """Its text says why, for the user."""


@dataclass(frozen=True)
class Statement:
    text: str  # see `statements.runnable`
    shown: str  # as written, with `pass` for a body
    file: str
    source: str  # all of its cell or file
    function: str  # with the names of those round it; "" at the top of a cell
    local_names: frozenset[str] = frozenset()
    makers: tuple[str, ...] = ()

    def can_rebind(self, name: str) -> bool:
        """An assignment to a global inside a function would make it a local."""
        return name in self.local_names or (name.isidentifier() and not self.function)


@dataclass
class FailedCode:
    incident: Incident
    statements: list[Statement]  # the innermost, and then the calls round it
    innermost: tuple[str, str] | None  # the file and function, if a library's Python code was running
    cell: str  # up to the end of the statement that failed; "" if no cell was running
    earlier_cells: list[str] = field(default_factory=list)
    modules: frozenset[str] = frozenset()  # the top-level names of all that was imported
    in_other_thread: bool = False  # than the cell's
    has_frames: bool = True  # else only the report is left of the failed process

    @property
    def is_hang(self) -> bool:
        return self.incident.kind in ("deadlock", "forced_stop", "stall")

    @property
    def is_damage(self) -> bool:
        """The allocator found its heap broken, so the fault happened before this place."""
        return speaks_of_damage(self.incident.last_words)

    @property
    def is_state_sound(self) -> bool:
        """Else the failed process holds the locks, the wreckage or the memory of the failed call, and fails by that."""
        is_spoilt = self.is_hang or self.is_damage or self.in_other_thread or self.incident.kind == "out_of_memory"
        return self.has_frames and not is_spoilt

    @property
    def is_whole_statement(self) -> bool:
        """The statement stands at the top of its cell, so the cell runs it once."""
        return [self.statements[0].text] == [ast.unparse(node) for node in ast.parse(self.cell).body[-1:]]


def speaks_of_damage(lines: Sequence[str]) -> bool:
    return any(re.search(patterns.HEAP, line) for line in lines[-5:])


@dataclass
class FailedFrames:
    """The failure, with the variables that each of its statements could see. It exists only in the failed process."""

    failure: FailedCode
    frames: list[FrameType]  # one for each statement
    namespace: dict[str, Any]  # the notebook's

    def scope(self, level: int) -> dict[str, Any]:
        frame = self.frames[level]
        return {**frame.f_globals, **frame.f_locals} if self.failure.statements[level].function else frame.f_globals


def read_interrupted(error: KeyboardInterrupt, namespace: dict[str, Any], cells: list[str]) -> FailedFrames:
    """A wait that one press of Stop could end leaves no failed process, but only its traceback."""
    instructions, entry = {}, error.__traceback__
    while entry:
        instructions[entry.tb_frame], entry = entry.tb_lasti, entry.tb_next
    frames = list(reversed(instructions))
    stack = [Frame(each.f_code.co_name, python=True, file=each.f_code.co_filename) for each in frames]
    libraries = procfs.Maps.of(os.getpid()).libraries
    incident = Incident("stall", threads=[Thread(frames=stack, culprit=True)], libraries=libraries)
    return read_scene(incident, frames, namespace, cells, instructions)


def read_scene(
    incident: Incident,
    frames: Sequence[FrameType],
    namespace: dict[str, Any],
    cells: list[str],
    instructions: Mapping[FrameType, int] = MappingProxyType({}),
) -> FailedFrames:
    """`frames` are the failing thread's, innermost first. `cells` is the notebook's history, as Python.

    `instructions` says where a frame was, if it has moved on since.
    """
    stacks = [frames, *([each for each, _ in traceback.walk_stack(top)] for top in sys._current_frames().values())]
    cell_stack = next((stack for stack in stacks if _cell_frames(stack, namespace)), ())
    running = _cell_frames(cell_stack, namespace)
    whole = _unwrapped(_source_of(running[-1])) if running else ""
    chosen = [frame for frame in frames if _is_users(frame, namespace)]
    chosen = chosen or [frame for frame in cell_stack if _is_users(frame, namespace)]
    found: dict[FrameType, Statement] = {}
    cell = ""
    for frame in dict.fromkeys([*chosen, *running]):
        source = whole if frame in running else _source_of(frame)
        is_wrapper = frame in running[1:]  # `%%time` has a frame for the magic, and one for its text
        if not is_wrapper and (path := _path_of(frame, instructions.get(frame, frame.f_lasti), source)):
            if frame in chosen:
                found[frame] = _statement(frame.f_code.co_filename, source, path)
            if frame in running:
                cell = _up_to(path[0], source)
    if not found:
        raise Cannot("no statement of the notebook was running, or its source is not known")
    library = frames[0].f_code if frames and not _is_users(frames[0], namespace) else None
    failure = FailedCode(
        incident,
        list(found.values()),
        (os.path.basename(library.co_filename), library.co_name) if library else None,
        cell,
        _before(whole, cells),
        _modules(),
        bool(running) and cell_stack is not frames,
    )
    return FailedFrames(failure, list(found), namespace)


def read_report(incident: Incident, namespace: dict[str, Any], cells: list[str]) -> FailedFrames:
    """In the kernel as it is now, if the failed process could not be kept. A report gives lines, but no columns."""
    running = next((each.frames for each in incident.threads if each.runs_cell), [])
    found, cell, whole = [], "", ""
    for frame in incident.stack if any(each.cell for each in incident.stack) else running:
        is_statement = frame.function == "<module>" or not frame.function.startswith("<")
        if frame.cell and frame.cell < len(cells) and frame.line and is_statement:
            path = statements.path_to(statements.parsed(cells[frame.cell]), frame.line, None)
            found += [_statement(frame.file, cells[frame.cell], path)] if path else []
    for frame in running:
        if frame.cell == incident.cell and frame.cell and frame.cell < len(cells) and frame.function == "<module>":
            whole = cells[frame.cell]
            path = statements.path_to(statements.parsed(whole), frame.line or 0, None)
            cell = _up_to(path[0], whole) if path else ""
    if not found or not cell:
        raise Cannot("the failed process could not be kept, and the report names no statement of the notebook")
    top = next((each for each in incident.stack if each.python), Frame(cell=0))
    innermost = (os.path.basename(top.file), top.function.rpartition(".")[2]) if top.cell is None else None
    in_other_thread = bool(incident.culprit and not incident.culprit.runs_cell)
    failure = FailedCode(incident, found, innermost, cell, _before(whole, cells), _modules(), in_other_thread, False)
    return FailedFrames(failure, [], namespace)


def _before(cell: str, cells: list[str]) -> list[str]:
    """Earlier tries of the same cell are left out."""
    history = [_unwrapped(each).strip() for each in cells]
    own = max((index for index, each in enumerate(history) if each == cell.strip() != ""), default=None)
    return [each for each in history[:own] if each != cell.strip()]


def _up_to(statement: ast.stmt, source: str) -> str:
    return "".join(source.splitlines(keepends=True)[: statement.end_lineno])


def _modules() -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in list(sys.modules))


def _cell_frames(stack: Sequence[FrameType], namespace: dict[str, Any]) -> list[FrameType]:
    tops = [frame for frame in stack if frame.f_globals is namespace and frame.f_code.co_name == "<module>"]
    timed = [frame for frame in tops[-2:-1] if frame.f_code.co_filename.startswith("<timed")]
    is_unwrapped = bool(timed) and _unwrapped(_source_of(tops[-1])) != _source_of(tops[-1])
    return tops[-2:] if is_unwrapped else tops[-1:]


def _is_users(frame: FrameType, namespace: dict[str, Any]) -> bool:
    if frame.f_globals is namespace:
        return True
    file, module = Path(frame.f_code.co_filename), str(frame.f_globals.get("__name__"))
    if module == "__main__" or not (is_users_code(frame) and os.path.isfile(file)):  # the kernel has a `__main__` too
        return False
    # `pip install --target` puts packages in a folder of any name, beside their records.
    depth = module.count(".") + (file.name == "__init__.py")
    return not any(any(folder.glob("*.dist-info")) for folder in file.parents[depth : depth + 1])


def _source_of(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


def _unwrapped(cell: str) -> str:
    """The code under `%%time` or `%%capture`."""
    match statements.parsed(cell).body:
        case [ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic"), [ast.Constant(name), _, ast.Constant(str(code))]))]:
            if name in _TIMING_MAGICS and statements.parsed(code).body:
                return code
    return cell


def _path_of(frame: FrameType, instruction: int, source: str) -> list[ast.stmt]:
    """A lambda or a comprehension has no statement of its own."""
    code = frame.f_code
    if code.co_name.startswith("<") and code.co_name != "<module>":
        return []
    line, _, column, _ = next(itertools.islice(code.co_positions(), instruction // 2, None), (None,) * 4)
    tree, line = statements.parsed(source), line or frame.f_lineno
    return statements.path_to(tree, line, column) or statements.path_to(tree, line, None)


def _statement(file: str, source: str, path: list[ast.stmt]) -> Statement:
    *outer, node = path
    scopes = [each for each in outer if isinstance(each, statements.DEFINITIONS)]
    inside = list(ast.walk(scopes[-1])) if scopes else []
    parameters = {each.arg for each in inside if isinstance(each, ast.arg)}
    assigned = {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    cell = ast.If(ast.Constant(True), ast.parse(source).body, [])
    return Statement(
        statements.runnable(node),
        ast.unparse(statements.heading(node)),
        file,
        source,
        ".".join(each.name for each in scopes),
        frozenset(parameters | assigned),
        tuple(map(statements.runnable, statements.makers([cell, *path]))),
    )
