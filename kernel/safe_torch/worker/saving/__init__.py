"""`%safe save`, `%safe load` and autosave.

state_file.py   the file: its layout, its checksums, and replacing it in one step
child.py        a throwaway child that is started again without the step that crashed or hung it
writing.py      saves the variables through such a child
reading.py      tries a load in such a child, and then loads
commands.py     the two commands and their words
autosave.py     when to save unasked; `autosaves.py` keeps the files within bounds

Only this module and `autosave` are imported at start-up.
"""

import glob
import os
from typing import TYPE_CHECKING

from safe_torch.worker.kernel.magic import Subcommand
from safe_torch.worker.saving.autosave import Autosave

if TYPE_CHECKING:
    from safe_torch.worker.services import Services


def subcommands(services: "Services") -> list[Subcommand]:
    autosave = Autosave(services)

    def save(arguments: list[str]) -> None:
        from safe_torch.worker.saving import commands

        commands.save(services, arguments)

    def load(arguments: list[str]) -> None:
        from safe_torch.worker.saving import commands

        commands.load(services, autosave, arguments)

    return [
        Subcommand("save", "FILE", "Write the variables to a file, for a later kernel.", save, _saved_files),
        Subcommand("load", "[FILE]", "Add those of a file that you trust, or of the autosave.", load, _saved_files),
    ]


def _saved_files() -> list[str]:
    from safe_torch.worker.saving.state_file import is_a_save

    return [name for name in glob.glob("*")[:1000] if os.path.isfile(name) and is_a_save(name)]
