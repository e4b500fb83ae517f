"""What a notebook changes in IPython itself, described so that a move takes it along."""

import functools
import re
from typing import Any

from safe_torch.base.words import listed
from safe_torch.library_state.judging import belongs_to_this_process
from safe_torch.library_state.native_state.setting import Setting, When
from safe_torch.variables.host import Host
from safe_torch.variables.reasons import CannotMove, error_in_words
from safe_torch.worker.kernel.internals import is_kernel_task
from safe_torch.worker.kernel.origins import Origins

_EXCEPTION_HOOKS = ("CustomTB", "showtraceback", "showsyntaxerror", "_showtraceback")
_IPYTHONS_NAMES = re.compile(r"_+|_i+|_i?\d+|_[dio]h|__\w+__|_exit_code|In|Out|exit|get_ipython|open|quit")
_SIMPLE = (bool, int, float, str, type(None))


def host_for(shell: Any, origins: Origins, timers: Any = None) -> Host:
    def setting(name: str, read: Any, write: Any, when: When = When.BEFORE_VARIABLES) -> Setting:
        return Setting(name, "IPython", lambda _: read(shell), lambda _, value: write(shell, value), when)

    settings = (
        setting("IPython's extensions", lambda shell: sorted(shell.extension_manager.loaded), _load_extensions),
        Setting("asyncio tasks", "asyncio", lambda asyncio: _refuse_tasks(asyncio, shell)),
        setting("IPython's options", _options, _set_options),
        setting("IPython's handling of exceptions", _overrides, _set_overrides, When.AFTER_VARIABLES),
    )
    return Host(shell.user_ns, settings, functools.partial(_registries, shell), origins.first_import, origins.pid)


def start_up_variables(shell: Any) -> list[str]:
    """What start-up files and extensions defined. IPython hides it, and the new process does not run them."""
    hidden = (name for name, value in shell.user_ns_hidden.items() if shell.user_ns.get(name, shell) is value)
    return [name for name in hidden if type(name) is str and not _IPYTHONS_NAMES.fullmatch(name)]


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
        "IPython's formatters": printers,
        "IPython's transformers": (
            shell.input_transformers_cleanup,
            shell.input_transformers_post,
            shell.ast_transformers,
        ),
        "IPython's configuration": shell.config,
    }


def _load_extensions(shell: Any, names: list[str]) -> None:
    failures = []
    for name in names:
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
