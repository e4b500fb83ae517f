"""A rescue leaves the cell without touching a file, and leaves no mode of the cell's in force."""

import textwrap

import pytest

from driver import SEGFAULT, Notebook

SETUP = """
import asyncio, contextlib, ctypes, gc, io, os, pathlib, safe_torch, shutil, sys, tempfile, threading, weakref, zipfile
def fail():
    safe_torch.checkpoint()
    for file in pathlib.Path(FOLDER).rglob('*'):
        file.is_file() and file.write_text('newer')
    ctypes.string_at(0)
def harm(*_): pathlib.Path(FOLDER, 'model.pt').write_text('older')
class Saver:
    def __enter__(self): return self
    __exit__ = __del__ = harm
@contextlib.contextmanager
def saving():
    try: yield
    finally: harm()
def batches():
    try: yield 1
    finally: harm()
async def stream():
    try: yield await asyncio.sleep(600)
    finally: harm()
async def worker():
    with saving():
        async for _ in stream(): pass
"""
CELLS = {
    "finally": ("try: fail()\nfinally: harm()", "`finally` in the cell"),
    "except": ("try: fail()\nexcept: shutil.rmtree(FOLDER)\nharm()", ""),
    "nested": ("def run():\n    try:\n        try: fail()\n        except BaseException as e: harm()\n"
               "    finally:\n        try: harm()\n        finally: return\nrun(); harm()", "`finally` in run()"),
    "in a handler": ("try: 1 / 0\nexcept Exception:\n    with Saver(): fail()\nfinally: harm()", "`with Saver`"),
    "suppressed": ("for _ in range(2):\n    with contextlib.suppress(BaseException): fail()\n    harm()", ""),
    "manager": ("with saving(): fail()", "`with saving`"),
    "decorator": ("saving()(fail)()", "Not run"),
    "stack": ("with contextlib.ExitStack() as stack:\n    stack.callback(os.remove, FOLDER + '/model.pt')\n"
              "    stack.enter_context(saving()); fail()", "`with ExitStack`"),
    "folder": ("with tempfile.TemporaryDirectory(dir=FOLDER) as to:\n    open(to + '/best.pt', 'w').close(); fail()",
               "`with TemporaryDirectory`"),
    "archive": ("with zipfile.ZipFile(FOLDER + '/a.zip', 'w') as z: z.writestr('a', 'b'); z.fp.flush(); fail()",
                "`with ZipFile`"),
    "file": ("with open(FOLDER + '/model.pt', 'r+b') as log: log.write(b'older'); fail()", "open('model.pt')"),
    "generator": ("for _ in batches(): fail()", ""),
    "held by native code": ("list(map(lambda _: fail(), batches()))", ""),
    "locals": ("def run():\n    kept, other = Saver(), set()\n"
               "    weakref.finalize(other, harm); fail()\nrun()", ""),
    "swallowed": ("def compare(*_):\n    'calls' in vars(compare) and harm(); compare.calls = 1; fail()\n"
                  "items = ctypes.create_string_buffer(9)\n"
                  "ctypes.CDLL(None).qsort(items, 9, 1, ctypes.CFUNCTYPE(ctypes.c_int)(compare))\n", ""),
    "traced": ("def work(): pass\ntry: sys.settrace(lambda *_: sys.settrace(None) or fail()); work()\nfinally: harm()",
               "`finally` in the cell"),
    "magic": ("%%capture\n%time saving()(fail)()\nharm()", "Not run"),
    "tasks": ("task = asyncio.create_task(worker()); task.add_done_callback(harm); await asyncio.sleep(0)\n"
              "try: fail()\nfinally: await asyncio.sleep(0); harm()", "`finally` in stream()"),
    "from a task": ("async def late(): await asyncio.sleep(0); fail()\ntry: await asyncio.gather(worker(), late())\n"
                    "finally: harm()", "`finally` in the cell"),
}  # fmt: skip


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("leaving"), checkpoint_seconds=0)
    notebook.ok(SETUP)
    yield notebook
    notebook.close()


def rescue(nb, cell):
    assert nb.run(cell).ename == "NativeCrash"
    rescued = nb.ok("%safe rescue")
    assert "where it called checkpoint()" in rescued.state, rescued.shown
    return rescued.state


def contents(folder):
    return {file.name: file.read_text() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(("cell", "named"), CELLS.values(), ids=CELLS)
def test_a_rescue_touches_no_file_and_names_what_it_skipped(shared, tmp_path, cell, named):
    (tmp_path / "model.pt").touch()
    shared.ok(f"FOLDER = {str(tmp_path)!r}")
    assert shared.run(cell).ename == "NativeCrash"
    before = contents(tmp_path)
    state = shared.ok("%safe rescue").state
    assert "where it called checkpoint()" in state and (named in state if named else "Not run" not in state)
    after = shared.ok("stack = z = log = task = None; gc.collect(); print(sys.gettrace(), sys.exception())")
    assert after.shown == "None None\n"
    assert contents(tmp_path) == before and set(before.values()) == {"newer"}


def test_what_a_block_set_in_the_process_is_set_back(shared, tmp_path):
    shared.ok(
        f"FOLDER = {str(tmp_path)!r}; import decimal, numpy as np, warnings\nlocks = threading.Lock(), asyncio.Lock()"
    )
    probe = "print(os.getcwd(), np.geterr(), decimal.getcontext().prec, warnings.filters[0], locks)"
    before = shared.ok(probe).shown
    state = rescue(
        shared,
        "async with locks[1]:\n"
        "  with (contextlib.chdir(FOLDER), np.errstate(all='raise'), decimal.localcontext(prec=3),"
        " warnings.catch_warnings(action='error'), contextlib.ExitStack() as stack, open(os.devnull)):\n"
        "    stack.enter_context(locks[0]); stack.enter_context(contextlib.redirect_stdout(io.StringIO())); fail()",
    )
    assert "Not run" not in state and shared.ok(probe).shown == before, state
    state = rescue(shared, "try: os.chdir(FOLDER); sys.stdout = io.StringIO(); fail()\nfinally: pass; harm()")
    assert "before the statement: sys.stdout, the working folder" in state and shared.ok(probe).shown == before
    rescue(shared, "def run():\n    np.seterr(under='warn')\n    with np.errstate(over='raise'): fail()\nrun()")
    assert shared.value("np.geterr()['under'], np.geterr()['over']") == "('warn', 'warn')"


def test_torchs_modes_are_reset_whoever_set_them(shared, tmp_path):
    pytest.importorskip("torch")
    shared.ok(
        f"FOLDER = {str(tmp_path)!r}\n"
        + textwrap.dedent("""
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode
        class Dispatch(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None): return op(*args, **kwargs or {})
        class Function(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, op, types, args=(), kwargs=None): return op(*args, **kwargs or {})
        def modes(): return torch.no_grad(), torch.inference_mode(), torch.autocast('cpu'), Dispatch(), Function()
        class Evaluating:
            def __enter__(self):
                self.modes = modes(); torch.set_default_device('meta')
                for mode in self.modes: mode.__enter__()
            __exit__ = harm
        def probe():
            made = torch.nn.Linear(2, 2)(torch.ones(2))
            stacks = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
            nesting = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
            return made.requires_grad, made.is_inference(), made.dtype, made.device, stacks, nesting
        """)
    )
    before = shared.value("probe()")
    state = rescue(shared, "a, b, c, d, e = modes()\nwith a, b, c, d, e, torch.device('meta'): fail()")
    assert "Not run" not in state and "Set back" not in state and shared.value("probe()") == before
    assert "torch's inference mode" in rescue(shared, "with Evaluating(): fail()")
    assert shared.value("probe()") == before and not contents(tmp_path)


def test_the_kernels_end_finishes_nothing_that_the_rescue_spared(nb, tmp_path):
    (tmp_path / "out").mkdir()
    nb.ok(f"{SETUP}\nFOLDER = 'out'")
    rescue(nb, f"for _ in batches():\n{textwrap.indent(CELLS['folder'][0], '    ')}\n{SEGFAULT}")
    rescue(nb, CELLS["locals"][0])
    nb.manager.shutdown_kernel()
    assert contents(tmp_path / "out") == {"best.pt": "newer"}
