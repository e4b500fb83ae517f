"""Reports and the Stop offer reach whichever client is looking, and no client twice."""

import copy
import json

import pytest
from jupyter_client.session import Session

from driver import SEGFAULT, eventually, text_of

LAB = {"cellId": "a", "deletedCells": []}
VSCODE = {"cellId": "vscode-notebook-cell:/a.ipynb#W0"}
DEAF = (
    "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print('deaf', flush=True)\n"
    "while True: time.sleep(0.01)"
)
MANY_OUTPUTS = "import sys\nfor n in range(40): print(n); print(n, file=sys.stderr)"
OFFER = "Press Stop again"


@pytest.fixture
def new_tab():
    clients = []

    def connect(nb):
        tab = copy.copy(nb)
        tab.client, tab.cells, tab.iopub = nb.manager.client(session=Session(key=nb.manager.session.key)), {}, []
        tab.client.start_channels()
        clients.append(tab.client)
        tab.ask("kernel_info_request", channel="control")
        return tab

    yield connect
    for client in clients:
        client.stop_channels()


def outputs_of(cell):
    """The text of each output that a front end is left with."""
    outputs, places, stream = [], {}, None
    for message in cell.of_kind("stream", "error", "display_data", "update_display_data", "clear_output"):
        kind, content = message["msg_type"], message["content"]
        display_id = content.get("transient", {}).get("display_id")
        if kind == "update_display_data":
            if display_id in places:
                outputs[places[display_id]] = text_of(message)
            continue
        if kind == "clear_output":
            outputs, places = [], {}
        elif kind == "stream" and content["name"] == stream:
            outputs[-1] += content["text"]
        else:
            places[display_id] = len(outputs)
            outputs.append(text_of(message))
        stream = content.get("name")
    return outputs


def test_a_report_whose_client_has_gone_is_shown_whole_and_once(nb, new_tab):
    cell = nb.send(f"import os, time; print('go')\nwhile not os.path.exists('gone'): time.sleep(0.01)\n{SEGFAULT}")
    nb.wait_for_text(cell, "go")
    nb.client.stop_channels()
    tab = new_tab(nb)
    (nb.folder / "gone").touch()
    assert eventually(nb.saved_reports)
    tab.ask("kernel_info_request")
    assert not tab.ok("a_front_ends_own_query = 1", store_history=False).shown
    assert "Cell In[1], line 3" in tab.ok("x = 1").shown
    assert not tab.ok("x = 2").shown


def test_a_second_tab_gets_one_pointer_and_the_first_none(nb, new_tab):
    tab = new_tab(nb)
    nb.crash()
    nb.crash()
    shown = tab.ok("x = 1").shown
    assert "NativeCrash in In[2]" in shown and "%safe report" in shown and "1 other failure" in shown
    assert "Cell In[2], line 1: import ctypes" in shown and "Cause" in shown
    assert not tab.ok("x = 2").shown and not nb.ok("x = 3").shown and not new_tab(nb).ok("x = 4").shown
    assert "Last failure: NativeCrash in In[2], just now" in nb.ok("%safe status").shown


def test_after_a_reload_stop_forces_though_no_cell_has_been_run(nb, new_tab):
    nb.snapshot()
    stuck = nb.wait_for_text(nb.send(DEAF), "deaf")
    tab = new_tab(nb)
    tab.cells[stuck.id] = stuck
    nb.client.stop_channels()
    assert any(nb.manager.interrupt_kernel() or tab.wait_until(lambda: stuck.idle, 1.5) for _ in range(20))
    assert "ForcedStop" in tab.ok("1").shown


def test_a_stop_that_would_lose_variables_waits_until_someone_could_see_that(open_notebook, new_tab):
    nb = open_notebook(snapshots=False)
    stuck = nb.wait_for_text(nb.send(DEAF), "deaf")
    tab = new_tab(nb)
    tab.cells[stuck.id] = stuck
    nb.client.stop_channels()
    for _ in range(3):
        nb.manager.interrupt_kernel()
        assert not tab.wait_until(lambda: stuck.idle, 1.5)
    waiting = tab.wait_for_text(tab.send("1"), OFFER)
    nb.manager.interrupt_kernel()
    assert tab.wait(waiting).reply["status"] == "aborted"
    assert "ForcedStop" in waiting.displays_left and OFFER not in waiting.displays_left


def test_the_offer_outlasts_clear_output_and_knows_vs_code(veteran):
    clearing = "\n    if os.path.exists('clear'): os.remove('clear'); clear_output(); print('cleared')"
    code = "import os; from IPython.display import clear_output\n" + DEAF.replace("True: ", "True:\n    ") + clearing
    cell = veteran.wait_for_text(veteran.send(code, metadata=VSCODE), "deaf")
    veteran.manager.interrupt_kernel()
    veteran.wait_for_text(cell, "offers a restart. Cancel that and press again")
    (veteran.folder / "clear").touch()
    veteran.wait_for_text(cell, "cleared")
    assert veteran.wait_until(lambda: OFFER in "".join(outputs_of(cell)))
    veteran.manager.interrupt_kernel()
    assert veteran.wait(cell).ename == "ForcedStop"


def test_the_offer_mentions_a_checkpoint(nb):
    cell = nb.wait_for_text(nb.send(f"import safe_torch; safe_torch.checkpoint()\n{DEAF}"), "deaf")
    nb.manager.interrupt_kernel()
    assert "%safe rescue could then" in nb.wait_for_text(cell, OFFER).shown


def test_after_a_reload_a_stuck_callbacks_offer_is_in_its_output_widget(nb, new_tab):
    button = nb.ok(
        "import ipywidgets; button, log = ipywidgets.Button(), ipywidgets.Output()\n"
        f"button.on_click(log.capture()(lambda _: exec({DEAF!r})))\n"
        "display(button, log); print(button.model_id, end='')"
    ).text("stream")
    tab = new_tab(nb)
    nb.client.stop_channels()
    content = {"comm_id": button, "data": {"method": "custom", "content": {"event": "click"}}}
    click = tab.wait_for_text(tab.request("comm_msg", content), "deaf")
    for answer in (OFFER, "ForcedStop"):
        nb.manager.interrupt_kernel()
        tab.wait_for_text(click, answer)
    assert "no longer stands" in click.shown


@pytest.mark.parametrize("before", ["", f"{MANY_OUTPUTS}\nfrom IPython.display import clear_output; clear_output()\n"])
def test_a_report_is_among_the_outputs_that_lab_draws(veteran, before):
    outputs = outputs_of(veteran.crash(before + MANY_OUTPUTS))
    assert "NativeCrash" in "".join(outputs[:50]) and "NativeCrash" in "".join(outputs[80:])


@pytest.mark.parametrize(("outputs", "summaries"), [(47, 0), (60, 1)])
def test_a_summary_is_added_only_for_a_hidden_report_and_looks_like_an_error(veteran, outputs, summaries):
    cell = veteran.run(f"for n in range({outputs}): display(n)\n{SEGFAULT}", metadata=LAB)
    pages = [message["content"]["data"]["text/html"] for message in cell.of_kind("update_display_data")]
    assert len(pages) == summaries and all("error-background" in page and "line 2" in page for page in pages)


@pytest.mark.parametrize("options", [{"allow_stdin": False}, {"metadata": VSCODE}], ids=["batch", "VS Code"])
def test_where_nothing_is_hidden_nothing_is_added(veteran, options):
    assert not veteran.ok(MANY_OUTPUTS, **options).of_kind("display_data")


def test_lab_gets_the_sentences_as_html_and_users_text_stays_text(veteran):
    cell = veteran.run(SEGFAULT, metadata=LAB)
    (after,) = (message["content"]["data"] for message in cell.of_kind("display_data"))
    assert "Cause" not in cell.report and "Cause" in after["text/html"] and "State:" in after["text/plain"]
    veteran.run(f"{SEGFAULT}  # <b>", metadata=LAB)
    page = json.dumps(
        [m["content"]["data"]["text/html"] for m in veteran.ok("%safe report", metadata=LAB).of_kind("display_data")]
    )
    assert "&lt;b&gt;" in page and "<b>" not in page


def widget_updates(messages):
    return [message["content"]["data"].get("state") for message in messages if message["msg_type"] == "comm_msg"]


def test_a_cells_report_is_not_swallowed_by_an_output_widget(veteran):
    cell = veteran.run(f"import ipywidgets\nwith ipywidgets.Output(): {SEGFAULT}")
    before_error = cell.messages[: cell.messages.index(cell.of_kind("error")[0])]
    assert widget_updates(before_error)[-2:] == [{"msg_id": cell.id}, {"msg_id": ""}]


def test_only_unfinished_bars_turn_red(veteran):
    cell = veteran.crash(
        "from ipywidgets import IntProgress; half, full = IntProgress(50), IntProgress(); full.value = 100"
    )
    assert widget_updates(cell.messages).count({"bar_style": "danger"}) == 1


def test_a_report_that_the_sliders_next_step_clears_moves_to_the_cell(nb):
    cell = nb.ok(
        "import ctypes, ipywidgets; slider = ipywidgets.IntSlider(); print(slider.model_id, end='')\n"
        "ipywidgets.interact(lambda x: x == 1 and ctypes.string_at(0), x=slider);"
    )

    def drag(value):
        content = {"comm_id": cell.text("stream"), "data": {"method": "update", "state": {"value": value}}}
        step = nb.request("comm_msg", content)
        assert nb.wait_until(lambda: step.idle)
        return step

    def under_cell():
        return "".join(text_of(m) for m in nb.iopub if m["parent_header"].get("msg_id") == cell.id)

    assert "NativeCrash" in drag(1).report and "NativeCrash" not in under_cell()
    drag(2)
    assert "NativeCrash" in under_cell()
    assert "widget's callback" in nb.ok("1").shown
