"""`%safe`: its help, its completion and its answer to a mistake."""

import pytest


def completions(nb, code):
    return nb.ask("complete_request", {"code": code, "cursor_pos": len(code)})["matches"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%safe st", ["status"]),
        ("%safe rep", ["report", "repro"]),
        ("x = 1\n%safe  ref", ["refresh"]),
        ("%safe report ", ["--markdown"]),
        ("%safe report --m", ["--markdown"]),
    ],
)
def test_subcommands_complete(veteran, code, expected):
    assert completions(veteran, code) == expected


def test_a_variable_named_safe_completes_as_usual(veteran):
    assert "reversed" in completions(veteran, "safe = re")


def test_help_lists_what_completes(veteran):
    listed = {line.split()[1] for line in veteran.ok("%safe help").shown.splitlines() if line}
    assert listed == set(completions(veteran, "%safe ")) >= {"status", "report", "refresh", "help"}


def test_a_mistake_names_the_subcommands(veteran):
    cell = veteran.run("%safe stats")
    assert cell.ename == "UsageError"
    assert "'stats'" in cell.shown and "%safe status" in cell.shown
