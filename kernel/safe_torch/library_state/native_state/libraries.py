"""Native state of libraries other than torch."""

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
    own = (kind for kind in tree_util._registry if kind.__module__ == "__main__" or not is_installed(kind.__module__))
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


def _set_numpy_errors(numpy: Any, state: tuple[dict[str, str], Any]) -> None:
    numpy.seterr(**state[0])
    numpy.seterrcall(state[1])


SETTINGS = (
    Setting("jax's config", "jax", _jax_config, _set_jax_config),
    Setting("jax's tree types", "jax._src.tree_util", _jax_tree_types, _register_jax_tree_types, When.AFTER_VARIABLES),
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
