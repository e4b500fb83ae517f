"""Our one pass over a large symbol table agrees with libdw."""

import os
import platform
import random

import pytest

from safe_torch.base import procfs
from safe_torch.evidence.passive_unwinding import PassiveUnwinder


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="there is no passive unwinding here")
def test_addresses_in_libtorch_get_libdws_names():
    pytest.importorskip("torch")
    code = next(m for m in procfs.Maps.of(os.getpid()).mappings if "x" in m.permissions and "libtorch_cpu" in m.path)
    addresses = set(random.Random(0).sample(range(code.start, code.end), 100))
    together, singly = PassiveUnwinder(os.getpid()), PassiveUnwinder(os.getpid())
    together.look_up_together(addresses)
    found = dict(together._names)
    assert len(found) > 30
    assert found == {address: singly.name_at(address) for address in found}
