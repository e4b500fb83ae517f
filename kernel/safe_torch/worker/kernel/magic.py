"""`%safe`. One table of subcommands drives dispatch, help and completion."""

import ast
import inspect
import linecache
import shlex
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher
from IPython.core.error import UsageError

_spared: list[object] = []


class Subcommand(NamedTuple):
    name: str
    usage: str  # what may follow the name
    summary: str
    run: Callable[[list[str]], None]  # raises UsageError for bad arguments
    complete: Callable[[], Iterable[str]] = tuple

    @property
    def synopsis(self) -> str:
        return f"%safe {self.name} {self.usage}".strip()


def with_flags(name: str, summary: str, run: Callable[..., None], *flags: str) -> Subcommand:
    """One that takes nothing else. `run` is told, for each flag in turn, whether it was given."""

    def check_and_run(arguments: list[str]) -> None:
        if unknown := [argument for argument in arguments if argument not in flags]:
            raise UsageError(f"%safe {name} does not know {unknown[0]!r}. Use: {subcommand.synopsis}")
        run(*(flag in arguments for flag in flags))

    subcommand = Subcommand(name, " ".join(f"[{flag}]" for flag in flags), summary, check_and_run, lambda: flags)
    return subcommand


def install(shell: Any, subcommands: list[Subcommand], on_variables_changed: Callable[[], None]) -> None:
    table = {each.name: each for each in (*subcommands, with_flags("help", "This list.", lambda: print(_help(table))))}

    def safe(line: str) -> None:
        try:
            name, *arguments = _words(line) or ["status"]
        except ValueError as error:
            raise UsageError(f"%safe cannot read {line.strip()!r}: {error}.") from None
        if name not in table:
            raise UsageError(
                f"%safe does not know {name!r}. Use: {' | '.join(each.synopsis for each in table.values())}"
            )
        before = dict(shell.user_ns)
        try:
            table[name].run(arguments)
        finally:
            now = dict(shell.user_ns)
            if replaced := {name: value for name, value in before.items() if now.get(name, now) is not value}:
                _spare_from_finalizers(replaced, shell.user_ns)
            if replaced or now.keys() != before.keys():
                on_variables_changed()

    def complete(context: CompletionContext) -> SimpleMatcherResult:
        words = [SimpleCompletion(word, type="keyword") for word in _completions(table, context)]
        return {"completions": words, "suppress": bool(words)}

    safe.__doc__ = f"Safe Torch.\n\n{_help(table)}"
    shell.register_magic_function(safe, "line")
    shell.Completer.custom_matchers.append(context_matcher()(complete))


def statements_round_magic() -> tuple[int, int] | None:
    """How many of its cell's statements come before and after the running magic. None unless it is one by itself."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "run_line_magic":
        frame = frame.f_back
    if not (cell := frame and frame.f_back) or cell.f_code.co_name != "<module>":
        return None
    try:
        body = ast.parse("".join(linecache.getlines(cell.f_code.co_filename))).body
    except SyntaxError:
        return None
    rest = [statement for statement in body if (statement.end_lineno or 0) >= cell.f_lineno]
    return (len(body) - len(rest), len(rest) - 1) if rest and isinstance(rest[0], ast.Expr) else None


def _words(line: str) -> list[str]:
    """As a shell splits them: a comment begins only at the start of a word."""
    lexer, words = shlex.shlex(line, posix=True), []
    lexer.whitespace_split, lexer.commenters = True, ""
    for word in lexer:
        if word.startswith("#"):
            break
        words.append(word)
    return words


def _spare_from_finalizers(replaced: dict[Any, Any], namespace: dict[Any, Any]) -> None:
    """A rescued or loaded value refers to the same files as the one that it replaces, whose end could delete them."""
    from safe_torch.base import objects

    for found in objects.walk(replaced, skip=[namespace]):
        has_method = any(isinstance(vars(kind).get("__del__"), FunctionType) for kind in type(found.item).__mro__)
        if has_method or any(isinstance(each.__callback__, weakref.finalize) for each in _references_to(found.item)):
            _spared.append(found.item)


def _references_to(item: object) -> list[weakref.ref[Any]]:
    return [each for each in weakref.getweakrefs(item) if issubclass(type(each), weakref.ref)]  # and not proxies


def _help(table: dict[str, Subcommand]) -> str:
    width = max(len(each.synopsis) for each in table.values())
    return "\n".join(f"{each.synopsis:{width}}  {each.summary}" for each in table.values())


def _completions(table: dict[str, Subcommand], context: CompletionContext) -> list[str]:
    before, _, begun = context.text_until_cursor.rpartition(" ")
    magic, *finished = before.split() or [""]
    if magic != "%safe" or (finished and finished[0] not in table):
        return []
    choices = table[finished[0]].complete() if finished else table
    dashes = begun.removesuffix(context.token)  # IPython replaces only what follows them
    return sorted({word.removeprefix(dashes) for word in choices if word.startswith(begun) and word not in finished})
