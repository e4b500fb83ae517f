"""What every message is made of."""

import typing
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")


class Tagged(msgspec.Struct, frozen=True, tag=True):
    pass


class AnsweredWith(Tagged, Generic[T], frozen=True):
    """A question for the worker, with the type of its answer."""

    def read_answer(self, answer: Any) -> T | None:
        shape = typing.get_args(vars(type(self))["__orig_bases__"][0])[0]
        return None if answer is None else msgspec.convert(answer, shape, str_keys=True)
