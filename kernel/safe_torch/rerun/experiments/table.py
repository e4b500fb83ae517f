"""The experiments, likeliest first. Each says when it applies, and makes the change as code that the user can paste.

To add one, write a function that yields `Variation`s and list it in `EXPERIMENTS`. It must stand for a kind of trouble,
never for one library's one bug.
"""

import ast
import contextlib
import copy
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from safe_torch.base import frames
from safe_torch.base.words import listed, plain
from safe_torch.rerun.experiments import statements
from safe_torch.rerun.experiments.failure import FailedCode, Statement
from safe_torch.rerun.experiments.operands import Kind, Operand, Trait
from safe_torch.rerun.experiments.programs import Variation
from safe_torch.rerun.experiments.statements import Edit

_MOST_OPERANDS = 4  # for one experiment
_MOST_MAKERS = 4


@dataclass
class Case:
    failure: FailedCode
    operands: list[Operand]

    @property
    def statement(self) -> Statement:
        return self.failure.statements[0]

    def having(self, kinds: Mapping[Kind, str], *traits: Trait) -> list[Operand]:
        found = [each for each in self.operands if each.kind in kinds and (not traits or each.traits & set(traits))]
        return found[:_MOST_OPERANDS]

    def has(self, module: str) -> bool:
        return module in self.failure.modules

    def ran_in(self, *words: str) -> bool:
        """Whether a file or function on the failing stack has one of these in its name."""
        places = (f"{each.library} {each.file} {each.function}".lower() for each in self.failure.incident.stack)
        return any(word in place for place in places for word in words)

    def edit(self, new: Mapping[str, str]) -> Edit:
        """Gives these operands new values. A variable gets a line of its own where it can."""
        rebound = {old: code for old, code in new.items() if self.statement.can_rebind(old) and old not in self._loops}
        before = "\n".join(f"{name} = {code}" for name, code in rebound.items())
        return Edit(self.statement.text, before, {old: code for old, code in new.items() if old not in rebound})

    @property
    def _loops(self) -> set[str]:
        """A comprehension's variables exist only inside it."""
        loops = [each for each in ast.walk(ast.parse(self.statement.text)) if isinstance(each, ast.comprehension)]
        return {name.id for loop in loops for name in ast.walk(loop.target) if isinstance(name, ast.Name)}

    def calls(self) -> Iterator[tuple[str, ast.Call]]:
        """Those of the failing statement, and of the statements that made its inputs, each with its statement."""
        for text in (self.statement.text, *self.statement.makers[:_MOST_MAKERS]):
            with contextlib.suppress(SyntaxError):
                yield from ((text, node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))

    def called(self, call: ast.Call) -> Operand:
        text = ast.unparse(call.func)
        return next((each for each in self.operands if each.text == text and each.kind == "call"), Operand(text))


def fill(form: str, operand: Operand) -> str:
    """`{}` in the form stands for the operand."""
    is_atom = isinstance(ast.parse(operand.text, mode="eval").body, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return ast.unparse(ast.parse(form.replace("{}", operand.text if is_atom else f"({operand.text})")))


def short(operand: Operand) -> str:
    return f"`{plain(operand.text, 50)}`"


def _on_inputs(
    case: Case, name: str, forms: Mapping[Kind, str], operands: list[Operand], *suspect: Trait
) -> Iterator[Variation]:
    """Each by itself, or each with such a trait, and then all at once. `{}` in the name stands for them."""
    alone = [[each] for each in operands if each.traits & set(suspect) or not suspect or len(operands) == 1]
    for group in alone + [operands] * (len(operands) > 1):
        new = {each.text: fill(forms[each.kind], each) for each in group}
        prelude = "import numpy as np" if any(forms[each.kind].startswith("np.") for each in group) else ""
        yield Variation(name.format(listed([short(each) for each in group])), case.edit(new), prelude)


def finite_values(case: Case) -> Iterator[Variation]:
    forms: dict[Kind, str] = {
        "array": "np.nan_to_num({}, posinf=0, neginf=0)",
        "tensor": "{}.nan_to_num(0, 0, 0)",
        "pandas": "{}.replace([float('inf'), -float('inf')], 0).fillna(0)",
    }
    return _on_inputs(case, "NaN and infinite values in {} replaced by 0", forms, case.having(forms, "not finite"))


def lazy_inputs_read(case: Case) -> Iterator[Variation]:
    for each in case.having({"lazy": ""}):
        yield Variation(
            f"the lazy {short(each)} read into memory first", case.edit({each.text: fill(each.reader, each)})
        )


def inputs_copied(case: Case) -> Iterator[Variation]:
    forms: dict[Kind, str] = {
        "array": "np.array({}, order='C')",
        "tensor": "{}.contiguous().clone()",
        "pandas": "{}.copy()",
        "arrow": "{}.combine_chunks()",
        "polars": "{}.rechunk()",
        "sparse": "{}.tocoo().asformat({}.format)",
    }
    operands = case.having(forms)
    if any("misaligned" in each.traits for each in operands):  # `clone` itself crashes on such data
        forms["tensor"] = "{}.new_tensor({}.detach().numpy().copy())"
    odd: tuple[Trait, ...] = ("read-only", "misaligned", "not contiguous", "mapped", "empty")
    return _on_inputs(case, "a plain copy of {} (contiguous, aligned, writable, in one chunk)", forms, operands, *odd)


def one_thread(case: Case) -> Iterator[Variation]:
    setters = {
        "torch": "import torch; torch.set_num_threads(1)",
        "cv2": "import cv2; cv2.setNumThreads(1)",
        "numba": "import numba; numba.set_num_threads(1)",
        "pyarrow": "import pyarrow; pyarrow.set_cpu_count(1)",
        "faiss": "import faiss; faiss.omp_set_num_threads(1)",
    }
    for module, line in setters.items():
        if case.has(module) and case.ran_in(module, "arrow" if module == "pyarrow" else module):
            yield Variation(f"one thread in {module}", prelude=line)
    if case.has("numpy") and importlib.util.find_spec("threadpoolctl"):
        yield Variation(
            "one thread in BLAS and OpenMP", prelude="import threadpoolctl; threadpoolctl.threadpool_limits(1)"
        )


_SERIAL = {"num_workers": 0, "use_threads": False, "parallel": False, "num_proc": None} | dict.fromkeys(
    ("n_jobs", "max_workers", "workers", "processes", "nthread", "n_threads", "num_threads", "threads"), 1
)


def no_workers(case: Case) -> Iterator[Variation]:
    """Pools that the cell itself starts, and the options by which libraries start theirs."""
    nodes = [node for node in ast.walk(ast.parse(case.failure.cell)) if isinstance(node, ast.stmt)]
    in_cell = [(statements.runnable(node), call) for node in nodes for call in ast.walk(statements.heading(node))]
    for text, call in (*case.calls(), *in_cell):
        if not isinstance(call, ast.Call):
            continue
        given = {keyword.arg for keyword in call.keywords}
        if ast.unparse(call.func).endswith(("PoolExecutor", "Pool")) and not given & _SERIAL.keys():
            serial = ast.Call(call.func, [ast.Constant(1), *call.args[1:]], call.keywords)
            yield Variation(f"one thread or process in `{ast.unparse(call.func)}`", _call_edit(text, call, serial))
        for name in _SERIAL.keys() & (given | case.called(call).options.keys()):
            if name in given or case.called(call).options[name] not in (repr(_SERIAL[name]), "None"):
                edit = _call_edit(text, call, _with_keyword(call, name, ast.Constant(_SERIAL[name])))
                yield Variation(f"one thread or process (`{name}={_SERIAL[name]}`)", edit)


def _call_edit(statement: str, old: ast.Call, new: ast.Call) -> Edit:
    return Edit(statement, replacements={ast.unparse(old): ast.unparse(new)})


def _with_keyword(call: ast.Call, name: str, value: ast.expr | None) -> ast.Call:
    new = copy.copy(call)
    new.keywords = [each for each in call.keywords if each.arg != name] + ([ast.keyword(name, value)] if value else [])
    return new


def plain_kernels(case: Case) -> Iterator[Variation]:
    """The compilers and fast paths that a library can do without."""
    if case.has("torch") and case.ran_in("inductor", "_dynamo"):
        yield Variation(
            "eager mode in place of torch.compile", prelude="import torch; torch.compiler.set_stance('force_eager')"
        )
    if case.has("torch") and case.ran_in("torch"):
        yield Variation("oneDNN (mkldnn) off", prelude="import torch; torch.backends.mkldnn.enabled = False")
    if case.has("torch") and case.ran_in("attention", "transformer"):
        lines = "torch.backends.cuda.enable_flash_sdp(False); torch.backends.mha.set_fastpath_enabled(False)"
        yield Variation("torch's fused attention off", prelude=f"import torch; {lines}")
    if case.has("torch") and case.ran_in("torch::jit"):
        yield Variation("TorchScript's JIT off", environment={"PYTORCH_JIT": "0"})
    if case.has("jax") and case.ran_in("jax", "xla"):
        yield Variation("JAX's JIT off", prelude="import jax; jax.config.update('jax_disable_jit', True)")


def options_dropped(case: Case) -> Iterator[Variation]:
    for text, call in case.calls():
        for name in filter(None, (keyword.arg for keyword in call.keywords)):
            edit = _call_edit(text, call, _with_keyword(call, name, None))
            yield Variation(f"`{name}` left out of `{plain(ast.unparse(call.func), 40)}`", edit)
    for each in case.having({"dict": ""}):
        for key in each.options:
            others = fill(f"{{k: v for k, v in {{}}.items() if k != {key!r}}}", each)
            yield Variation(f"the option `{key}` left out", case.edit({each.text: others}))
    for each in case.having({"estimator": ""}):
        for name, default in each.options.items():
            edit = Edit(case.statement.text, replacements={each.text: fill(f"{{}}.set_params({name}={default})", each)})
            yield Variation(f"`{name}` at its default, {default}", edit)


def other_engines(case: Case) -> Iterator[Variation]:
    for text, call in case.calls():
        for name, ways in case.called(call).ways.items():
            for way in ways:
                yield Variation(
                    f"`{name}={way!r}`", _call_edit(text, call, _with_keyword(call, name, ast.Constant(way)))
                )
    for each in case.having({"estimator": ""}):
        for name, ways in each.ways.items():
            for way in ways:
                new = fill(f"{{}}.set_params({name}={way!r})", each)
                yield Variation(f"`{name}={way!r}`", Edit(case.statement.text, replacements={each.text: new}))


def tamer_values(case: Case) -> Iterator[Variation]:
    scaled: dict[Kind, str] = dict.fromkeys(("array", "tensor"), "({} - {}.mean(0)) / ({}.std(0) + 1e-12)")
    yield from _on_inputs(case, "{} standardised to unit scale", scaled, case.having(scaled, "unscaled"))
    if case.failure.is_hang or case.failure.incident.signal == "SIGFPE" or case.ran_in("tree"):
        noisy: dict[Kind, str] = {"array": "np.random.default_rng(0).normal({}, 1e-4).astype({}.dtype)"}
        yield from _on_inputs(case, "a little noise on the equal rows of {}", noisy, case.having(noisy, "repetitive"))
    clipped: dict[Kind, str] = dict.fromkeys(("array", "tensor"), "{} * (({} >= 0) & ({} < 2**31 - 1))")
    yield from _on_inputs(case, "negative and huge integers in {} set to 0", clipped, case.having(clipped, "extreme"))


def wider_numbers(case: Case) -> Iterator[Variation]:
    """Not where raw pointers are passed: the callee would go on reading the old type. NaN would only be hidden."""
    if case.ran_in("libffi", "_ctypes", "cffi") or any("not finite" in each.traits for each in case.operands):
        return
    for narrow, wide in (("float16", "bfloat16"), "float32"), (("float32",), "float64"):
        forms: dict[Kind, str] = {
            "array": f"{{}}.astype('{wide}')",
            "tensor": "{}.float()" if wide == "float32" else "{}.double()",
        }
        if found := [each for each in case.operands if each.kind in forms and each.number in narrow]:
            yield Variation(
                f"the inputs as {wide}", case.edit({each.text: fill(forms[each.kind], each) for each in found})
            )


def collector_off(case: Case) -> Iterator[Variation]:
    yield Variation("the garbage collector off", prelude="import gc; gc.disable()")


def larger_stack(case: Case) -> Iterator[Variation]:
    fault, node = case.failure.incident.fault, ast.parse(case.statement.text).body[0]
    if fault and fault.region == "stack_guard" and isinstance(node, ast.Expr | ast.Assign):
        prelude = "import threading, concurrent.futures as futures; threading.stack_size(512 << 20)"
        call = ast.unparse(node.value)
        in_thread = f"futures.ThreadPoolExecutor(1).submit(lambda: {call}).result()"
        yield Variation("a larger stack", Edit(case.statement.text, replacements={call: in_thread}), prelude)


def jit_off(case: Case) -> Iterator[Variation]:
    native = frames.innermost_native(case.failure.incident.stack)
    if case.has("numba") and (case.ran_in("numba") or not all(frame.library for frame in native) or not native):
        yield Variation("numba's JIT off", environment={"NUMBA_DISABLE_JIT": "1"})
        yield Variation("an empty cache for numba", first=_new_cache("NUMBA_CACHE_DIR"))
        yield Variation("numba's bounds checks", environment={"NUMBA_BOUNDSCHECK": "1"}, is_check=True)
    if case.has("torch") and case.ran_in("inductor", "triton"):
        yield Variation("an empty cache for torch.compile", first=_new_cache("TORCHINDUCTOR_CACHE_DIR"))


def _new_cache(variable: str) -> str:
    return f"import os, tempfile; os.environ[{variable!r}] = tempfile.mkdtemp()"


def other_hardware(case: Case) -> Iterator[Variation]:
    incident = case.failure.incident
    if any("libcuda.so" in path for path in incident.libraries):
        yield Variation("the CPU in place of the GPU", environment={"CUDA_VISIBLE_DEVICES": ""})
    if case.ran_in("libqt", "libgl", "libegl", "libsdl", "libx11"):
        yield Variation("no display", environment={"QT_QPA_PLATFORM": "offscreen", "SDL_VIDEODRIVER": "dummy"})
    if incident.signal == "SIGILL" or case.ran_in("avx", "blas", "mkl", "dnnl"):
        oldest = {"ATEN_CPU_CAPABILITY": "default", "OPENBLAS_CORETYPE": "Nehalem", "ONEDNN_MAX_CPU_ISA": "SSE41"}
        yield Variation(
            "only the oldest vector instructions", environment=oldest | {"MKL_CBWR": "COMPATIBLE"}, is_last_resort=True
        )


def one_thread_from_the_start(case: Case) -> Iterator[Variation]:
    if len(case.failure.incident.threads) > 1 and any(map(case.has, ("numpy", "polars", "torch", "pyarrow"))):
        pools = (
            "OMP_NUM_THREADS",
            "OPENBLAS_NUM_THREADS",
            "MKL_NUM_THREADS",
            "RAYON_NUM_THREADS",
            "POLARS_MAX_THREADS",
        )
        yield Variation(
            "one thread in every pool, from the start", environment=dict.fromkeys(pools, "1"), is_last_resort=True
        )


def imports_reversed(case: Case) -> Iterator[Variation]:
    trees = (statements.parsed(cell) for cell in (*case.failure.earlier_cells, case.failure.cell))
    names = [name.partition(".")[0] for tree in trees for node in tree.body for name in statements.imported_by(node)]
    libraries = " ".join(case.failure.incident.libraries)
    native = [name for name in dict.fromkeys(names) if name not in sys.stdlib_module_names and f"/{name}" in libraries]
    if len(native := [name for name in native if name != "numpy"]) > 1:  # all the others import numpy
        yield Variation(
            "the imports in reverse order", first=f"import {', '.join(reversed(native))}", is_last_resort=True
        )


def checks_on(case: Case) -> Iterator[Variation]:
    if case.has("torch") and case.ran_in("sparse"):
        prelude = "import torch; torch.sparse.check_sparse_tensor_invariants.enable()"
        yield Variation("torch's checks of sparse tensors", prelude=prelude, is_check=True)
    if case.failure.is_damage:
        checks = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3", "PYTHONMALLOC": "malloc_debug"}
        yield Variation("malloc's checks", environment=checks, is_check=True)


EXPERIMENTS: tuple[Callable[[Case], Iterator[Variation]], ...] = (
    finite_values,
    lazy_inputs_read,
    larger_stack,
    no_workers,
    one_thread,
    inputs_copied,
    plain_kernels,
    options_dropped,
    other_engines,
    tamer_values,
    wider_numbers,
    collector_off,
    jit_off,
    checks_on,
    other_hardware,
    imports_reversed,
    one_thread_from_the_start,
)


def changes_for(case: Case) -> list[Variation]:
    found: dict[str, Variation] = {}
    for experiment in EXPERIMENTS:
        for change in experiment(case):
            found.setdefault(change.name, change)
    return list(found.values())
