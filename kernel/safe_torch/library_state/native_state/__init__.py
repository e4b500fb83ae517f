"""State that no survey of modules can see, because the system or native code holds it.

To add a piece, write a `Setting` and list it in `process`, `pytorch` or `libraries`.
"""

from safe_torch.library_state.native_state import libraries, process, pytorch

# Their native state is known, so what the cells called in them need not be looked at.
LIBRARIES_WITH_SETTINGS = frozenset(
    {"builtins", "jax", "locale", "numpy", "random", "resource", "signal", "sqlite3", "torch"}
)
SETTINGS = (*process.SETTINGS, *pytorch.SETTINGS, *libraries.SETTINGS)
