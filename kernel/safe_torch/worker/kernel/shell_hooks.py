"""What the worker adds to IPython: word to the supervisor of each cell and each failed `!command`."""

import functools
import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

from safe_torch.protocol import messages
from safe_torch.worker.kernel import internals
from safe_torch.worker.kernel.output import OutputWriter

_DEBUGGERS_NAMES = ("debugpy", "__pydevd_ret_val_dict", "__exception__")


BeforeStatement = Callable[[tuple[str, int] | None], None]  # with its file and line


def install(shell: Any, writer: OutputWriter, before_statement: BeforeStatement) -> None:
    _announce_cells(shell, writer)
    _announce_statements(shell, writer, before_statement)
    shell.events.register("post_execute", functools.partial(_hide_debuggers_names, shell))
    internals.wrap_commands(functools.partial(_run_command, writer))


def _hide_debuggers_names(shell: Any) -> None:
    """The debugger binds them among the user's variables. One that a cell mentions may be the user's own."""
    for name in filter(shell.user_ns.__contains__, _DEBUGGERS_NAMES):
        if any(name in cell for cell in shell.history_manager.input_hist_raw):
            shell.user_ns_hidden.pop(name, None)
        else:
            shell.user_ns_hidden[name] = shell.user_ns[name]


def _announce_cells(shell: Any, writer: OutputWriter) -> None:
    cache = shell.compile.cache

    @functools.wraps(cache)
    def cache_and_announce(transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        file = cache(transformed_code, number, raw_code)
        source = raw_code or transformed_code
        dropped = _leading_blank_lines(source) - _leading_blank_lines(transformed_code)
        writer.write_event(messages.CellCompiled(file, number, source, dropped))
        return file

    shell.compile.cache = cache_and_announce


def _announce_statements(shell: Any, writer: OutputWriter, before_statement: BeforeStatement) -> None:
    """SIGKILL and _exit() leave no stack. IPython runs a cell one statement at a time, so that much can be known."""
    run_code = shell.run_code

    @functools.wraps(run_code)
    def announce_and_run(code: CodeType, *arguments: Any, **keywords: Any) -> Any:
        line = None
        if isinstance(code, CodeType):
            line = min((line for _, _, line in itertools.islice(code.co_lines(), 50) if line), default=None)
            writer.write_event(messages.StatementBegan(code.co_filename, line))
        before_statement((code.co_filename, line) if line else None)
        return run_code(code, *arguments, **keywords)

    shell.run_code = announce_and_run


def _leading_blank_lines(code: str) -> int:
    return code.count("\n", 0, len(code) - len(code.lstrip()))


def _run_command(writer: OutputWriter, run: Callable[[str], int], command: str) -> int:
    writer.write_event(messages.CommandStarted())
    if status := run(command):
        writer.write_event(messages.CommandFailed(status))
    return status
