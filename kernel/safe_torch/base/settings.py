"""The `SafeTorch` settings. A bad one never stops the kernel: it is named, and its default is used."""

import difflib
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_config_path, jupyter_data_dir
from traitlets import Bool, Float, Integer, TraitError, TraitType, Unicode, default
from traitlets.config import Configurable
from traitlets.config.loader import PyFileConfigLoader

_SECTION = "SafeTorch"
_CONFIG_FILES = ("jupyter_config", "safe_torch_config")


class Size(TraitType[int, int | str]):
    def validate(self, obj: Any, value: Any) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", str(value).strip().upper())
        if not match:
            raise TraitError("expected a size such as 512M or 1.5G")
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


class Seconds(Float[float, int | float]):
    def validate(self, obj: Any, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise TraitError("expected a number of seconds, zero or more")
        return float(value)


class SafeTorch(Configurable):
    report_dir = Unicode(help="Folder for report files.").tag(config=True)
    max_reports = Integer(100, min=1, help="Report files to keep; the oldest go first.").tag(config=True)
    snapshots = Bool(True, help="Keep a snapshot of the variables after each cell.").tag(config=True)
    checkpoint_seconds = Seconds(60, help="Take a checkpoint of a running cell this often. 0 is never.").tag(
        config=True
    )
    stall_seconds = Seconds(30, help="Explain a cell blocked for this long. 0 turns notices off.").tag(config=True)
    force_stop_seconds = Seconds(0, help="Force a cell that outlasts one interrupt by this long. 0 is never.").tag(
        config=True
    )
    memory_limit = Size(0, help="Stop a cell before the kernel uses more. 0 leaves it to the cgroup.").tag(config=True)
    undo_memory = Size("512M", help="Memory for the older snapshots that undo needs. 0 turns undo off.").tag(
        config=True
    )
    autosave_seconds = Seconds(0, help="Save the variables after this long idle. 0 is never.").tag(config=True)
    autosave_disk = Size("5G", help="Disk space for all of a user's autosaves.").tag(config=True)
    gpu_copy_limit = Size("4G", help="Host memory for copies of GPU tensors. 0 turns them off.").tag(config=True)
    gpu_copy_seconds = Seconds(2, help="Time to spend copying GPU tensors after a cell.").tag(config=True)
    unwind_seconds = Seconds(8, help="Time allowed for reading native stacks.").tag(config=True)
    recovery_seconds = Seconds(15, help="Give up on a recovery step that makes no progress for this long.").tag(
        config=True
    )
    use_proc = Bool(help="Use Linux's /proc. False is the reduced mode of other systems.").tag(config=True)
    proc_self = Unicode("/proc/self", help="Where `cgroup` and `mountinfo` are read, to find the limit.").tag(
        config=True
    )

    chosen: frozenset[str] = frozenset()  # the names of those that the user set, even if to the default

    @default("report_dir")
    def _default_report_dir(self) -> str:
        return str(Path(jupyter_data_dir(), "safe-torch", "reports"))

    @default("use_proc")
    def _default_use_proc(self) -> bool:
        return _has_proc()


def _has_proc() -> bool:
    return Path("/proc/self/task").is_dir()


def load_settings(arguments: Sequence[str]) -> tuple[SafeTorch, list[str]]:
    """The settings from Jupyter's config folders and the command line, and a sentence for each bad one."""
    settings, problems = SafeTorch(), list[str]()
    traits = settings.traits(config=True)
    for origin, section, name, value in (*_from_files(problems), *_from_command_line(arguments)):
        if section != _SECTION:
            if _resembles_ours(section):
                problems.append(f"{section}.{name} ({origin}) is ignored. Did you mean {_SECTION}.{name}?")
            continue
        if name not in traits:
            guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, traits, 1))
            problems.append(f"SafeTorch.{name} ({origin}) is not a setting.{guess}")
            continue
        try:
            is_text = isinstance(value, str) and not isinstance(traits[name], Size)
            setattr(settings, name, traits[name].from_string(value) if is_text else value)
            settings.chosen |= {name}
        except (TraitError, ValueError) as error:
            reason = str(error).rstrip(".")
            problems.append(f"SafeTorch.{name}={value!r} ({origin}): {reason}. Using {getattr(settings, name)}.")
    settings.use_proc = settings.use_proc and _has_proc()
    return settings, problems


def _resembles_ours(section: str) -> bool:
    letters = re.sub(r"[\W_]", "", section).lower()
    return letters.startswith("safetorch") or bool(difflib.get_close_matches(letters, ["safetorch"], cutoff=0.8))


def _from_files(problems: list[str]) -> Iterator[tuple[str, str, str, Any]]:
    for folder in reversed(jupyter_config_path()):
        for path in (Path(folder, stem + suffix) for stem in _CONFIG_FILES for suffix in (".py", ".json")):
            try:
                sections = _read(path) if path.is_file() else {}
            except Exception as error:  # a config file is the user's code, and may raise anything
                problems.append(f"{path} was skipped: {type(error).__name__}: {error}")
                continue
            for key, content in sections.items():
                section, _, name = key.partition(".")
                if isinstance(content, dict):
                    yield from ((str(path), key, name, value) for name, value in content.items())
                elif name:  # as on the command line
                    yield str(path), section, name, content
                elif _resembles_ours(key) or key in SafeTorch.class_trait_names(config=True):
                    problems.append(f"{key} ({path}) is ignored. A setting's full name is {_SECTION}.NAME.")


def _read(path: Path) -> dict[str, Any]:
    if path.suffix == ".json":
        return dict(json.loads(path.read_bytes()))  # from bytes, it allows for a byte-order mark
    return dict(PyFileConfigLoader(path.name, str(path.parent)).load_config())


def _from_command_line(arguments: Sequence[str]) -> Iterator[tuple[str, str, str, str]]:
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if match := re.fullmatch(r"--([\w-]+)\.([^=]*)(=(.*))?", argument, re.DOTALL):
            yield "command line", match[1], match[2], match[4] or "" if match[3] or following[:2] == "--" else following
