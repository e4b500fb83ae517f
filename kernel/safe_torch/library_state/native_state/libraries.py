"""Native state of libraries other than torch."""

import ctypes
import sys
from typing import Any

from safe_torch.base.words import listed
from safe_torch.library_state.native_state.setting import Setting, When
from safe_torch.variables.origins import is_installed
from safe_torch.variables.reasons import CannotMove

_MADE_IN_DUCKDB = """
    select table_name from duckdb_tables() where not internal
    union all select view_name from duckdb_views() where not internal
    union all select distinct function_name from duckdb_functions() where not internal
    union all select database_name from duckdb_databases() where not internal and database_name != 'memory'
"""


def _set_jax_config(jax: Any, values: dict[str, Any]) -> None:
    current = jax.config.values
    for name, value in values.items():
        if name in current and current[name] != value:
            jax.config.update(name, value)


def _jax_config(jax: Any) -> dict[str, Any]:
    """A device cannot be sent; its platform's name can."""
    return {name: getattr(value, "platform", value) for name, value in jax.config.values.items()}


def _jax_tree_types(tree_util: Any) -> list[tuple[type, Any, Any]]:
    own = filter(_is_the_users, tree_util._registry)
    return [(kind, tree_util._registry[kind].to_iter, tree_util._registry[kind].from_iter) for kind in own]


def _register_jax_tree_types(tree_util: Any, types: list[tuple[type, Any, Any]]) -> None:
    for kind, flatten, unflatten in types:
        if kind not in tree_util._registry:
            tree_util.register_pytree_node(kind, flatten, unflatten)


def _refuse_duckdb_tables(duckdb: Any) -> None:
    if names := [name for (name,) in duckdb.execute(_MADE_IN_DUCKDB).fetchall()]:
        raise CannotMove(f"it held {listed(names, 5)}")


def _duckdb_settings(duckdb: Any) -> dict[str, str]:
    return dict(duckdb.execute("select name, value from duckdb_settings()").fetchall())


def _set_duckdb_settings(duckdb: Any, values: dict[str, str]) -> None:
    for name, value in values.items() - _duckdb_settings(duckdb).items():
        duckdb.execute(f'set "{name}" = ?', [value])


def _open_figures(helpers: Any) -> dict[int, Any]:
    return {number: manager.canvas.figure for number, manager in helpers.Gcf.figs.items()}


def _order_figures(helpers: Any, figures: dict[int, Any]) -> None:
    """Each has opened itself on arrival, under a new number. The last one is the current figure."""
    helpers.Gcf.figs.clear()
    for number, figure in figures.items():
        figure.canvas.manager.num = number
        vars(figure).update({name: number for name in ("number", "_number") if name in vars(figure)})
        helpers.Gcf.set_active(figure.canvas.manager)


def _thread_limits(threadpoolctl: Any) -> dict[str, int]:
    return {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}


def _set_thread_limits(threadpoolctl: Any, limits: dict[str, int]) -> None:
    for pool in threadpoolctl.ThreadpoolController().lib_controllers:
        if limits.get(pool.filepath, pool.num_threads) != pool.num_threads:
            pool.set_num_threads(limits[pool.filepath])


class _NumbaGenerator(ctypes.Structure):
    """numba's own accessors leave out the normal number that it has drawn in advance."""

    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint * 624),
        ("has_normal", ctypes.c_int),
        ("normal", ctypes.c_double),
    )


def _numba_generators(helpers: Any) -> list[_NumbaGenerator]:
    addresses = helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()
    generators = list(map(_NumbaGenerator.from_address, addresses))
    if [(each.index, list(each.words)) for each in generators] != list(map(helpers.rnd_get_state, addresses)):
        raise CannotMove("this version of numba keeps it in another form")
    return generators


def _set_numba_generators(helpers: Any, states: list[bytes]) -> None:
    for generator, state in zip(_numba_generators(helpers), states, strict=True):
        ctypes.memmove(ctypes.byref(generator), state, len(state))


def _numba_overloads(templates: Any) -> list[tuple[Any, Any, dict[str, Any]]]:
    """What `overload` and `register_jitable` have registered for the user's code."""
    found = []
    for function, typed in templates.builtin_registry.globals:
        for template in getattr(typed, "templates", ()):
            overload = getattr(template, "_overload_func", None)
            if overload and any(_is_the_users(each) for each in (function, overload)):
                found.append((function, overload, {"jit_options": template._jit_options, "strict": template._strict}))
    return found


def _register_numba_overloads(_: Any, overloads: list[tuple[Any, Any, dict[str, Any]]]) -> None:
    for function, overload, options in overloads:
        sys.modules["numba.core.extending"].overload(function, **options)(overload)


def _is_the_users(definition: Any) -> bool:
    module = str(getattr(definition, "__module__", None))
    return module == "__main__" or not is_installed(module)


def _set_numpy_errors(numpy: Any, state: tuple[dict[str, str], Any]) -> None:
    numpy.seterr(**state[0])
    numpy.seterrcall(state[1])


SETTINGS = (
    Setting("jax's config", "jax", _jax_config, _set_jax_config),
    Setting("jax's tree types", "jax._src.tree_util", _jax_tree_types, _register_jax_tree_types, When.AFTER_VARIABLES),
    Setting(
        "numba's random state",
        "numba._helperlib",
        lambda helpers: list(map(bytes, _numba_generators(helpers))),
        _set_numba_generators,
        When.AFTER_THE_OLD_PROCESS,
    ),
    Setting(
        "numba's overloads",
        "numba.core.typing.templates",
        _numba_overloads,
        _register_numba_overloads,
        When.AFTER_VARIABLES,
    ),
    Setting("duckdb's default connection", "duckdb", _refuse_duckdb_tables),
    Setting("duckdb's settings", "duckdb", _duckdb_settings, _set_duckdb_settings),
    Setting("threadpoolctl's limits", "threadpoolctl", _thread_limits, _set_thread_limits),
    Setting("pyplot's open figures", "matplotlib._pylab_helpers", _open_figures, _order_figures, When.AFTER_VARIABLES),
    Setting(
        "numpy's error state",
        "numpy",
        lambda numpy: (numpy.geterr(), numpy.geterrcall()),
        _set_numpy_errors,
        When.AFTER_VARIABLES,
    ),
    Setting(
        "numpy's random state",
        "numpy.random",
        lambda random: random.get_state(legacy=False),
        lambda random, state: random.set_state(state),
        When.AFTER_THE_OLD_PROCESS,
    ),
)
