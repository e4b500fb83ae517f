"""Say which protections work on this machine, by crashing a real kernel, and how to mend the rest."""

import argparse
import platform
import sys
import textwrap

from safe_torch import __version__
from safe_torch.base.settings import load_settings
from safe_torch.base.words import counted, plain
from safe_torch.commands.checkup import gpu_trial, protections, surroundings, system
from safe_torch.commands.checkup.check import Check
from safe_torch.commands.checkup.trial import run_trial

_WIDTH, _INDENT = 110, 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if a crash is caught and the variables come back, and with 1 if not."


def run(arguments: argparse.Namespace) -> int:
    print(f"Safe Torch {__version__} on Python {platform.python_version()} ({sys.executable})")
    print("Starting a kernel and crashing it...\n", flush=True)
    settings, problems = load_settings([])
    checks = [
        *system.checks(settings),
        *protections.checks(run_trial(), settings),
        *gpu_trial.checks(),
        surroundings.shared_memory(),
        *surroundings.settings(problems),
        surroundings.report_folder(settings.report_dir),
        *surroundings.error_logs(settings.report_dir),
        *surroundings.kernels(),
    ]
    print(*map(_render, checks), sep="\n")
    verdicts = [check.verdict for check in checks]
    if "FAIL" in verdicts:
        print("\nNot protected: a native crash here costs more than one cell.")
        return 1
    warnings = f", with {counted(verdicts.count('warn'), 'warning')}" if "warn" in verdicts else ""
    print(f"\nProtected{warnings}: a native crash here costs one cell.")
    return 0


def _render(check: Check) -> str:
    lines = _wrap(check.found) + (_wrap(f"Remedy: {check.remedy}") if check.remedy else [])
    return f"{check.verdict:6}{check.topic}".ljust(_INDENT) + f"\n{' ' * _INDENT}".join(lines)


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(plain(text), _WIDTH - _INDENT, break_long_words=False, break_on_hyphens=False)
