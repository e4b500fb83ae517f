"""What a user sees in JupyterLab, in a real browser."""

import re
import shutil

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from driver import ROOT, SEGFAULT, eventually, require
from integration.lab import BROWSER_FLAGS, Lab, Server, finished, output, photograph

DETAILS = "All threads, frames and versions"
# It makes its sign in native code, so that Stop cannot arrive while Python would still obey it.
STICK = (
    "import ctypes, functools, operator\n"
    "def stick(_=None):\n"
    "    libc, lock = ctypes.CDLL(None), ctypes.c_int()\n"
    "    libc.pthread_spin_init(ctypes.byref(lock), 0)\n"
    "    take = functools.partial(libc.pthread_spin_lock, ctypes.byref(lock))\n"
    "    say = functools.partial(libc.creat, b'stuck', 0o600)\n"
    "    list(map(operator.call, [take, say, take]))\n"
)
EPOCHS = (
    "from tqdm import tqdm\n"
    "for epoch in range(30):\n"
    "    for _ in tqdm(range(3)): pass\n"
    "    print('epoch', epoch, flush=True)\n"
)


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    """Shared, because loading Lab takes longer than most of these tests."""
    chromium = require(shutil.which("chromium"), "chromium")
    server = Server(tmp_path_factory.mktemp("lab"))
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
            yield Lab(browser.new_page(viewport={"width": 1366, "height": 900}), server)
    finally:
        server.close()


@pytest.fixture
def lab(tab):
    tab.launch("Safe Torch")
    tab.run("kept = 6 * 7")
    yield tab
    expect(tab.dialog).to_have_count(0)
    tab.close_notebook()


def assert_carries_on(lab):
    expect(output(lab.run("print('kept is', kept)"))).to_have_text("kept is 42")


def wait_until_stuck(lab):
    sign = lab.server.root / "stuck"
    assert eventually(sign.exists, 60)
    sign.unlink()


def crash(lab):
    cell = lab.run(SEGFAULT)
    expect(output(cell)).to_contain_text("NativeCrash")
    return cell


def test_the_story_at_the_top_of_the_tour(lab):
    """Its picture is the README's."""
    tour = {cell.id: cell.source for cell in nbformat.read(ROOT / "notebooks/tour.ipynb", 4).cells}
    lab.page.set_viewport_size({"width": 1366, "height": 2000})
    lab.run(tour["labels"])
    crashed = lab.run(tour["crash"])
    for words in ("NativeCrash", "libtorch_cpu.so", "i = 431", "img_431.png", "Cause", "Try:", "%safe rescue vectors"):
        expect(output(crashed)).to_contain_text(words)
    lab.run(tour["by-name"])
    rest = lab.run(tour["the-rest"])
    expect(output(rest)).to_have_text("431 rescued, 999 in all")
    photograph(lab, "report", [crashed, rest])

    debugging = lab.start(tour["debug"])
    lab.answer(debugging, "p label")
    expect(output(debugging)).to_contain_text("1000000000000")
    lab.answer(debugging, "q")
    finished(debugging)
    lab.run(tour["mistake"])
    expect(output(lab.run(tour["undo"]))).to_contain_text("is undone")
    undone = lab.run(tour["undone"])
    expect(output(undone)).to_contain_text("999")
    photograph(lab, "debug-and-undo", [debugging, undone])
    lab.page.set_viewport_size({"width": 1366, "height": 900})
    assert_carries_on(lab)


def test_a_widget_from_before_a_crash_works_both_ways(lab):
    widgets = lab.run(
        "from ipywidgets import Button, IntText\n"
        "number, button = IntText(1), Button(description='Add ten')\n"
        "button.on_click(lambda _: setattr(number, 'value', number.value + 10))\n"
        "display(number, button)"
    )
    field, button = widgets.locator("input[type=number]"), widgets.get_by_role("button", name="Add ten")
    button.click()
    expect(field).to_have_value("11")
    expect(output(lab.run("number.value"))).to_contain_text("11")
    crash(lab)
    button.click()
    expect(field).to_have_value("21")
    lab.run("number.value = 100")
    expect(field).to_have_value("100")
    field.fill("500")
    field.press("Enter")
    button.click()
    expect(field).to_have_value("510")


def test_the_offer_and_the_report_are_not_hidden_behind_show_more_outputs(lab):
    cell = lab.start(f"{STICK}{EPOCHS}stick()")
    wait_until_stuck(lab)
    lab.press_stop()
    expect(output(cell)).to_contain_text(re.compile("Press Stop again.*Show more outputs", re.DOTALL))
    expect(output(cell)).not_to_contain_text("VS Code")
    lab.cells.last.scroll_into_view_if_needed()
    photograph(lab, "trimmed-offer")
    lab.press_stop()
    expect(output(finished(cell))).to_contain_text(re.compile("ForcedStop.*State:.*Show more outputs", re.DOTALL))
    expect(output(cell)).not_to_contain_text("Press Stop again")
    photograph(lab, "trimmed-report")
    assert_carries_on(lab)


def test_a_crash_after_a_reload_is_shown_with_the_next_cell(lab):
    lab.start(f"import os, time\nwhile not os.path.exists('reloaded'): time.sleep(0.02)\n{SEGFAULT}")
    lab.reload()
    (lab.server.root / "reloaded").touch()
    lab.wait_for_kernel()
    expect(output(lab.run("%safe status"))).to_contain_text(
        re.compile("SIGSEGV.*line 3.*Cause.*State.*Last failure", re.DOTALL)
    )
    photograph(lab, "reload-report")
    assert_carries_on(lab)


def test_after_a_reload_the_offer_is_in_the_cell_that_waits(lab):
    lab.start(f"{STICK}stick()")
    wait_until_stuck(lab)
    lab.reload()
    lab.press_stop()
    waiting = lab.start("1 + 1")
    expect(output(waiting)).to_contain_text("Press Stop again")
    photograph(lab, "reload-offer")
    lab.press_stop()
    expect(output(waiting)).to_contain_text(re.compile("ForcedStop.*State:", re.DOTALL))
    expect(output(waiting)).not_to_contain_text("Press Stop again")
    assert_carries_on(lab)


def test_after_a_reload_stop_forces_with_no_cell_run(lab):
    lab.start(f"{STICK}stick()")
    wait_until_stuck(lab)
    lab.reload()
    reports = lab.server.root.parent / "data/safe-torch/reports"
    earlier = set(reports.glob("*.json"))
    assert any(lab.press_stop() or eventually(lambda: set(reports.glob("*.json")) - earlier, 3) for _ in range(20))
    lab.wait_for_kernel()
    expect(output(lab.run("pass"))).to_contain_text(re.compile("ForcedStop.*line 7.*State", re.DOTALL))
    assert_carries_on(lab)


def test_a_callbacks_crash_is_shown_at_its_widget(lab):
    slider = lab.run(
        "import ctypes, ipywidgets\n"
        "ipywidgets.interact(lambda x: ctypes.string_at(0) if x == 9 else f'got {x}', x=ipywidgets.IntText(1));"
    )
    button = lab.run(
        "button = ipywidgets.Button(description='Crash')\n"
        "button.on_click(lambda _: ctypes.string_at(0))\n"
        "ipywidgets.VBox([button])"
    )
    field, captured = slider.locator("input[type=number]"), slider.locator(".widget-output")
    field.fill("9")
    field.press("Enter")
    expect(captured).to_contain_text(re.compile("NativeCrash.*callback.*State:", re.DOTALL))
    expect(field).to_have_value("1")
    button.get_by_role("button", name="Crash").click()
    expect(output(button)).to_contain_text(re.compile("NativeCrash.*callback.*State:", re.DOTALL))
    photograph(lab, "callbacks")
    field.fill("2")
    field.press("Enter")
    expect(captured).to_have_text("'got 2'")


@pytest.mark.parametrize("callback", ["stick", "log.capture()(stick)"], ids=["plain", "captured"])
def test_a_stuck_callback_gets_an_offer_that_goes_away(lab, callback):
    cell = lab.run(
        f"{STICK}import ipywidgets\n"
        "button, log = ipywidgets.Button(description='Stick'), ipywidgets.Output()\n"
        f"button.on_click({callback})\n"
        "display(button, log)"
    )
    cell.get_by_role("button", name="Stick").click()
    wait_until_stuck(lab)
    lab.press_stop()
    expect(output(cell)).to_contain_text("Press Stop again")
    photograph(lab, "callback-offer")
    lab.press_stop()
    expect(output(cell)).to_contain_text("ForcedStop")
    expect(output(cell)).not_to_contain_text("Press Stop again")


def test_a_crash_in_a_narrow_panel_ends_its_progress_bar_and_breaks_no_word(lab):
    lab.page.set_viewport_size({"width": 820, "height": 900})
    cell = lab.run(f"from tqdm.notebook import tqdm\nfor _ in tqdm(range(3), initial=1): {SEGFAULT}")
    expect(cell.locator(".progress-bar-danger")).to_have_count(1)
    cause = output(cell).locator("pre", has_text="Cause").first
    expect(cause).to_have_css("word-break", "normal")
    photograph(lab, "narrow")
    lab.page.set_viewport_size({"width": 1366, "height": 900})


def test_a_crash_during_input_does_not_block_the_notebook(lab):
    cell = lab.start(
        "import ctypes, os, threading\n"
        "def crash_when_told():\n"
        "    ctypes.string_at(0) if os.path.exists('now') else threading.Timer(0.05, crash_when_told).start()\n"
        "crash_when_told()\n"
        "print('Before the question')\n"
        "input('Name? ')"
    )
    expect(cell.locator(".jp-Stdin-input")).to_be_visible()
    (lab.server.root / "now").touch()
    expect(output(finished(cell))).to_contain_text(re.compile("^Before the question.*NativeCrash", re.DOTALL))
    expect(cell.locator(".jp-Stdin-input")).to_have_count(0)
    assert_carries_on(lab)

    cell = lab.start("print('Hello,', input('Name? '))")
    lab.answer(cell, "world")
    expect(output(cell)).to_contain_text("Hello, world")


@pytest.mark.parametrize(
    "flood",
    [
        pytest.param("for _ in range(20_000): print('x' * 100)", id="bytes"),
        pytest.param("bar = display(0, display_id=True)\nfor step in range(2000): bar.update(step)", id="messages"),
    ],
)
def test_a_report_gets_through_a_flood_of_output(lab, flood):
    cell = lab.run(f"{flood}\n{SEGFAULT}")
    expect(output(cell)).to_contain_text(re.compile("rate exceeded.*NativeCrash.*State:", re.DOTALL))
    assert_carries_on(lab)


@pytest.mark.parametrize("debugger_first", [False, True], ids=["enabled after", "enabled before"])
def test_a_breakpoint_is_hit_after_a_crash(lab, debugger_first):
    cell = lab.run("half = kept // 2\nprint('half is', half)")
    for step in (Lab.enable_debugger, crash) if debugger_first else (crash, Lab.enable_debugger):
        step(lab)
    lab.set_breakpoint(cell, line=2)
    lab.start_again(cell)
    expect(cell.locator(".jp-DebuggerEditor-highlight")).to_contain_text("print(")
    expect(output(cell)).to_be_empty()
    lab.command("debugger:continue")
    expect(output(finished(cell))).to_have_text("half is 21")


def test_an_untrusted_report_keeps_its_collapsed_block(lab):
    crash(lab)
    path = lab.close_notebook()
    received = nbformat.read(path, 4)
    received.metadata["title"] = "Changed, so that the signature no longer fits"
    nbformat.write(received, path.with_name("received.ipynb"))

    lab.open("received.ipynb")
    report = output(lab.cells.nth(1))
    expect(report).to_contain_text("NativeCrash")
    assert not lab.page.evaluate("jupyterapp.shell.currentWidget.content.widgets[1].model.trusted")
    stack = report.locator("details pre").first
    expect(stack).to_be_hidden()
    report.get_by_text(DETAILS).click()
    expect(stack).to_be_visible()
    expect(stack).to_contain_text("Cell In[2], line 1")
