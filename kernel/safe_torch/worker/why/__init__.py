"""`%safe why` and `%safe repro`. All but their names is imported only when one is used."""

from safe_torch.worker.kernel.magic import Subcommand
from safe_torch.worker.services import Services

_FLAGS = ("--minutes", "--unconfined")
_OPTIONS = "[--minutes N] [--unconfined]"


def subcommands(services: Services) -> list[Subcommand]:
    def why(arguments: list[str]) -> None:
        from safe_torch.worker.why import commands

        commands.why(services, arguments)

    def repro(arguments: list[str]) -> None:
        from safe_torch.worker.why import commands

        commands.repro(services, arguments)

    return [
        Subcommand(
            "why", _OPTIONS, "Rerun the last failure, one change at a time, to find a cure.", why, lambda: _FLAGS
        ),
        Subcommand(
            "repro", f"FOLDER {_OPTIONS}", "Write a script that fails as the last cell did.", repro, lambda: _FLAGS
        ),
    ]
