"""Scripts as places to experiment in, for the changes that need a process of their own."""

import os
from dataclasses import dataclass, field

from safe_torch.rerun.experiments.inquiry import Inquiry, Scope, Setup
from safe_torch.rerun.experiments.programs import Code
from safe_torch.rerun.experiments.reruns import Reruns
from safe_torch.rerun.repro.script import Recipe, script_for

_RECIPES: dict[Scope, Recipe] = {
    "alone": Recipe("values"),
    "imports": Recipe("values", with_imports=True),
    "slice": Recipe("slice"),
    "all": Recipe("all"),
}


@dataclass
class FreshSetups:
    inquiry: Inquiry
    reruns: Reruns
    _last: set[str] = field(default_factory=set)

    def __call__(self, scope: Scope) -> Setup | None:
        """None if there is no such script, or it adds nothing to the one before."""
        script = script_for(_RECIPES[scope], self.reruns, self.inquiry.left(self.inquiry.longest_run))
        if isinstance(script, str):
            return None
        before, self._last = self._last, set(script.setup.replace(str(script.folder), "").splitlines())
        if scope in ("imports", "all") and self._last == before:
            return None
        code = Code(script.entry, script.setup)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, script.search_path))}
        return Setup(scope, code, lambda program, seconds, _: self.reruns.fresh(program, seconds, environment))
