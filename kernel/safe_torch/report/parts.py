"""The sentences of a report, shared by all of its forms. Every result is already safe to show."""

import itertools
import os
import re

from safe_torch.base.frames import in_runtime
from safe_torch.base.incident import REPEAT, Fault, Finding, Frame, Incident, Scope, State, Thread, Value
from safe_torch.base.words import cells_in_words, counted, listed, plain, signal_in_words, size_in_words

ERROR_NAMES = {
    "crash": "NativeCrash",
    "exit": "NativeExit",
    "deadlock": "Deadlock",
    "forced_stop": "ForcedStop",
    "out_of_memory": "OutOfMemory",
    "stall": "Stall",
    "exit_hang": "HangAtExit",
    "slow_exit": "SlowExit",
    "exception": "Exception",
    "timeout": "Timeout",
}
_ABI_TAG = re.compile(r"\.cpython-[\w-]+|\.abi3")
_ACTIVITIES = {
    "idle": "It happened between cells.",
    "completion": "It happened during a tab completion.",
    "inspection": "It happened while an object was being inspected.",
    "widget callback": "It happened in a widget's callback.",
    "start-up": "It happened while Python was starting, before any cell ran.",
    "shutdown": "It happened while the kernel was shutting down.",
}
_TRAITS = {
    "nan": "holds NaN",
    "infinite": "holds infinity",
    "constant": "constant",
    "unscaled": "far from unit scale",
    "no_storage": "has no storage",
    "no_iteration_limit": "no iteration limit",
    "misaligned": "misaligned",
}
_ROLES = {
    "receiver": "the receiver",
    "argument": "passed in the call",
    "earlier": "made earlier in the cell",
    "local": "a local",
}
_NAMELESS_SCOPES = {"<module>": "At the top level", "<lambda>": "In a lambda"}
_LIMITS = {
    "setting": "the limit in SafeTorch.memory_limit",
    "cgroup": "the container's limit",
    "machine": "the machine",
}


def headline(incident: Incident) -> str:
    """What happened, without the error's name."""
    package = next((frame.package for frame in _inside_cell(incident.stack) if frame.package), "")
    where = f" in {package}" if package else ""
    match incident.kind:
        case "crash":
            return plain((signal_in_words(incident.signal) if incident.signal else "the process died") + where)
        case "exit":
            status = "" if incident.exit_status is None else f" with status {incident.exit_status}"
            return plain(f"the process exited{status}{where}")
        case "deadlock" if incident.snapshot_timeout is not None:
            return f"the kernel had not finished taking a snapshot after {incident.snapshot_timeout} s, and was ended"
        case "deadlock":
            return plain(f"this wait can never end{where and ',' + where}")
        case "forced_stop":
            return plain(f"the cell ignored Stop{where}, and was ended by force")
        case "timeout":
            return plain(f"the call was ended after {incident.timeout:g} s{where and ',' + where}")
        case "out_of_memory":
            return f"{'background work' if incident.activity == 'idle' else 'the cell'} was stopped at the memory limit"
        case "slow_exit":
            return plain(f"the process was ended while it was still exiting{where and ',' + where}")
        case "exit_hang":
            return plain(f"the process did not finish exiting{where}")
        case _:
            return plain(f"the cell is waiting{where}")


def _inside_cell(frames: list[Frame]) -> list[Frame]:
    """Native frames first: the package to name is the one whose compiled code failed."""
    inside = itertools.takewhile(lambda frame: not frame.is_placed, frames)  # not the library that called back
    own = (frame for frame in inside if not frame.plumbing and not in_runtime(frame))
    return sorted(own, key=lambda frame: frame.python)


def causes(incident: Incident) -> list[Finding]:
    return [finding for finding in incident.findings if finding.rule != REPEAT]


def repeats(incident: Incident) -> list[str]:
    return [plain(finding.cause, 300) for finding in incident.findings if finding.rule == REPEAT]


def circumstance(incident: Incident) -> str:
    if incident.snapshot_timeout is not None:
        return "It may only have been slow. If this recurs, raise SafeTorch.recovery_seconds or set snapshots=False."
    if child := incident.child:
        who = child.role or "child process"
        if incident.kind != "crash":
            return ""
        if child.count > 1:
            return plain(f"It happened alike in {child.count} of the kernel's children, each a {who}.")
        return plain(f"It happened in a {who} (pid {child.pid}), not in the kernel itself.")
    return _ACTIVITIES.get(incident.activity, "")


def place(incident: Incident) -> tuple[str, str]:
    """The cell and line, and that line's text."""
    if frame := incident.place:
        return cell_line(frame), plain(frame.source.strip(), 160)
    return (f"Cell In[{incident.cell}] (the line is unknown)" if incident.cell is not None else ""), ""


def caller(incident: Incident) -> Frame | None:
    """The line of the running cell that led to `place`, if that lies in a function or in another thread."""
    threads = [thread for thread in incident.threads if thread.runs_cell] or [incident.culprit or Thread()]
    outermost = next((frame for frame in reversed(threads[0].frames) if frame.is_placed), None)
    place = incident.place
    return outermost if outermost and place and (outermost.cell, outermost.line) != (place.cell, place.line) else None


def cell_line(frame: Frame) -> str:
    function = f", in {frame.function}" if frame.function and not frame.function.startswith("<") else ""
    where = os.path.basename(frame.file) if frame.cell is None else f"Cell In[{frame.cell}]"
    return plain(f"{where}, line {frame.line}{function}", 160)


def frame_origin(frame: Frame) -> tuple[str, str]:
    """Package and file."""
    package = plain(frame.package.rpartition(" ")[0] or frame.package, 24)
    if frame.cell is not None:
        return "", f"Cell In[{frame.cell}], line {frame.line}"
    if frame.python:
        file = "/".join(frame.file.split("/")[-2 if frame.file.endswith("/__init__.py") else -1 :])
        return package, plain(f"{file}:{frame.line}", 48)
    library = _ABI_TAG.sub("", os.path.basename(frame.library)) or "(no library: JIT code?)"
    return package, plain(library, 48)


def frame_function(frame: Frame, width: int) -> str:
    if frame.is_placed:
        return plain(frame.source.strip() or frame.function, width)
    if frame.python:
        return plain(frame.function, width)
    unnamed = f"(unnamed, at {frame.address:#x})" if frame.address is not None else "(unnamed)"
    return plain(short_name(frame.function, width) or unnamed, width)


def short_name(function: str, width: int) -> str:
    """A C++ name without its arguments, and with only as much of its templates as fits."""
    name = re.sub(r"@@?\w[\w.]*| \(inlined\)| \[clone [^\]]*\]|\(anonymous namespace\)::|^void ", "", function[:4000])
    name = _collapse(name.replace("operator()", "operator\0"), "()", 0).replace("\0", "()")
    name = re.sub(r"(::\{lambda[^{}]*\}(::operator\(\)\S*?( const)?(?=::|$|[,> ]))?)+", "::{lambda}", name)
    for depth in (2, 1, 0):
        if len(name) > width:
            name = _collapse(name, "<>", depth)
    if len(name) > width:
        return name[: width - 3] + "..."
    return name


def _collapse(name: str, brackets: str, keep_depth: int) -> str:
    kept, depth = list[str](), 0
    for character in name:
        if character == brackets[1] and depth:
            depth -= 1
            if depth == keep_depth and kept[-1] != brackets[0]:
                kept[-1] = "..."
        if depth <= keep_depth:
            kept.append(character)
        elif kept[-1] == brackets[0]:
            kept.append("")
        depth += character == brackets[0]
    return "".join(kept)


def access(fault: Fault | None) -> str:
    if fault is None:
        return ""
    if fault.region == "wild":
        return "It used a wild address, one that no process can have."
    if fault.address is None:
        return "Another process sent the signal." if fault.sender == "other" else ""
    verb = {"read": "read from", "write": "wrote to", "execute": "jumped to", "": "touched"}[fault.access]
    region = {
        "null": "a null pointer" if fault.address < 4096 else "just above null",
        "unmapped": "where nothing is mapped",
        "stack_guard": "in the guard at the end of the stack (a stack overflow)",
        "anonymous": f"in memory mapped {fault.permissions}",
        "file": f"inside the mapped file {fault.path} ({fault.permissions})",
    }.get(fault.region)
    return plain(f"It {verb} {fault.address:#x}" + (f", {region}." if region else "."), 300)


def value_in_words(value: Value) -> str:
    name = f"{value.name}, {_ROLES[value.role]}" if value.role else value.name
    return plain(f"{name}: {_facts(value)}", 200)


def items_in_words(scope: Scope, shown: list[Value]) -> str:
    """Which item one frame was working on. An array among `shown` has a line of its own."""
    elsewhere = {(value.name, _facts(value)) for value in shown}
    items = [
        f"{each.name} = {f'<{_facts(each.value)}>' if each.value else each.text}"
        for each in scope.variables
        if not each.value or (each.name, _facts(each.value)) not in elsewhere
    ]
    where = _NAMELESS_SCOPES.get(scope.function, "In a comprehension" if scope.function[0] == "<" else "")
    return plain(f"{where or f'In {scope.function}'}: {', '.join(items)}", 300) if items else ""


def _facts(value: Value) -> str:
    shape = "" if value.shape is None else str(tuple(value.shape))
    facts = (
        value.type,
        value.dtype,
        shape,
        value.device and f"on {value.device}",
        "read-only" if value.read_only else "",
    )
    remarks = [_TRAITS[trait] for trait in value.traits]
    if 0 in (value.shape or ()):
        remarks.append("empty")
    if value.storage_too_small:
        remarks.append("its storage is too small for that shape")
    return " ".join(filter(None, facts)) + (f" ({', '.join(remarks)})" if remarks else "")


def memory_in_words(incident: Incident) -> list[str]:
    memory = incident.memory
    if not memory or memory.used is None or not (incident.kind == "out_of_memory" or incident.signal == "SIGKILL"):
        return []
    line = f"Memory: {size_in_words(memory.used)} in use when last measured"
    if memory.growth and memory.growth > 0:
        since = "the last cell ended" if incident.activity == "idle" else "the cell began"
        line += f", {size_in_words(memory.growth)} more than when {since}"
    if memory.limit and memory.limit_source:
        line += f"; {_LIMITS[memory.limit_source]} allows {size_in_words(memory.limit)}"
    sizes = [f"{value.name} (about {size_in_words(value.size or 0)})" for value in memory.largest]
    when = " before the cell" if memory.largest_before_cell else ""
    return [f"{line}.", plain(f"Largest variables{when}: {listed(sizes)}.")] if sizes else [f"{line}."]


def thread_title(thread: Thread) -> str:
    name = f' "{thread.name}"' if thread.name else ""
    title = f"Child process {thread.process}{name}" if thread.process == thread.id else f"Thread {thread.id}{name}"
    roles = [role for role, has in (("runs the cell", thread.runs_cell), ("holds the GIL", thread.holds_gil)) if has]
    if roles:
        title += f" ({', '.join(roles)})"
    return plain(f"{title} waits for {thread.waits_for}" if thread.waits_for else title)


def state_in_words(state: State) -> list[str]:
    """Sentences; the first says where the variables stand."""
    yours = f"your {counted(state.variables, 'variable')} {'is' if state.variables == 1 else 'are'}"
    as_of = f"after In[{state.as_of}]" if state.as_of else "before the first cell"
    were = "it was" if state.variables == 1 else "they were"
    first = {
        "restored": f"{yours} as {were} {as_of}." if state.variables else f"the kernel is as it was {as_of}.",
        "carried": f"{yours} as {were} {as_of}, in a fresh process.",
        "lost": "all variables were lost; the kernel has started afresh.",
        "untouched": "your variables are untouched.",
    }[state.outcome]
    sentences = [first]
    if state.lost_cells:
        sentences.append(f"The effects of {cells_in_words(state.lost_cells)} were lost.")
    sentences += state.notes
    if state.not_restored:
        sentences.append(f"Not restored: {listed(state.not_restored, 12)}.")
    return [plain(sentence) for sentence in sentences]
