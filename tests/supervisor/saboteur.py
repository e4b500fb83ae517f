"""A kernel whose supervisor raises, once, in the step that the file `sabotage` names.

Every function of the changeovers and the watches is a step. Each one that runs is listed in the file `steps`.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

from safe_torch.supervisor import launch

PACKAGES = ("recovery", "watch", "reporting")
MODULES = ("front.answers", "front.debug_session", "snapshots.store", "snapshots.retention", "snapshots.sizes")
ORDER, STEPS = Path("sabotage").absolute(), Path("steps").absolute()


def sabotaged(function, name):
    def pass_through():
        with STEPS.open("a") as file:
            print(name, file=file)
        if ORDER.exists() and ORDER.read_text() == name:
            ORDER.unlink()
            raise ZeroDivisionError(name)

    @functools.wraps(function)
    def plain(*arguments, **keywords):
        pass_through()
        return function(*arguments, **keywords)

    @functools.wraps(function)
    async def awaited(*arguments, **keywords):
        pass_through()
        return await function(*arguments, **keywords)

    return awaited if inspect.iscoroutinefunction(function) else plain


def modules():
    yield from (f"safe_torch.supervisor.{name}" for name in MODULES)
    for package in (importlib.import_module(f"safe_torch.supervisor.{name}") for name in PACKAGES):
        yield from (found.name for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."))


if __name__ == "__main__":
    for module in map(importlib.import_module, modules()):
        classes = [each for each in vars(module).values() if inspect.isclass(each)]
        for owner in (module, *(each for each in classes if each.__module__ == module.__name__)):
            for name, function in list(vars(owner).items()):
                if inspect.isfunction(function) and function.__module__ == module.__name__ and name[:2] != "__":
                    step = f"{module.__name__.removeprefix('safe_torch.supervisor.')}:{function.__qualname__}"
                    setattr(owner, name, sabotaged(function, step))
    sys.exit(launch.run_kernel(sys.argv[1:]))
