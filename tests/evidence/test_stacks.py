from hypothesis import given, settings
from hypothesis import strategies as st

from safe_torch.base import procfs
from safe_torch.base.incident import Frame
from safe_torch.evidence import stacks, waits


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.integers(1, 300)), max_size=6))
def test_folding_keeps_the_count_and_the_innermost_frame(runs):
    addresses = [address for cycle, turns in runs for address in cycle * turns]
    folded = stacks.fold_repeats([Frame(address=address) for address in addresses])
    assert len(folded) + sum(frame.omitted for frame in folded) == len(addresses)
    assert [frame.address for frame in folded[:1]] == addresses[:1] and len(folded) < 600


def test_a_native_stack_that_ends_early_still_merges():
    native = [Frame("kernel"), Frame("_PyEval_EvalFrameDefault"), Frame("jit")]
    runs = [[Frame("inner", python=True), Frame("caller", python=True)], [Frame("outer", python=True)]]
    assert [frame.function for frame in stacks.merge(native, runs)] == ["kernel", "inner", "caller", "jit", "outer"]


def test_where_the_loop_has_no_name_the_kernels_native_frames_stay_outside_the_cell():
    native = [Frame("kernel"), Frame(), Frame("PyEval_EvalCode"), Frame("task_step")]
    merged = stacks.merge(native, [[Frame("cell", python=True)]])
    assert [frame.function for frame in merged] == ["kernel", "", "cell", "PyEval_EvalCode", "task_step"]


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_any_text_can_be_read_as_a_memory_map(noise):
    maps = procfs.Maps("1000-2000 r-xp 00000010 08:01 7   /a path/lib.so\n" + noise.replace("-", ""))
    assert maps.at(0x1FFF).path == "/a path/lib.so" and maps.at(0x2000) is None


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, 5), st.tuples(st.integers(1, 6), st.booleans())))
def test_only_a_cycle_of_endless_waits_is_a_deadlock(graph):
    table = {thread: waits.Wait("mutex", "", timed, owner) for thread, (owner, timed) in graph.items()}
    thread = 1
    for _ in range(7):  # longer than any path without a cycle
        previous, thread = thread, table[thread].target if thread in table and not table[thread].timed else None
    assert bool(waits.chain_into_cycle(1, table.get)) == (thread is not None and thread != previous)


def test_only_a_wait_for_the_gil_is_cut_from_a_stack():
    wait = Frame("pthread_cond_timedwait", library="/lib/libc.so.6")
    take, solve = Frame("take_gil", library="/lib/libpython3.11.so"), Frame("solve", library="/lib/libsolver.so")
    assert stacks.without_wait_for_gil([wait, take, solve]) == [solve]
    assert stacks.without_wait_for_gil([wait, solve, take]) == [wait, solve, take]
