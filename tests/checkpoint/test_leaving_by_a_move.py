"""With a GPU in use, a checkpoint's variables move. Its cell is left in the same way first."""

from recovery.test_gpu import install_the_stand_in, open_with_gpu  # noqa: F401

CELL = """
with tempfile.TemporaryDirectory(dir='.') as folder, torch.no_grad():
    try:
        for epoch in range(9):
            weights += 1; await asyncio.sleep(0)
            if epoch == 2: safe_torch.checkpoint()
    finally:
        open('model.pt', 'a').write('.'); ctypes.string_at(0)
"""


def test_no_clean_up_runs_and_no_mode_moves(open_with_gpu):  # noqa: F811
    nb = open_with_gpu()
    nb.ok("import asyncio, ctypes, os, safe_torch, tempfile, torch; weights = gpu.put(torch.zeros(1))")
    assert nb.run(CELL, 120).ename == "NativeCrash"
    (nb.folder / "model.pt").write_text("newer")
    rescue = nb.ok("%safe rescue", 120)
    assert "`with TemporaryDirectory`" in rescue.state and "go on from epoch = 3" in rescue.shown
    assert nb.value("gpu.get(weights), torch.is_grad_enabled(), os.path.isdir(folder)") == "([3.0], True, True)"
    assert (nb.folder / "model.pt").read_text() == "newer"
