"""The server's default kernel, in jupyter_server_config.json. The server does not read it from a `.d` folder."""

import ast
import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_SECTION, _KEY = "MappingKernelManager", "default_kernel_name"
# Each name that `install` made the default, with the default that it replaced. The server ignores this section.
_OUR_SECTION, _OUR_KEY = "SafeTorchInstall", "previous_defaults"
# Both weakest first. A subclass's section beats its parent's, whichever files they are in.
_SECTIONS = ("MultiKernelManager", "AsyncMultiKernelManager", _SECTION, "AsyncMappingKernelManager")
_FILE_STEMS = ("jupyter_config", "jupyter_server_config")


class UnreadableConfig(Exception):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} cannot be read ({reason}), so it was left as it is. Correct it, and try again.")


class ServerConfig:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "jupyter_server_config.json"
        self._settings = _read_json(self.path)
        self._previous: dict[str, str | None] = self._settings.pop(_OUR_SECTION, {}).get(_OUR_KEY, {})

    @property
    def default(self) -> str | None:
        return self._settings.get(_SECTION, {}).get(_KEY)

    def make_default(self, name: str) -> None:
        if self.default != name:
            self._forget(name)
            self._previous[name] = self.default
            self._set(name)
            self._save()

    def withdraw(self, name: str) -> bool:
        """True if the default changed. One that somebody has chosen since is kept."""
        if name not in self._previous:
            return False
        was_default, previous = self.default == name, self._forget(name)
        if was_default:
            self._set(previous)
        self._save()
        return was_default

    def _forget(self, name: str) -> str | None:
        """A later install that replaced this one now falls back on what this one replaced."""
        previous = self._previous.pop(name, name)
        self._previous = {other: previous if before == name else before for other, before in self._previous.items()}
        return previous

    def _set(self, name: str | None) -> None:
        section = self._settings.setdefault(_SECTION, {})
        section[_KEY] = name
        if name is None:
            del section[_KEY]
        if not section:
            del self._settings[_SECTION]

    def _save(self) -> None:
        settings = self._settings | ({_OUR_SECTION: {_OUR_KEY: self._previous}} if self._previous else {})
        if settings or self.path.is_symlink():
            _replace(self.path.resolve(), json.dumps(settings, indent=2) + "\n")
        else:
            self.path.unlink()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise UnreadableConfig(path, getattr(error, "strerror", error)) from None
    if not isinstance(settings, dict):
        raise UnreadableConfig(path, "it is not a JSON object")
    for section in (*_SECTIONS, _OUR_SECTION):
        if not isinstance(settings.get(section, {}), dict):
            raise UnreadableConfig(path, f"{section} is not a JSON object")
    if not isinstance(settings.get(_OUR_SECTION, {}).get(_OUR_KEY, {}), dict):
        raise UnreadableConfig(path, f"{_OUR_SECTION}.{_OUR_KEY} is not a JSON object")
    return settings


def _replace(path: Path, text: str) -> None:
    """Whole or not at all, and with the same owner and mode: the file may hold the server's password."""
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(partial, "x") as file:
            if path.exists():
                shutil.copymode(path, partial)
                with contextlib.suppress(PermissionError):
                    os.chown(partial, path.stat().st_uid, path.stat().st_gid)
            file.write(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Choice(NamedTuple):
    name: str | None  # None when a .py file computes it
    file: Path


def in_force(config_folders: list[Path]) -> Choice | None:
    """The setting that a server with these folders, highest priority first, ends up with."""
    choices: dict[str, Choice] = {}
    for stem in _FILE_STEMS:
        for folder in reversed(config_folders):
            for file, reader in ((folder / f"{stem}.py", _set_in_python), (folder / f"{stem}.json", _set_in_json)):
                with contextlib.suppress(OSError, SyntaxError, ValueError, UnreadableConfig):  # as the server does
                    choices |= {section: Choice(name, file) for section, name in reader(file)}
    return next((choices[section] for section in reversed(_SECTIONS) if section in choices), None)


def _set_in_json(file: Path) -> Iterator[tuple[str, str | None]]:
    settings = _read_json(file)
    return ((section, str(settings[section][_KEY])) for section in _SECTIONS if _KEY in settings.get(section, {}))


def _set_in_python(file: Path) -> Iterator[tuple[str, str | None]]:
    """Parsed, never run: it is written for the server's environment, and we may be root."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Assign([ast.Attribute(ast.Attribute(_, section), key)], value) if key == _KEY:
                yield section, str(value.value) if isinstance(value, ast.Constant) else None
