"""Device tensors travel as host copies, and return to their device only when asked."""

import pytest

from variables.moving import Move

pytest.importorskip("torch")


def test_tensors_return_to_their_device_with_their_links(tmp_path):
    cell = """
    import torch
    _gpu = _tools.devices
    model = _gpu.put(torch.nn.Linear(2, 1)); model(_gpu.put(torch.ones(2))).backward(); groups = [[model.weight]]
    data = _gpu.put(torch.zeros(4)); view = data[1::2]; on_host = torch.ones(1)
    too_big = _gpu.put(torch.zeros(1 << 20))
    scaler = torch.amp.GradScaler("cpu"); scaler._scale = _gpu.put(torch.tensor(8.0)); scaler._per_optimizer_states[1]
    class Reads:
        def __getstate__(self): return data.sum().item()
    reads = Reads()
    _tools.between_cells(1)
    data.data += 1; _gpu.seed = 5
    _tools.between_cells(2)
    """
    with Move(cell, tmp_path, stand_in=True) as move:
        assert list(move.lost) == ["too_big", "reads"]
        assert "gpu_copy_limit" in move.lost["too_big"] and "would use the GPU" in move.lost["reads"]
        assert move.value("gpu = _tools.devices; gpu.in_use()") is False
        assert move.value("_tools.arrival.finish(); _tools.arrival.notes, gpu.seed") == ([], 5)
        placed = "[gpu.holds(t) for t in (data, view, model.weight, model.weight.grad, scaler._scale, on_host)]"
        assert move.value(placed) == [True, True, True, True, True, False]
        assert move.value("view += 1; data.tolist(), scaler.get_scale()") == ([1, 2, 1, 2], 8)
        assert move.value("groups[0][0] is model.weight and model.weight.requires_grad")
        assert move.value("model(gpu.put(torch.ones(2))).backward(); model.weight.grad.tolist()") == [[2, 2]]
    assert not (tmp_path / "touched-from-a-copy").exists()


def test_old_copies_are_dated_and_a_failed_return_is_reported(tmp_path):
    cell = """
    import torch
    _gpu = _tools.devices
    weights = _gpu.put(torch.ones(2)); holder = {"weights": weights}; bias = _gpu.put(torch.ones(1))
    _tools.between_cells(3)
    weights += 1; newer = _gpu.put(torch.ones(1)); _gpu.fail()
    _tools.between_cells(4); _tools.between_cells(5)
    """
    with Move(cell, tmp_path, stand_in=True) as move:
        assert list(move.lost) == ["newer"]
        assert move.note_about("as of").endswith("data in weights, holder, bias is as of In[3].")
        note = move.value("gpu = _tools.devices; gpu.size = 10; _tools.arrival.finish(); _tools.arrival.notes[-1]")
        assert note.startswith("The GPU tensors in weights, holder, bias stay on the CPU (OutOfMemoryError")
        assert move.value("weights.tolist(), gpu.holds(weights), gpu.holds(bias)") == ([1, 1], False, False)
