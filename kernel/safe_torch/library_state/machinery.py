"""Modules whose state describes this process or a compiler's work, and which build it again when it is needed.

Moving such state would do harm, and naming it would bury what matters. Only patches to their functions and classes
are looked for. The list makes a move quieter and quicker; nothing depends on it for state to be found.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

from safe_torch.library_state.caches import for_this_move
from safe_torch.variables import origins
from safe_torch.variables.origins import globals_of, is_installed

_STANDARD = r"""
    _asyncio|_frozen_importlib\w*|_ctypes|_strptime|_warnings|posix|abc|asyncio|atexit|concurrent|ctypes|encodings|importlib|inspect|linecache|multiprocessing|os|pdb
    |pkgutil|platform|pydoc|re|selectors|signal|site|sre_\w+|subprocess|sysconfig|threading|typing|warnings
    |weakref|zipimport
"""
_PLUMBING = r"""
    billiard|cloudpickle|executing|ipywidgets|joblib\.externals|multiprocess|pexpect|psutil|pygments|stack_data|tornado
    |traitlets|wcwidth|zmq
"""
_COMPILERS_AND_DEVICES = r"""
    torch\.(_C|_decomp|_dynamo|_export|_functorch|_guards|_higher_order_ops|_inductor|_library|_meta_registrations
        |_ops|_prims|_prims_common|_refs|_subclasses|cuda|distributed|fx|jit|library|mtia|ops|xpu)
    |jax\._src|jaxlib|llvmlite|numba\.(core|cpython|np|typed)|triton
"""
_MACHINERY = re.compile(rf"({_STANDARD}|{_PLUMBING}|{_COMPILERS_AND_DEVICES})(\..*)?", re.VERBOSE)
_SETTINGS_AMONG_THEM = re.compile(r".*\._?config|traitlets\.config\.loader")


@for_this_move
def is_machinery(module: str) -> bool:
    is_listed = _MACHINERY.fullmatch(module) and not _SETTINGS_AMONG_THEM.fullmatch(module)
    return bool(is_listed) and module != "__main__" and is_installed(module)


globals_made_by_compilers = for_this_move(origins.globals_made_by_compilers)


def containers_in_machinery() -> Iterator[tuple[tuple[str, str], Any]]:
    """By module and name. Their contents stay behind, but what refers to one must find the new process's own."""
    if "argparse" in sys.modules:  # It is a string, and argparse knows it by its identity.
        yield ("argparse", "SUPPRESS"), sys.modules["argparse"].SUPPRESS
    for module in filter(is_machinery, list(sys.modules)):
        for name, value in list(globals_of(sys.modules[module]).items()):
            if type(value) in (dict, list, set) and not name.startswith("__"):
                yield (module, name), value
