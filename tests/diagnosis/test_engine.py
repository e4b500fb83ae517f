"""Which findings are given, and in what order."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from diagnosis.builders import abort, cell, incident, native, python, segfault, signalled, waiting
from diagnosis.examples import (
    COMPILED,
    EXAMPLES,
    GRID,
    IN_PYTHON,
    POOL,
    SPARSE,
    THROWN,
    in_threads,
    module,
    tensor,
    with_history,
)
from safe_torch.base.incident import Child, State
from safe_torch.diagnosis import diagnose, is_heap_corruption, next_steps
from safe_torch.report import full, text


def rules(*arguments):
    return [finding.rule for finding in diagnose(*arguments)]


def test_an_unknown_cause_is_admitted_and_its_owner_named():
    (finding,) = diagnose(abort(native("check"), cell()))
    assert finding.rule == "unknown" and "unknown" in finding.cause
    assert "libplugin.so" in finding.advice and "%safe report --markdown" in finding.advice


@pytest.mark.parametrize("kind", ["stall", "forced_stop", "deadlock", "exit_hang"])
def test_every_hang_gets_a_cause_and_it_is_only_possible(kind):
    (finding,) = diagnose(waiting(kind, "sleep"))
    assert finding.certainty == "possible" and "a sleep" in finding.cause and finding.advice


def test_nobody_is_sent_to_the_maintainers_of_a_cache_file():
    assert not any("cab12" in finding.advice for finding in diagnose(abort(COMPILED, cell(), said=THROWN)))


def test_another_version_is_advised_before_valgrind():
    advice = diagnose(abort(GRID, said="free(): invalid size", activity=""))[0].advice
    assert advice.index("Upgrade grid from 1.2") < advice.index("valgrind")


def test_a_bigger_stack_is_advised_only_for_work_that_ends():
    def advice(frame):
        return diagnose(segfault(replace(frame, omitted=50_000), cell(), region="stack_guard"))[0].advice

    assert "stack_size" in advice(native("save", "/lib/_pickle.so"))
    assert "stack_size" not in advice(GRID) + advice(python("walk", "tree.py"))


def test_a_long_message_is_quoted_to_its_last_word():
    message = "FATAL: " + "the table is full, " * 25 + "so set GRID_SMALL_PAGES=1"
    assert message in diagnose(abort(said=message))[0].cause
    assert diagnose(abort(said=message * 3))[0].cause.split()[-2] in message.split()


def test_a_likely_cause_replaces_the_symptom():
    assert rules(segfault(native("step"))) == ["wild-pointer"]
    assert rules(segfault(SPARSE)) == ["torch-sparse-index"]


def test_a_possible_cause_leaves_the_symptom_standing():
    assert rules(segfault(native("__pyx_pf_walk"))) == ["cython-index", "wild-pointer"]


def test_a_cause_comes_before_its_circumstances():
    values = [module("net", "cuda:0"), tensor("x")]
    crash = abort(cell("net(x)"), said="free(): invalid pointer", values=values)
    assert rules(crash) == ["heap-corruption", "device-mismatch"]


def test_history_never_comes_first():
    crash = abort(native("step"))
    assert rules(crash, [crash]) == ["unknown", "repeated-failure"]


def test_an_ordinary_exception_can_only_be_a_sticky_cuda_error():
    hits = [with_history(hit)[0] for examples in EXAMPLES.values() for hit in examples.hits]
    found = {rule for hit in hits for rule in rules(replace(hit, kind="exception", activity="cell"))}
    assert found == {"sticky-cuda-error", "cuda-assertion"}


def test_weak_evidence_gives_only_a_possibility():
    assert diagnose(signalled("SIGKILL"))[0].certainty == "possible"
    assert diagnose(incident("forced_stop", native("dbdsqr_")))[0].certainty == "possible"


def test_heap_corruption_can_be_asked_about_directly():
    assert is_heap_corruption(abort(said="malloc(): corrupted top size"))
    assert not is_heap_corruption(segfault(said="malloc(): corrupted top size"))


def test_the_rules_need_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import safe_torch.diagnosis\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["safe_torch"]


def test_heap_damage_is_laid_to_the_package_that_was_called_not_to_the_one_that_noticed():
    def advice(*called):
        freeing = native("array_dealloc", package="numpy 2.4")
        return diagnose(abort(freeing, cell(), said="free(): invalid size", packages_called=list(called)))[0].advice

    assert advice("numpy 2.4", "grid 1.2").startswith("Upgrade grid from 1.2")
    assert "Upgrade" not in advice("numpy 2.4") + advice("numba 0.6", "grid 1.2")


def test_heap_corruption_that_a_bystander_meets_is_traced_to_the_busy_threads():
    crash = abort(IN_PYTHON, cell(), said="corrupted size vs. prev_size")
    findings = diagnose(in_threads(crash, [GRID, *POOL], [GRID, *POOL]))
    assert [(each.rule, each.certainty) for each in findings] == [
        ("heap-corruption", "certain"),
        ("damage-by-other-threads", "possible"),
    ]


def steps(failure, **fields):
    failure = replace(failure, **fields)
    failure.findings = diagnose(failure)
    return " ".join(next_steps(failure))


def test_why_is_offered_where_there_is_a_copy_and_no_certain_cause():
    thrown = abort(said="terminate called after throwing an instance of 'std::logic_error'")
    assert all("%safe why" in steps(failure, is_kept=True) for failure in (segfault(), abort(), thrown))
    assert "%safe why" in steps(segfault(), state=State("restored")) and not steps(segfault(), state=State("lost"))
    assert not steps(segfault(region="stack_guard"), is_kept=True)
    assert not steps(segfault()) + steps(segfault(), is_kept=True, child=Child())


def test_a_crash_in_a_loop_is_shown_how_to_isolate_its_function():
    assert "`safe_torch.isolated(train)(...)`" in steps(segfault(), in_loop=True, looped_function="train")
    assert "put its body in a function" in steps(segfault(), in_loop=True)
    assert not steps(segfault(), in_loop=True, looped_function="train", activity="call")


def test_a_bug_report_has_no_next_steps():
    failure = segfault(is_kept=True, in_loop=True, state=State("restored"))
    assert "isolated" in " ".join(text.render(failure))
    assert "State:" in (pasted := full.as_markdown(failure, "")) and not re.search("Next:|isolated|comes back", pasted)


def test_a_timeout_is_explained_without_a_stop_button_or_a_magic():
    (finding,) = diagnose(incident("timeout", native("step"), cell(), activity="call"))
    assert "step" in finding.cause and not re.search("Stop|%safe", finding.cause + finding.advice)
