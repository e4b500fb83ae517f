"""A save reads the GPU through the worker, with no limit on its size."""

import pytest

from recovery.test_gpu import install_the_stand_in, open_with_gpu  # noqa: F401

pytest.importorskip("torch")


def test_tensors_with_no_host_copy_are_saved_as_they_are_now(open_with_gpu):  # noqa: F811
    nb = open_with_gpu(gpu_copy_limit="0")
    nb.ok("import torch; whole = gpu.put(torch.zeros(4)); tail = whole[2:]; nothing = gpu.put(torch.zeros(0))", 120)
    assert "Left out" not in nb.ok("whole += 1\n%safe save gpu.state\ndel whole, tail").shown
    assert "CPU" not in nb.ok("%safe load gpu.state").shown
    assert nb.value("tail += 1; gpu.get(whole)") == "[1.0, 1.0, 2.0, 2.0]"
    assert nb.value("bool(gpu.device_of(whole.untyped_storage()))") == "True"
