"""Deliberate aborts"""

import re

from safe_torch.base import frames, patterns
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.families import phases
from safe_torch.diagnosis.families.words import LONG_MESSAGE, heed, is_silent_abort, quoted
from safe_torch.diagnosis.rules import DEATHS, Rank, Verdict, rule

_STARTS_QT = r"createPlatformIntegration|^QXcbConnection::|(?i:(create|get|mk|make)_?q_?app(lication)?$|^qapp$)"


@rule("no-display", DEATHS)
def no_display(clues: Clues) -> Verdict | None:
    """Qt, GTK or X11 ends the process for want of a display, or Qt aborts as it starts and its message is lost."""
    advice = clues.worded(
        "Show images inline with matplotlib", "Save images to files (with matplotlib, MPLBACKEND=Agg)"
    )
    advice += " in place of windows such as `cv2.imshow`'s. Or run it under `xvfb-run`."
    if message := clues.gave_up and clues.said(patterns.NO_DISPLAY, within=10):
        cause = "The code tried to open a window, and there is no display to open it on."
        return Verdict("certain", cause, advice, [message[0]])
    frame = is_silent_abort(clues) and clues.find(_STARTS_QT, among=clues.stack[: len(clues.native) + 1])
    if not frame:
        return None
    cause = "Qt aborted as it started. It does so when there is no display, or its platform plugin cannot be loaded."
    return Verdict("possible", cause, advice, [f"it aborted in {frames.describe(frame)}"])


@rule("qt-plugin", DEATHS)
def qt_plugin(clues: Clues) -> Verdict | None:
    """Qt aborts because it cannot start a platform plugin, and does not blame the display."""
    message = clues.gave_up and clues.said(patterns.QT_PLUGIN)
    if not message or clues.said(patterns.NO_DISPLAY, within=10):
        return None
    return Verdict(
        "certain",
        "Qt could not start its window system. There may be no display, a missing library, or two copies of Qt.",
        "Draw with matplotlib in place of a window. With OpenCV, install only opencv-python-headless. "
        "QT_DEBUG_PLUGINS=1 shows what failed.",
        [message[0]],
    )


@rule("cxx-terminate")
def cxx_terminate(clues: Clues) -> Verdict | None:
    """An abort by the C++ runtime with no exception in flight."""
    message = clues.died_of("SIGABRT") and clues.said(patterns.CXX_TERMINATE)
    if not message:
        return None
    cause = "A C++ thread was still running when its owner was destroyed, or was ended in the middle of a call."
    if clues.said("pure virtual method called"):
        cause = "A C++ object was used while it was being destroyed, or afterwards."
    advice = f"Close the library's objects before they are dropped. If it goes on, {clues.last_resort}"
    return Verdict("likely", cause, advice, [message[0]])


@rule("python-fatal-error")
def python_fatal_error(clues: Clues) -> Verdict | None:
    """The interpreter aborts with a fatal error of its own."""
    message = clues.died_of("SIGABRT") and clues.said(patterns.PYTHON_FATAL, LONG_MESSAGE)
    if not message or phases.thread_at_shutdown(clues):
        return None
    reason = message[1]
    if re.search(r"GIL|thread state|PyThreadState_Get", reason):
        cause = "Native code called Python without holding the GIL, or was built for another Python."
        advice = "With ctypes, call Python's API through `PyDLL`. Otherwise rebuild or upgrade the extension."
    elif re.search(r"deallocating (None|True|False)|refcount", reason):
        cause = "A C extension released references that it did not own."
        advice = "Upgrade the extension that is called most often here, or run it on Python 3.12 or later."
    elif "stack overflow" in reason:
        cause = "Stack overflow: the code went on recursing while it handled a RecursionError."
        advice = "Look for an `except` clause that catches RecursionError and calls the same code again."
    elif re.search(r"init_fs_encoding|locale encoding|init_import_site|initfsencoding", reason):
        cause = "Python could not find or import its standard library as it started."
        advice = "Unset PYTHONHOME and PYTHONPATH, which may point to another Python. Or create the environment again."
    else:
        return Verdict("certain", f"Python stopped itself: {quoted(reason)}", heed(clues, reason), [message[0]])
    return Verdict("likely", cause, advice, [message[0]])


@rule("os-abort", rank=Rank.SYMPTOM)
def os_abort(clues: Clues) -> Verdict | None:
    """Python code calls `os.abort`."""
    if not clues.died_of("SIGABRT") or clues.owner:
        return None
    if not (clues.find("^os_abort", among=clues.native) or re.search(r"\bos\.abort\(\)", clues.source)):
        return None
    cause = "`os.abort` was called, which ends the process at once."
    return Verdict("likely", cause, "Raise an exception in its place.", ["an abort in `os.abort`"])


@rule("compiler-crash", DEATHS, Rank.FACTOR)
def compiler_crash(clues: Clues) -> Verdict | None:
    """GCC reports an internal error, other than being killed."""
    message = clues.said(patterns.COMPILER_CRASH) if clues.from_log else None
    if not message or message[1].startswith("Killed"):
        return None
    return Verdict(
        "certain",
        "The compiler itself failed, which no mistake in the source should cause.",
        "Build again. A failure in the same place is a compiler bug: try another version. "
        "One that moves points to the hardware: run memtest86+.",
        [message[0]],
    )
