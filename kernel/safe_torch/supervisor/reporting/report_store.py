"""Report files: private to the user, whole or absent, and bounded in number."""

import contextlib
import datetime
import hashlib
import os
import tempfile
from pathlib import Path

from safe_torch.base.incident import Incident
from safe_torch.base.secrets import mask_fields
from safe_torch.report.json_format import from_json, to_json

_PATTERN = "report-????????T??????.??????Z-*.json"
_HISTORY = 20
_LARGEST = 4 << 20


class ReportStore:
    def __init__(self, folder: str, most: int, notebook: str) -> None:
        self._folder, self._most = Path(os.path.abspath(os.path.expanduser(folder))), most
        self._unseen = self._folder / f".unseen-{hashlib.sha256(os.fsencode(notebook)).hexdigest()[:16]}"
        self._parsed: dict[Path, Incident] = {}

    def save(self, incident: Incident) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._folder / f"report-{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}Z-{os.getpid()}.json"
        with tempfile.NamedTemporaryFile("w", dir=self._folder, prefix=".partial-", delete=False) as file:  # mode 0600
            try:
                file.write(to_json(mask_fields(incident)))
                file.flush()
                os.replace(file.name, path)
            except OSError:
                os.unlink(file.name)
                raise
        for old in self._paths()[: -self._most]:
            old.unlink(missing_ok=True)
        return path

    def history(self) -> list[Incident]:
        """The latest reports, oldest first, each with its culprit thread alone."""
        paths = self._paths()[-_HISTORY:]
        for path in set(paths) - set(self._parsed):
            with contextlib.suppress(OSError, ValueError):
                if path.stat().st_size < _LARGEST:
                    incident = self._parsed[path] = from_json(path.read_text())
                    incident.threads, incident.libraries = [t for t in incident.threads if t is incident.culprit], []
        self._parsed = {path: self._parsed[path] for path in paths if path in self._parsed}
        return list(self._parsed.values())

    def mark_unseen(self, path: Path) -> None:
        """For the next kernel of this notebook to mention."""
        with contextlib.suppress(OSError):
            self._unseen.touch(0o600)
            self._unseen.write_text(path.name)

    def take_unseen(self) -> tuple[Incident, Path] | None:
        try:
            path = self._folder / Path(self._unseen.read_text()).name
            self._unseen.unlink()
            return from_json(path.read_text()), path
        except (OSError, ValueError):
            return None

    def _paths(self) -> list[Path]:
        try:
            return sorted(self._folder.glob(_PATTERN))
        except OSError:
            return []
