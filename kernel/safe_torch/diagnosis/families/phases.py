"""What the process was doing"""

import sys

from safe_torch.base import frames, patterns
from safe_torch.base.words import listed
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.families.forks import is_forked
from safe_torch.diagnosis.importing import being_imported, typed_imports
from safe_torch.diagnosis.recursion import DESTRUCTOR
from safe_torch.diagnosis.rules import DEATHS, UNPROVEN_HANGS, Rank, Verdict, rule

_FINALIZER = r"^(Py_Finalize(Ex)?|finalize_modules|_dl_fini|__cxa_finalize\w*|atexit_callfuncs|PyThread_exit_thread)$"
_COLLECTOR = r"^(gc_collect_main|_PyGC_Collect\w*|collect_with_callback|deduce_unreachable|delete_garbage)$"
# What shows that a compiler's output was running, its name, and how to run the same code without it.
_COMPILERS = (
    (
        r"torchinductor|/_inductor/|/\.?triton/",
        "`torch.compile`",
        'Run it in eager mode: call `torch.compiler.set_stance("force_eager")` first. '
        "A bad input then raises an error.",
    ),
    (
        r"/numba/(_dispatcher|np/ufunc/)",
        "numba",
        "Run it as plain Python (`function.py_func`, or NUMBA_DISABLE_JIT=1). With `cache=True`, delete the cache too.",
    ),
    (r"/jaxlib/|libxla|libjax", "XLA", "Run it under `jax.disable_jit()`, or without `jit_compile=True`."),
    (r"/compiledir_", "PyTensor", 'Run it with `mode="FAST_COMPILE"`, and empty its compile folder.'),
    (
        r"/torch_extensions/",
        "an extension build",
        "Delete its build folder so that it is rebuilt, and check its source.",
    ),
)
# Loaded in every kernel or nearly every program, so naming them would not help.
_HARMLESS_COMPANY = ("numpy", "zmq", "pyzmq", "tornado", "msgspec", "psutil", "debugpy", "charset_normalizer", "yaml")


def _is_own_failure(clues: Clues) -> bool:
    return not clues.signal_was_sent and clues.incident.signal != "SIGKILL"


@rule("during-import", (*DEATHS, *UNPROVEN_HANGS), Rank.FACTOR)
def during_import(clues: Clues) -> Verdict | None:
    """The failure comes while a package's native code is being loaded."""
    frame = _is_own_failure(clues) and being_imported(clues)
    typed = typed_imports(clues) if _is_own_failure(clues) else []
    if frame:
        name = frames.package_of(frame).partition(" ")[0] or clues.package.partition(" ")[0] or "that package"
        evidence = f"the stack passes through the import in {frames.describe(frame)}"
    elif typed:
        name, evidence = typed[-1], f"the last thing typed was an import of {typed[-1]}"
    if not (frame or typed) or clues.incident.kind == "exception":
        return None
    loaded = [
        *(each for each in typed if each not in sys.stdlib_module_names),
        *map(frames.package_at, clues.incident.libraries),
        *(m.partition(".")[0] for m in clues.incident.extension_modules),
    ]
    others = [each for each in dict.fromkeys(loaded) if each and each != name and each not in _HARMLESS_COMPANY]
    earlier = f" ({listed(others, 5)})" if others else ""
    return Verdict(
        "possible",
        f"It failed while importing {name}. Its native code may clash with a library that was loaded earlier{earlier}, "
        "or be built for other versions than those installed.",
        f"Import {name} first, and alone, in a fresh process. If that works, change the import order. "
        "If not, reinstall it and its dependencies in a clean environment.",
        [evidence],
    )


def is_shutting_down(clues: Clues) -> bool:
    if clues.incident.activity == "shutdown" or clues.said(patterns.FINALIZING, within=None):
        return True
    # An exit handler also runs when a library calls exit() in the middle of its work.
    exits = (
        clues.incident.kind == "crash"
        and clues.find("^__run_exit_handlers$")
        and not any(f.python for f in clues.stack)
    )
    return bool(exits) or any(clues.find(_FINALIZER, among=thread.frames) for thread in clues.incident.threads)


@rule("thread-at-shutdown")
def thread_at_shutdown(clues: Clues) -> Verdict | None:
    """Another thread needs Python, or its GIL, while the interpreter is shutting down."""
    needs_python = clues.said(
        r"PyGILState_|daemon threads|exception not rethrown|autoTSSkey|must be called with the GIL", None
    )
    ended = clues.find("^PyThread_exit_thread$|^_*pthread_exit$") and clues.find("take_gil|PyEval_|PyGILState_")
    if not (ended or (needs_python and is_shutting_down(clues))) or not _is_own_failure(clues):
        return None
    modules = dict.fromkeys(name.partition(".")[0] for name in clues.incident.extension_modules)
    suspects = [clues.package] if clues.package else [name for name in modules if name not in _HARMLESS_COMPANY]
    whose = f" It may belong to {listed(suspects, 5)}." if suspects else ""
    return Verdict(
        "likely",
        f"A background thread called into Python during shutdown, after the program's own work was done.{whose}",
        "Before exiting, close readers, iterators and pools and join their threads. "
        "Upgrade the library that started it.",
        [needs_python.string if needs_python else "Python ended a thread that asked for the GIL"],
    )


@rule("during-shutdown", rank=Rank.FACTOR)
def during_shutdown(clues: Clues) -> Verdict | None:
    """Any other crash while Python or a library cleans up at exit."""
    if not is_shutting_down(clues) or not _is_own_failure(clues) or thread_at_shutdown(clues):
        return None
    return Verdict(
        "likely",
        "It crashed during shutdown, after the program's own work was done. "
        "At exit, objects and libraries are torn down in no fixed order.",
        "Close or `del` that library's objects, and stop its threads, before exiting. "
        "Once all files are closed, `os._exit(0)` skips the clean-up.",
        ["the process was exiting"],
    )


@rule("during-destruction", rank=Rank.FACTOR)
def during_destruction(clues: Clues) -> Verdict | None:
    """A crash in a destructor or in the garbage collector."""
    if not clues.died_of("SIGSEGV", "SIGABRT", "SIGBUS") or clues.overflowed_stack or is_shutting_down(clues):
        return None
    innermost = [*clues.native, *clues.stack[len(clues.native) :][:1]]
    # A logger's destructor is how glog aborts, and a temporary's destructor is part of an ordinary call.
    freed = [frame for frame in innermost if DESTRUCTOR.search(frames.bare_name(frame)) and "Log" not in frame.function]
    by_python = clues.find(r"dealloc$|^__del__$", among=freed) or clues.find(_COLLECTOR, among=innermost)
    frame = by_python or next((frame for frame in freed if frame in clues.stack[:3]), None)
    if not frame:
        return None
    return Verdict(
        "possible",
        "It crashed while objects were being freed, so the line shown may be innocent. "
        "An object may have outlived one that it points into, or been freed twice.",
        "Close native objects yourself, dependants first, and keep their owners in variables. "
        "`gc.collect()` after each step finds the guilty one.",
        [f"the stack passes through {frames.describe(frame)}"],
    )


@rule("generated-code", (*DEATHS, "forced_stop"), Rank.FACTOR)
def generated_code(clues: Clues) -> Verdict | None:
    """The failing code was written by `torch.compile`, numba, XLA or another compiler while the program ran."""
    top = frames.responsible(clues.stack)
    is_jit = top is not None and not top.library and not top.file
    cached = any(map(frames.is_generated, clues.stack))
    if not _is_own_failure(clues) or not (is_jit or cached):
        return None
    # An OpenMP thread has only the compiled loop. The thread that runs the cell shows who compiled it.
    near = [*clues.stack, *(frame for thread in clues.incident.threads if thread.runs_cell for frame in thread.frames)]
    for place, compiler, experiment in _COMPILERS:
        if frame := clues.find(library=place, among=near):
            cause = f"It failed in code generated by {compiler}, which makes fewer checks than the code it stands for."
            return Verdict("possible", cause, experiment, [f"the stack passes through {frames.describe(frame)}"])
    return None


@rule("in-forked-child", DEATHS, Rank.FACTOR)
def in_forked_child(clues: Clues) -> Verdict | None:
    """A forked child fails inside an installed package."""
    if not is_forked(clues) or not clues.package or not (clues.bad_access or clues.died_of("SIGABRT")):
        return None
    return Verdict(
        "possible",
        f"It failed in a forked child, which inherits the open handles of {clues.package} but none of its threads.",
        "Run the same work without workers. If that is fine, open files and connections in each worker.",
        ["the process is a forked child"],
    )
