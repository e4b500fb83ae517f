"""DuckDB opens its journal by name, so refusing writes to the database's own descriptor does not stop a commit."""

import gc
import os
from typing import Any

from safe_torch.worker.fixups.interface import Fixup, RestoreContext

_MAGIC, _MAGIC_AT = b"DUCK", 8


def _detach_stale_files(duckdb: Any, _: None, context: RestoreContext) -> None:
    refused = (entry for entry in context.descriptors if entry.refusal and entry.reads)
    stale = {entry.path for entry in refused if os.pread(entry.number, len(_MAGIC), _MAGIC_AT) == _MAGIC}
    if stale:
        # The collector does not track connections, but it does whatever holds them.
        held = gc.get_referents(*gc.get_objects())
        connections = {id(each): each for each in held if type(each) is duckdb.DuckDBPyConnection}
        context.afterwards.append(lambda: _detach(duckdb, [*connections.values(), duckdb], stale))


def _detach(duckdb: Any, connections: list[Any], stale: set[str]) -> None:
    """A connection whose main database it is gets closed. All are asked first, since that also ends its cursors."""
    for connection, name in [(each, name) for each in connections for name in _attached(duckdb, each, stale)]:
        try:
            connection.execute("pragma disable_checkpoint_on_shutdown")  # it would write stale tables
            connection.execute('detach database if exists "{}"'.format(name.replace('"', '""')))
        except duckdb.Error:
            connection.close()


def _attached(duckdb: Any, connection: Any, paths: set[str]) -> list[str]:
    try:
        rows = connection.cursor().execute("pragma database_list").fetchall()
    except duckdb.Error:  # it is closed already
        return []
    return [name for _, name, path in rows if path and os.path.realpath(path) in paths]


DUCKDB = Fixup("duckdb", _detach_stale_files)
