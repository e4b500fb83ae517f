"""One line of the doctor's answer."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class Check:
    verdict: Literal["ok", "warn", "FAIL"]  # FAIL: a crash would cost more than one cell
    topic: str
    found: str
    remedy: str = ""
