"""What a long session must not pile up."""

import platform
import random
from types import SimpleNamespace

import pytest

from safe_torch.worker.kernel import internals


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere libc's fork reclaims the stacks")
def test_rollbacks_give_back_the_stacks_of_the_kernels_threads(nb):
    def mappings_after(crashes):
        for _ in range(crashes):
            nb.crash()
        return int(nb.value("len(open('/proc/self/maps').readlines())"))

    before = mappings_after(2)
    assert mappings_after(4) - before < 4 * 10  # the stacks alone were 14 each time


def test_the_namespace_without_history_follows_every_change():
    shell, generator = SimpleNamespace(user_ns={}, user_ns_hidden={}), random.Random(0)
    for count in range(500):
        if generator.random() < 0.8:  # a silent cell has no history
            for name in (f"_i{count}", f"_{count}"):
                shell.user_ns[name] = shell.user_ns_hidden[name] = count
        for key in generator.choices(["a", "b", "_9999", None, 5], k=2):
            if generator.random() < 0.5:
                shell.user_ns.pop(key, None)
            if generator.random() < 0.7:
                shell.user_ns[key] = count
        if generator.random() < 0.02:
            shell.user_ns.clear()
        expected = {key: value for key, value in shell.user_ns.items() if key not in shell.user_ns_hidden}
        assert internals.namespace_without_history(shell) == expected


def test_old_history_is_not_looked_at_again():
    class Name(str):
        looks = 0

        def __hash__(self):
            Name.looks += 1
            return super().__hash__()

    history = {Name(f"_i{count}"): "" for count in range(100)}
    shell = SimpleNamespace(user_ns=history | {"x": 1}, user_ns_hidden=history)
    internals.namespace_without_history(shell)
    Name.looks = 0
    assert (internals.namespace_without_history(shell), Name.looks) == ({"x": 1}, 0)
