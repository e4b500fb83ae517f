"""Undo `install` in one place: its kernelspecs, the default, and whatever it set aside."""

import argparse
import os
import sys
from collections.abc import Iterator

from safe_torch.commands import default_kernel, kernelspecs, locations
from safe_torch.commands.default_kernel import ServerConfig, UnreadableConfig
from safe_torch.commands.kernelspecs import STOCK_NAME
from safe_torch.commands.locations import Location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    location, name = Location.chosen_by(arguments), arguments.name
    has_changed = False
    try:
        for change in _undo(location, name):
            print(change)
            has_changed = True
    except (OSError, UnreadableConfig) as error:
        reason = locations.in_words(error) if isinstance(error, OSError) else error
        print(f"safe-torch uninstall: {reason}", file=sys.stderr)
        return 1
    if not has_changed:
        print(f"Nothing to undo: `safe-torch install` has not put {name} in {location.data / 'kernels'}.")
    _say_what_files_at_exit(location, name)
    return 0


def _undo(location: Location, name: str) -> Iterator[str]:
    config = ServerConfig(location.config)  # first, so that a failure never leaves a default without its kernel
    if config.withdraw(name):
        yield f"The default in {config.path} is {config.default or 'unset'} again."
    for each in dict.fromkeys([name, STOCK_NAME]):
        folder = location.data / "kernels" / each
        if kernelspecs.remove(folder, name):
            yield f"Removed {folder}"
        if kernelspecs.restore(folder):
            yield f"Put the earlier {each} back in {folder}"
        elif os.path.lexists(kept := kernelspecs.set_aside(folder)) and not kernelspecs.installed_as(folder):
            yield f"{folder} has been replaced since, so it stays. The earlier one is in {kept}"


def _say_what_files_at_exit(location: Location, name: str) -> None:
    folder = kernelspecs.visible(locations.data_folders(location)).get(name)
    choice = default_kernel.in_force(locations.config_folders(location))
    if folder and kernelspecs.installed_as(folder):
        print(f"Another {name} is in {folder}. Uninstall it with the flags that installed it.")
    elif folder:
        print(f"{folder} stays, because `safe-torch install` did not write it.")
    elif choice and choice.name == name != STOCK_NAME:  # ipykernel serves python3 even with no spec
        print(f"Warning: {choice.file} still makes {name} the default. Remove it there.", file=sys.stderr)
