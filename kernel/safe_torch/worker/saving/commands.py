"""`%safe save` and `%safe load`, and what they say."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping

from IPython.core.error import UsageError

from safe_torch.base.words import counted, listed, plain, size_in_words
from safe_torch.protocol.steps import Report, Step, variable_name
from safe_torch.worker.saving import reading
from safe_torch.worker.saving.autosave import Autosave
from safe_torch.worker.saving.autosaves import moment_in_words
from safe_torch.worker.saving.child import fork_the_worker
from safe_torch.worker.saving.state_file import Refused, Saved
from safe_torch.worker.saving.writing import FileWriter, versions_of
from safe_torch.worker.services import Services

_QUIET_SECONDS, _REDRAW_SECONDS = 0.5, 0.2
_MOST_REASONS, _MOST_NAMES = 20, 1000
_LIBRARY_STATE = "State inside libraries and modules, such as seeds, settings and patches,"


def save(services: Services, arguments: list[str]) -> None:
    if len(arguments) != 1 or not arguments[0] or arguments[0].startswith("-"):
        raise UsageError("%safe save needs one file name. Use: %safe save FILE")
    (name,), made_in = arguments, services.origins.cells_now()
    writer = FileWriter(
        services.shell, services.gpu_copies, made_in, services.settings.recovery_seconds, fork_the_worker
    )
    with _refusing(f"Nothing was saved to {name}"), _ProgressLine() as line:
        manifest, size = writer.write(os.path.expanduser(name), line.for_("Saving"))
    _say(
        f"Saved {counted(len(manifest.saved), 'variable')} to {name} ({size_in_words(size)}).",
        *_with_reasons("Left out", manifest.lost, made_in),
        *manifest.notes,
        f"{_LIBRARY_STATE} is not saved.",
    )


def load(services: Services, autosave: Autosave, arguments: list[str]) -> None:
    if len(arguments) > 1 or (arguments and (not arguments[0] or arguments[0].startswith("-"))):
        raise UsageError("%safe load takes one file name, or none for the autosave. Use: %safe load [FILE]")
    name = arguments[0] if arguments else autosave.file_to_load()
    path, namespace = os.path.abspath(os.path.expanduser(name)), services.shell.user_ns
    with (
        _refusing(f"Nothing was loaded from {name}"),
        contextlib.closing(Saved(path)) as saved,
        _ProgressLine(saved.size) as line,
    ):
        saved.verify(lambda size: line.for_("Checking")(Step(""), size))
        skip = reading.steps_to_skip(saved, namespace, services.settings.recovery_seconds, line.for_("Trying"))
        losses, replaced = reading.load_into(namespace, saved, skip, line.for_("Loading"), services.gpu_copies.devices)
    contents = saved.contents
    not_loaded = {name: why for name, why in losses.lost.items() if name not in contents.left_out}
    if not not_loaded:
        autosave.note_loaded(path)
    source = name if arguments else "the autosave"
    _say(
        f"Loaded {counted(len(losses.loaded), 'variable')} from {source}, saved {moment_in_words(contents.time)}.",
        *_replaced_in_words(list(map(variable_name, replaced))),
        *_with_reasons("Could not be loaded", not_loaded, contents.made_in),
        *_with_reasons("Left out when it was saved", contents.left_out, contents.made_in),
        *losses.notes,
        *_changed_versions(contents.versions, versions_of(losses.libraries)),
        f"{_LIBRARY_STATE} was not saved.",
        "Loading runs code from the file, so load only files that you trust.",
    )


@contextlib.contextmanager
def _refusing(outcome: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise UsageError(plain(f"{outcome}: {refusal}.")) from None
    except OSError as error:
        raise UsageError(plain(f"{outcome}: {error.strerror or error}.")) from None
    except KeyboardInterrupt:
        raise UsageError(plain(f"{outcome}: you pressed Stop.")) from None


def _say(*lines: str) -> None:
    print("\n".join(plain(line, 100_000) for line in lines))


def _with_reasons(heading: str, reasons: Mapping[str, str], made_in: Mapping[str, int]) -> list[str]:
    labels = [f"{name} (from In[{made_in[name]}])" if made_in.get(name) else name for name in reasons]
    lines = [f"  {label}: {why}" for label, why in zip(labels[:_MOST_REASONS], reasons.values(), strict=False)]
    rest = [f"  also {listed(labels[_MOST_REASONS:], _MOST_NAMES)}"] if labels[_MOST_REASONS:] else []
    return [f"{heading}:", *lines, *rest] if reasons else []


def _replaced_in_words(names: list[str]) -> list[str]:
    return [f"Replaced: {listed(names, _MOST_NAMES)}. `%safe undo` takes the load back."] if names else []


def _changed_versions(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    changes = [f"{name} {then[name]} is now {now[name]}" for name in now if then.get(name, now[name]) != now[name]]
    return [f"Changed since the save: {listed(changes, _MOST_NAMES)}."] if changes else []


class _ProgressLine:
    """One line that is drawn over itself, and rubbed out at the end. Quick work shows none."""

    def __init__(self, total: int = 0) -> None:
        self._of_total = f" of {size_in_words(total)}" if total else ""
        self._due, self._width = time.monotonic() + _QUIET_SECONDS, 0

    def for_(self, doing: str) -> Report:
        def report(step: Step, size: int) -> None:
            if time.monotonic() >= self._due:
                now = {"variable": f", now {step.name}", "import": f", importing {step.name}"}.get(step.kind, "")
                self._draw(plain(f"{doing}: {size_in_words(size)}{self._of_total} so far{now}.", 100))

        return report

    def _draw(self, text: str) -> None:
        print(f"\r{text:{self._width}}", end="" if text else "\r", flush=True)
        self._due, self._width = time.monotonic() + _REDRAW_SECONDS, len(text)

    def __enter__(self) -> "_ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._draw("")
