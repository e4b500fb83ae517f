"""`%safe`. One table of subcommands drives dispatch, help and completion."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher
from IPython.core.error import UsageError

from safe_torch.protocol import messages
from safe_torch.worker.kernel.output import OutputWriter

Change = Literal["refresh", "rescue"]


class Subcommand(NamedTuple):
    words: str  # all that follows `%safe`
    summary: str
    run: Callable[[], None]


def install(shell: Any, writer: OutputWriter, request_change: Callable[[Change], None]) -> None:
    def tell(event: messages.Event) -> Callable[[], None]:
        return lambda: writer.write_event(event)

    table: list[Subcommand] = [
        Subcommand("status", "Whether the variables are protected, and the last failure.", tell(messages.ShowStatus())),
        Subcommand("report", "The last report again.", tell(messages.ShowReport(markdown=False))),
        Subcommand("report --markdown", "The same as a bug report to paste.", tell(messages.ShowReport(markdown=True))),
        Subcommand("refresh", "When this cell ends, move to a fresh process.", lambda: request_change("refresh")),
        Subcommand("rescue", "Go back to the checkpoint of the cell that failed.", lambda: request_change("rescue")),
        Subcommand("help", "This list.", lambda: print(_help(table))),
    ]

    def safe(line: str) -> None:
        _find(table, line).run()

    def complete(context: CompletionContext) -> SimpleMatcherResult:
        words = [SimpleCompletion(word, type="keyword") for word in _completions(table, context)]
        return {"completions": words, "suppress": bool(words)}

    safe.__doc__ = f"Safe Torch.\n\n{_help(table)}"
    shell.register_magic_function(safe, "line")
    shell.Completer.custom_matchers.append(context_matcher()(complete))


def _find(table: list[Subcommand], line: str) -> Subcommand:
    typed = line.partition("#")[0].split() or ["status"]
    for subcommand in table:
        if subcommand.words.split() == typed:
            return subcommand
    usage = " | ".join(f"%safe {subcommand.words}" for subcommand in table)
    raise UsageError(f"%safe does not know {line.strip()!r}. Use: {usage}")


def _help(table: list[Subcommand]) -> str:
    width = max(len(subcommand.words) for subcommand in table)
    return "\n".join(f"%safe {subcommand.words:{width}}  {subcommand.summary}" for subcommand in table)


def _completions(table: list[Subcommand], context: CompletionContext) -> list[str]:
    before, _, begun = context.text_until_cursor.rpartition(" ")
    magic, *finished = before.split() or [""]
    if magic != "%safe":
        return []
    choices = (subcommand.words.split() for subcommand in table)
    rests = (words[len(finished) :] for words in choices if words[: len(finished)] == finished)
    dashes = begun.removesuffix(context.token)  # IPython replaces only what follows them
    return sorted({rest[0].removeprefix(dashes) for rest in rests if rest and rest[0].startswith(begun)})
