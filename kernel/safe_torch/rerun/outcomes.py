"""How a call's result or exception comes back from the child: as variables do in a move, through a file in memory."""

import ast
import contextlib
import functools
import io
import itertools
import marshal
import sys
import types
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from safe_torch.variables.load import load
from safe_torch.variables.save import save

_RESULT = "the result"
# After a fork each page that is touched is copied, and saving these would be a tenth of a short call's cost.
_PLAIN, _IS_PLAIN, _IS_SAVED = (type(None), bool, int, float, str), b"p", b"s"
_Position = tuple[int | None, int | None, int | None, int | None]  # first and last line, first and last column


@dataclass
class Returned:
    value: Any
    notes: list[str] = field(default_factory=list)  # of what came back changed


@dataclass
class Raised:
    error: BaseException


class _Place(NamedTuple):
    file: str
    function: str
    module: str
    position: _Position


class _Details(NamedTuple):
    """What pickling an exception leaves out. Other exceptions are given by their index."""

    kind: str
    text: str
    places: list[_Place]
    cause: int | None
    context: int | None
    hides_context: bool


def write(outcome: Returned | Raised, file: BinaryIO, callers_error: BaseException | None) -> None:
    """Each is in a tuple, since a class that is itself a saved variable is made anew."""
    if isinstance(outcome, Returned) and type(outcome.value) in _PLAIN:
        file.write(_IS_PLAIN + marshal.dumps(outcome.value))
        return
    file.write(_IS_SAVED)
    if isinstance(outcome, Returned):
        save({_RESULT: (outcome.value,)}, file)
        return
    chain = _chain_of(outcome.error, callers_error)
    index = {id(error): number for number, error in enumerate(chain)}
    values: dict[str, Any] = {"details": []}
    for number, error in enumerate(chain):
        values[f"error {number}"], values[f"class {number}"] = (error,), (type(error),)
        links = index.get(id(error.__cause__)), index.get(id(error.__context__)), error.__suppress_context__
        values["details"].append(_Details(type(error).__name__, _text_of(error), _places(error), *links))
    save(values, file)


def read(file: io.BufferedReader, from_fork: bool) -> Returned | Raised:
    if file.read(1) == _IS_PLAIN:
        return Returned(marshal.loads(file.read()))
    values: dict[str, Any] = {}
    losses = load(file, vars(sys.modules["__main__"]), into=values, from_fork=from_fork)
    if _RESULT in values:
        return Returned(values[_RESULT][0], losses.notes)
    if _RESULT in losses.lost:
        return Raised(TypeError(f"The isolated call ran, but its result cannot come back: {losses.lost[_RESULT]}."))
    chain = [_error_in(values, number, details) for number, details in enumerate(values["details"])]
    for error, details in zip(chain, values["details"], strict=True):
        links = {
            "__traceback__": _traceback(details.places),
            "__cause__": None if details.cause is None else chain[details.cause],
            "__context__": None if details.context is None else chain[details.context],
            "__suppress_context__": details.hides_context,
        }
        for name, value in links.items():
            object.__setattr__(error, name, value)  # it may be a frozen dataclass
    return Raised(chain[0])


def _chain_of(error: BaseException, callers_error: BaseException | None) -> list[BaseException]:
    chain, seen = [error], {id(error), id(callers_error)}
    for each in chain:  # It grows meanwhile.
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                chain.append(other)
    return chain


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # its own `__str__` failed
        return ""


def _error_in(values: dict[str, Any], number: int, details: _Details) -> BaseException:
    """One that holds something unpicklable still comes with its class and its text, as far as possible."""
    error: BaseException = RuntimeError(f"{details.kind}: {details.text}")
    if f"error {number}" in values:
        (error,) = values[f"error {number}"]
    elif f"class {number}" in values:
        (kind,) = values[f"class {number}"]
        with contextlib.suppress(TypeError):
            error = kind.__new__(kind, details.text)
            error.args = (details.text,)
            error.add_note("Its attributes could not be brought back from the isolated call.")
    return error


def _places(error: BaseException) -> list[_Place]:
    places, step = list[_Place](), error.__traceback__
    while step:
        code, module = step.tb_frame.f_code, str(step.tb_frame.f_globals.get("__name__"))
        positions = itertools.islice(code.co_positions(), max(step.tb_lasti, 0) // 2, None)
        position = next(positions, (None, None, None, None))
        if places or not module.startswith("safe_torch."):
            places.append(_Place(code.co_filename, code.co_name, module, (step.tb_lineno, *position[1:])))
        step = step.tb_next
    return places


def _traceback(places: list[_Place]) -> types.TracebackType | None:
    """Of real frames, so that every tool shows it. They have no variables."""
    following = None
    for place in reversed(places):
        try:
            eval(_code_that_fails_at(place), {"__name__": place.module, "__file__": place.file})
        except NameError as error:
            step = error.__traceback__ and error.__traceback__.tb_next
            assert step
            following = types.TracebackType(following, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return following


@functools.lru_cache(maxsize=64)
def _code_that_fails_at(place: _Place) -> types.CodeType:
    line, last_line, column, last_column = place.position
    line = max(line or 1, 1)
    name = ast.Name("undefined", ast.Load(), lineno=line, col_offset=0)
    if last_line and column is not None and last_column is not None and (last_line, last_column) >= (line, column):
        name.end_lineno, name.col_offset, name.end_col_offset = last_line, column, last_column
    code = compile(ast.Expression(name), place.file, "eval")
    return code.replace(co_name=place.function, co_qualname=place.function)
