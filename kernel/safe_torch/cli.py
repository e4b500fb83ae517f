"""The `safe-torch` command: a subcommand, or with `-f FILE` the kernel itself."""

import importlib
import sys

from safe_torch import __version__

_COMMANDS = {
    "install": "make the kernel known to Jupyter",
    "uninstall": "undo install",
    "doctor": "check which protections work on this machine",
    "explain": "say what a crash log or a saved report means",
}


def main() -> int:
    arguments = sys.argv[1:]
    if any(argument.partition("=")[0] in ("-f", "--f") for argument in arguments) and arguments[0] not in _COMMANDS:
        from safe_torch.supervisor.launch import run_kernel

        return run_kernel(arguments)
    return _run_command(arguments)


def _run_command(arguments: list[str]) -> int:
    import argparse  # kept off the kernel's start-up path

    parser = argparse.ArgumentParser(
        prog="safe-torch",
        description="A Jupyter kernel in which a crash is no worse than an exception.",
        epilog="Jupyter starts the kernel as: safe-torch -f CONNECTION_FILE [--SafeTorch.NAME=VALUE ...]",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if arguments[:1] == [name]:
            command = importlib.import_module(f"safe_torch.commands.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    parsed = parser.parse_args(arguments)
    return parsed.run(parsed)
