"""What a notebook changes in IPython itself, described so that a move takes it along."""

import contextlib
import os
import re
import tokenize
from pathlib import Path
from typing import Any, Protocol

from safe_torch.base.words import listed
from safe_torch.library_state.judging import belongs_to_this_process
from safe_torch.library_state.native_state.setting import Setting, When
from safe_torch.live_move.conversation import Call
from safe_torch.live_move.host import Host
from safe_torch.variables.origins import is_installed
from safe_torch.variables.reasons import CannotMove, error_in_words
from safe_torch.worker.kernel.internals import is_kernel_task
from safe_torch.worker.kernel.origins import Origins

_EXCEPTION_HOOKS = ("CustomTB", "showtraceback", "showsyntaxerror", "_showtraceback")
_IPYTHONS_NAMES = re.compile(r"_+|_i+|_i?\d+|_[dio]h|__\w+__|_exit_code|In|Out|exit|get_ipython|open|quit")
_SIMPLE = (bool, int, float, str, type(None))


class RunningTimers(Protocol):
    """A copy of a process has no timers, so they were noted as it was made."""

    def remaining(self) -> tuple[dict[int, tuple[float, float]], list[str]]: ...


def host_for(shell: Any, origins: Origins, timers: RunningTimers | None = None) -> Host:
    def setting(name: str, read: Any, write: Any, when: When = When.BEFORE_VARIABLES) -> Setting:
        return Setting(name, "IPython", lambda _: read(shell), lambda _, value: write(shell, value), when)

    settings = (
        setting("IPython's extensions", _extensions, _load_extensions),
        Setting("asyncio tasks", "asyncio", lambda asyncio: _refuse_tasks(asyncio, shell)),
        setting("IPython's options", _options, _set_options),
        setting("IPython's handling of exceptions", _overrides, _set_overrides, When.AFTER_VARIABLES),
        setting("IPython's hidden names", start_up_variables, _hide, When.AFTER_VARIABLES),
        setting("the last results", _recent_cells, _set_recent, When.AFTER_THE_OLD_PROCESS),
        Setting("timers", "signal", lambda _: timers, _start_timers, When.AFTER_THE_OLD_PROCESS),
    )
    return Host(
        shell.user_ns,
        settings,
        registries=lambda: _registries(shell),
        started=origins.first_import,
        pid=origins.pid,
        start_up_code=lambda: _start_up_code(shell),
        extras=lambda: _results(shell),
    )


def start_up_variables(shell: Any) -> list[str]:
    """What start-up files and extensions defined. IPython hides it, and the new process does not run them."""
    hidden = (name for name, value in shell.user_ns_hidden.items() if shell.user_ns.get(name, shell) is value)
    return [name for name in hidden if type(name) is str and not _IPYTHONS_NAMES.fullmatch(name)]


def _hide(shell: Any, names: list[str]) -> None:
    shell.user_ns_hidden.update({name: shell.user_ns[name] for name in names if name in shell.user_ns})


def _start_up_code(shell: Any) -> list[str]:
    """Of Python files only. IPython runs the rest as cells."""
    app, folder = shell.parent, Path(shell.profile_dir.startup_dir)
    names = [os.environ.get("PYTHONSTARTUP", ""), *getattr(app, "exec_files", ())]
    sources = []
    for file in (*sorted(folder.glob("*.py")), *map(Path, filter(None, names))):
        with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(file) as text:
            sources.append(text.read())
    return sources


def _results(shell: Any) -> dict[str, Call]:
    return {f"Out[{cell}]": (_put_result, (shell, cell, value)) for cell, value in shell.user_ns.get("_oh", {}).items()}


def _put_result(shell: Any, cell: int, value: Any) -> None:
    shell.user_ns["_oh"][cell] = value
    shell.push({f"_{cell}": value}, interactive=False)


def _recent_cells(shell: Any) -> dict[str, int]:
    """Whose results `_`, `__` and `___` are, where the user has not taken those names."""
    cells = {id(value): cell for cell, value in shell.user_ns.get("_oh", {}).items()}
    recent = {name: getattr(shell.displayhook, name) for name in ("_", "__", "___")}
    return {name: cells[id(it)] for name, it in recent.items() if id(it) in cells and shell.user_ns.get(name) is it}


def _set_recent(shell: Any, cells: dict[str, int]) -> None:
    for name, cell in cells.items():
        if cell in shell.user_ns["_oh"]:
            setattr(shell.displayhook, name, shell.user_ns["_oh"][cell])
            shell.push({name: shell.user_ns["_oh"][cell]}, interactive=False)


def _start_timers(signal: Any, timers: RunningTimers) -> None:
    settings, lost = timers.remaining()
    for kind, (left, interval) in settings.items():
        signal.setitimer(kind, left, interval)
    if lost:
        raise CannotMove(listed(lost))


def _registries(shell: Any) -> dict[str, Any]:
    formatters = shell.display_formatter
    printers: dict[str, tuple[Any, ...]] = {
        kind: (formatter.type_printers, formatter.deferred_printers, formatter.singleton_printers)
        for kind, formatter in formatters.formatters.items()
    }
    printers["bundle"] = (
        formatters.mimebundle_formatter.type_printers,
        formatters.ipython_display_formatter.type_printers,
    )
    return {
        "IPython's callbacks": shell.events.callbacks,
        "IPython's magics": shell.magics_manager.magics,
        "IPython's classes of magics": shell.magics_manager.registry,
        "IPython's formatters": printers,
        "IPython's transformers": (
            shell.input_transformers_cleanup,
            shell.input_transformers_post,
            shell.ast_transformers,
        ),
        "IPython's configuration": shell.config,
    }


def _extensions(shell: Any) -> dict[str, bool]:
    """With whether each is installed. The user's own is not run again: what it registered arrives with the rest."""
    return {name: is_installed(name) for name in sorted(shell.extension_manager.loaded)}


def _load_extensions(shell: Any, extensions: dict[str, bool]) -> None:
    failures = []
    shell.extension_manager.loaded.update(name for name, is_a_librarys in extensions.items() if not is_a_librarys)
    for name in extensions:
        try:
            shell.extension_manager.load_extension(name)
        except Exception as error:
            failures.append(f"%load_ext {name.removeprefix('IPython.extensions.')} raised {error_in_words(error)}")
    if failures:
        raise CannotMove(listed(failures))


def _refuse_tasks(asyncio: Any, shell: Any) -> None:
    loop = shell.kernel.io_loop.asyncio_loop
    tasks = [task for task in asyncio.all_tasks(loop) - {asyncio.current_task(loop)} if not is_kernel_task(task)]
    if tasks:
        raise CannotMove(f"{listed(sorted({task.get_coro().__qualname__ for task in tasks}))} had not finished")


def _configurables(shell: Any) -> dict[str, Any]:
    parts = (shell, shell.display_formatter, *shell.display_formatter.formatters.values())
    return {type(part).__name__: part for part in parts}


def _options(shell: Any) -> dict[str, Any]:
    """What %config, %precision, %xmode and the like have set."""
    options = {
        (name, trait): value
        for name, part in _configurables(shell).items()
        for trait, value in part.trait_values(config=True).items()
        if type(value) in _SIMPLE
    }
    return {"traits": options, "tracebacks": shell.InteractiveTB.mode, "debugger": shell.call_pdb}


def _set_options(shell: Any, options: dict[str, Any]) -> None:
    parts = _configurables(shell)
    for (name, trait), value in options["traits"].items():
        if name in parts and getattr(parts[name], trait) != value:
            setattr(parts[name], trait, value)
    shell.InteractiveTB.set_mode(options["tracebacks"])
    shell.call_pdb = options["debugger"]


def _overrides(shell: Any) -> dict[str, Any]:
    """Methods that the notebook or a library has replaced, as `set_custom_exc` and rich's tracebacks do."""
    replaced = {name: vars(shell)[name] for name in _EXCEPTION_HOOKS if name in vars(shell)}
    found = {name: hook for name, hook in replaced.items() if not belongs_to_this_process(hook)}
    return found | {"custom_exceptions": shell.custom_exceptions}


def _set_overrides(shell: Any, overrides: dict[str, Any]) -> None:
    for name, value in overrides.items():
        setattr(shell, name, value)
