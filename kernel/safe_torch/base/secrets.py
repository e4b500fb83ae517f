"""The one place that masks secrets, for all that may leave the notebook: report files, Markdown and the server's log.

A secret is known by its value (it was in the environment), by its name (`password=...`), or by its shape (`hf_...`).
Every repetition that a search could restart inside is bounded, since the text is untrusted.
"""

import copy
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, TypeVar
from urllib.parse import quote

MASK = "***"
_T = TypeVar("_T")

_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|secret|token|apikey)|secrets|credentials?|auth|authorization|cookie|pw|pass|pat"
    r"|(api|access|account|private|secret|signing|encryption|licen[cs]e|master|client|subscription) ?key"
)
# As the last word, these say that the value is about a secret and is not one. As the first, that it is a model's token.
_ABOUT = re.compile(
    r".* (path|file|dir|url|uri|endpoint|sock|ids?|type|name|mode|method|len|length|size|count|index|idx|limit|pattern)"
    r"|(pad|eos|bos|unk|sep|cls|mask|start|stop|end|next|max|min|num|n|is|has|disable|no)( \w+)* token"
    r"|(first|second|last|forward|backward|one|two|single|multi|low|high|band) pass|pass .*|pat"
)
_KEY_WORD = re.compile(r"(.* )?(key|sig|signature|pwd)( \d+)?")  # everyday words, so the value must look the part
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?!/.*/)[\w+/=%-]{16,}")
_NOT_A_SECRET = re.compile(r"(?i:true|false|none|null|yes|no|on|off)|\W*|\$?\{\w*\}|\$[A-Z_]+|%s")

# Each of those names holds one of these, which are far quicker to look for in a flood of output.
_NAME_HINTS = ("pass", "pw", "pat", "secret", "token", "key", "credential", "auth", "cookie", "sig", "login")

_STRING = r"""[bfru]{0,2}(?:"(?:[^"\\\n]|\\.){0,4000}(?:"|$)|'(?:[^'\\\n]|\\.){0,4000}(?:'|$))"""
_NAMED = re.compile(
    r"(?<![\w-])(?P<name>[\w-]{2,80})"
    rf"(?=(?P<link>\\?['\"]?\]?(?:: \w{{1,20}} = | ?(?:==?|:) ?| |(?=\()))"
    rf"(?P<value>(?:\w{{0,40}}\()?(?:{_STRING}, ?){{0,3}}{_STRING}"
    r"|(?P<bare>(?:(?i:bearer|basic|token|digest) )?[^\s'\"&;,()\[\]<>]{1,4000})))",
    re.MULTILINE,
)
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|gh[pousr]|github_pat|npm|gsk|r8|[sr]k_live|[sr]k_test|wandb_v1)_(?=\w{0,40}[A-Z\d])\w{20,}"
    r"|(?:sk|glpat|xox[abeprs]|xai|pypi|nvapi)-(?=[\w-]{0,40}[A-Z\d])[\w-]{20,}|(?:AKIA|ASIA)[A-Z\d]{16}\b"
    r"|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|dapi[\da-f]{32}|eyJ[\w-]{8,400}\.eyJ[\w.-]*)"
    r"|(?<=[Bb]earer )(?=[\w.~+/=-]{0,40}[A-Z\d])[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
    r"|(?<=PRIVATE KEY-----)(?:(?:\\n|\s){1,4}[A-Za-z\d+/=]{16,}){1,200}(?:(?:\\n|\s)[A-Za-z\d+/=]{1,15}(?=\\n-|\s-))?"
    r"|(?m:^(?=.{0,63}[a-z])(?=.{0,63}[A-Z])[A-Za-z\d+/]{64}$)"  # a line of a private key whose heading was cut off
)
_IN_URL = re.compile(
    r"(?<=\w://)[^\s:/@'\"]{0,200}:(?!\d{1,5}/)(?P<password>[^\s'\"]{1,400})@|(?<=\w://)(?P<token>[\w%.-]{20,400})@"
)

_SHORTEST, _LONG = 4, 8  # a value shorter than `_LONG` is masked only as a whole word
# These fields name code, or are fixed words. A weak password such as "torch" must not blot out a stack.
_STRUCTURE = frozenset(
    {"function", "file", "library", "package", "libraries", "extension_modules", "packages_called", "versions"}
    | {"kind", "time", "signal", "rule", "certainty", "outcome", "wait_kind", "role", "region", "access", "sender"}
    | {"traits", "limit_source", "unwound_by", "instruction"}
)

_learnt: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, argument or header called `name` gives `value` away as a secret."""
    if _NOT_A_SECRET.fullmatch(value):
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
    phrase = " ".join(words)
    if _ABOUT.fullmatch(phrase):
        return False
    pairs = [f"{first} {second}" for first, second in pairwise(words)]
    if any(_SECRET_WORD.fullmatch(word) for word in words + pairs) or words[1:][-1:] == ["pwd"]:
        return True
    return bool(_KEY_WORD.fullmatch(phrase) and _LIKE_A_KEY.fullmatch(value))


def found_in(environment: Mapping[str, str]) -> list[str]:
    """The values to mask wherever they turn up."""
    named = [value for name, value in environment.items() if is_secret(name, value) and not os.path.exists(value)]
    in_urls = [match[match.lastgroup or 0] for value in environment.values() for match in _IN_URL.finditer(value)]
    return named + in_urls


def watch_environment(tell: Callable[[list[str]], None]) -> None:
    """Tells of each secret as it is set, since the cell that sets one may be the cell that dies.

    `os.environ` writes through `os.putenv`. An audit hook would see the same, and slow every other audited call.
    """
    putenv = os.putenv

    @functools.wraps(putenv)
    def watched(name: Any, value: Any, /) -> None:
        putenv(name, value)
        if found := found_in({os.fsdecode(name): os.fsdecode(value)}):
            learn(found)
            tell(found)

    os.putenv = watched


def learn(values: list[str]) -> None:
    """Secrets of another process's environment. Those of this process's are always masked."""
    _learnt.update(values)


def mask(text: str) -> str:
    return _Masker().text(text)


def mask_source(code: str) -> str:
    """As `mask`, but `token=my_token` is code, and stays."""
    return _Masker().text(code, is_code=True)


def mask_value(name: str, shown: str) -> str:
    """A variable's value, as it would be shown. Call this before shortening it."""
    return MASK if is_secret(name, shown.strip("'\"")) else mask(shown)


def mask_fields(record: _T) -> _T:
    """A copy of a dataclass, such as an `Incident`, with all its text masked at any depth."""
    masked: _T = _Masker().field("", record)
    return masked


class MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return mask(super().format(record))


class _Masker:
    def __init__(self) -> None:
        values = {
            line.strip() for value in (*_learnt.copy(), *found_in(os.environ.copy())) for line in value.splitlines()
        }
        forms = {form for value in values for form in (value, quote(os.fsencode(value), safe=""), repr(value)[1:-1])}
        self._values = sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)

    def field(self, name: str, value: Any) -> Any:
        if not value or name in _STRUCTURE:
            return value
        if isinstance(value, str):
            return self.text(value, is_code=name == "source")
        if name == "last_words":  # a private key spans lines
            return self.text("\n".join(value)).split("\n")
        if type(value) in (list, tuple):
            return type(value)(self.field(name, each) for each in value)
        if isinstance(value, dict):
            return {key: self.field(name, each) for key, each in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            masked = copy.copy(value)  # which keeps attributes that are not fields
            for each in dataclasses.fields(value):
                object.__setattr__(masked, each.name, self.field(each.name, getattr(value, each.name)))
            return masked
        return value

    def text(self, text: str, is_code: bool = False) -> str:
        spans = [span for value in self._values for span in _occurrences(value, text)]
        spans += [match.span() for match in _SHAPES.finditer(text)]
        spans += [match.span(match.lastgroup or 0) for match in _IN_URL.finditer(text)] if "://" in text else []
        spans += _named_values(text, is_code)
        pieces: list[str] = []
        done = 0
        for start, end in sorted(spans):
            if start > done or not pieces:
                pieces += [text[done:start], MASK]
            done = max(done, end)
        return "".join(pieces) + text[done:]


def _occurrences(value: str, text: str) -> list[tuple[int, int]]:
    if value[:_LONG] not in text:
        return []
    if len(value) < _LONG:
        return [match.span() for match in re.finditer(rf"(?<!\w){re.escape(value)}(?!\w)", text)]
    spans = []
    for match in re.finditer(f"(?={re.escape(value[:_LONG])})", text):
        start = match.start()
        end = start + len(os.path.commonprefix([value, text[start : start + len(value)]]))  # noqa: RUF071
        if end - start == len(value) or re.match(r"$|\n|\.\.\.|…", text[end : end + 3]):  # it may have been cut short
            spans.append((start, end))
    return spans


def _named_values(text: str, is_code: bool) -> list[tuple[int, int]]:
    if not any(map(text.lower().__contains__, _NAME_HINTS)):
        return []
    is_python = is_code and not text.lstrip().startswith(("!", "%"))
    literals = [match.span() for match in re.finditer(rf"{_STRING}|#.*", text)] if is_python else []
    spans = []
    for match in _NAMED.finditer(text):
        name, link, value, (start, end) = match["name"], match["link"], match["value"], match.span("value")
        if link.endswith(" ") and not link.strip("\\'\"] ") and not name.startswith("--"):
            continue  # two words of a sentence
        if not match["bare"]:
            name = "password" if name.lower() == "login" and value.startswith("(") else name
            for string in re.finditer(_STRING, value):
                inside = string[0].lstrip("bfru")[1:].removesuffix(string[0].lstrip("bfru")[0])
                if is_secret(name, inside):
                    first = start + string.start() + len(string[0]) - len(string[0].lstrip("bfru")) + 1
                    spans.append((first, first + len(inside)))
            continue
        is_expression = is_python and not any(first <= start < last for first, last in literals)
        is_expression = is_expression or text[end : end + 1] in ("(", "[") or value.startswith((":", "--"))
        is_parsers_word = name.lower() == "token" and ":" in link and not _LIKE_A_KEY.fullmatch(value)
        if is_secret(name, value) and not is_expression and not is_parsers_word:
            spans.append((start, end))
    return spans
