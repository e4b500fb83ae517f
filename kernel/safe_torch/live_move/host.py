"""What the program around a namespace adds to a move. Both ends must describe it alike."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safe_torch.library_state.native_state import SETTINGS
from safe_torch.library_state.native_state.setting import Setting
from safe_torch.live_move.conversation import Call


@dataclass
class Host:
    namespace: dict[Any, Any]
    own_settings: Sequence[Setting] = ()
    # Containers that are compared and moved like the state inside modules, by the name that they are reported under.
    registries: Callable[[], Mapping[str, Any]] = dict
    # When its process started, by the wall clock.
    started: float = 0.0
    pid: int = field(default_factory=os.getpid)
    # The text of what ran in the namespace before the first cell.
    start_up_code: Callable[[], list[str]] = list
    # Calls that restore what is neither a variable nor a setting, by the name under which each is reported if it fails.
    extras: Callable[[], Mapping[str, Call]] = dict
    settings: dict[str, Setting] = field(init=False)

    def __post_init__(self) -> None:
        self.settings = {setting.name: setting for setting in (*SETTINGS, *self.own_settings)}
