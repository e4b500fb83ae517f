"""Logs of each format become the incidents that they describe."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safe_torch.diagnosis import diagnose
from safe_torch.evidence.logs import read_log
from safe_torch.evidence.logs.draft import MOST_FRAMES
from safe_torch.evidence.logs.tally import MOST_INCIDENTS
from safe_torch.report.explanation import render

SAMPLES = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("samples").glob("*.log"))}
LINES = [line for text in SAMPLES.values() for line in text.splitlines()]
each_sample = pytest.mark.parametrize("text", SAMPLES.values(), ids=SAMPLES)
quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def names(incident):
    return [frame.function for frame in incident.stack]


def test_gdb_with_threads_wrapped_frames_and_a_pager():
    (crash,) = read_log(SAMPLES["gdb_threads"])
    assert (crash.kind, crash.signal, crash.program) == ("crash", "SIGABRT", "/opt/env/bin/python")
    assert [(thread.id, thread.culprit) for thread in crash.threads] == [(2, True), (1, False)]
    assert names(crash) == ["raise", "__GI_abort", "", "tiles::Reader::fill(unsigned long)", "tiles::Reader::run"]
    assert crash.stack[3].library.endswith("/tiles/_core.so")
    assert (crash.stack[4].file, crash.stack[4].line) == ("src/reader.cpp", 88)
    assert re.search('std::length_error.*"vector::reserve"', diagnose(crash)[0].cause)


def test_an_interrupted_program_is_a_hang_not_a_crash():
    (hang,) = read_log(SAMPLES["gdb_hang"])
    assert (hang.kind, hang.signal, len(hang.stack)) == ("exit_hang", "", 4)


def test_frames_shown_one_at_a_time_give_way_to_a_backtrace():
    stray = "(gdb) up 2\n#2  0x00007ffff6a23333 in __run_exit_handlers () from /lib64/libc.so.6\n"
    before, _, backtrace = SAMPLES["gdb_hang"].partition("(gdb) bt\n")
    assert names(read_log(before + stray)[0]) == ["pthread_cond_destroy@@GLIBC_2.3.2", "__run_exit_handlers"]
    assert read_log(before + stray + backtrace) == read_log(SAMPLES["gdb_hang"])


def test_the_place_where_gdb_stopped_may_be_wrapped():
    (crash,) = read_log("Program received signal SIGSEGV, x\n0x00007f0000001000 in fill ()\n   from /srv/libgrid.so")
    assert [(frame.function, frame.library) for frame in crash.stack] == [("fill", "/srv/libgrid.so")]


def test_a_thread_that_pyspy_calls_idle_is_not_said_to_be_at_work():
    dump = 'Process 5: python a.py\nThread 5 ({}): "MainThread"\n  0x7f00 (libc.so.6)\n  fill (a.py:3)'
    rules = [diagnose(*read_log(dump.format(state)))[0].rule for state in ("idle", "active")]
    assert rules == ["unexplained-wait", "unexplained-work"]


def test_glibc_backtrace_and_memory_map():
    (crash,) = read_log(SAMPLES["glibc"])
    assert (crash.signal, crash.last_words) == ("SIGABRT", ["double free or corruption (out)"])
    assert names(crash) == ["", "image::Canvas::~Canvas()", ""]
    assert crash.libraries == ["/opt/env/bin/python3.6", "/srv/libimage.so"]


def test_a_handlers_own_frames_are_dropped():
    (crash,) = read_log(SAMPLES["own_handler"])
    assert [frame.library for frame in crash.stack] == ["/srv/libomp.so", "/srv/libnet.so"]
    assert names(crash)[1] == "net::Pool::start(int)::{lambda()#1}::operator()() const"


def test_faulthandler_and_the_shell_tell_of_one_crash():
    (crash,) = read_log(SAMPLES["faulthandler"])
    assert (crash.signal, names(crash)) == ("SIGSEGV", ["toarray", "<module>"])


def test_a_build_log_holds_two_failures():
    lookup, compiler = read_log(SAMPLES["build"])
    assert (lookup.kind, lookup.program) == ("exit", "/usr/bin/ninja")
    assert (compiler.signal, compiler.program) == ("SIGABRT", "gcc")
    assert names(compiler) == ["abort", "__libc_malloc", "expand_call(tree_node*, rtx_def*, int)"]
    assert (compiler.stack[2].file, compiler.stack[2].line) == ("../../gcc/calls.cc", 2710)


def test_the_backtrace_in_a_torch_exception():
    trace = (
        "frame #0: c10::Error::Error(std::string) + 0x57 (0x7f1000002617 in /env/torch/lib/libc10.so)\n"
        "frame #1: <unknown function> + 0xd6de4 (0x7f20000d6de4 in /lib/libstdc++.so.6)\n"
    )
    (crash,) = read_log("terminate called after throwing an instance of 'c10::Error'\n" + trace)
    assert names(crash) == ["c10::Error::Error(std::string)", ""] and crash.stack[1].library == "/lib/libstdc++.so.6"
    assert read_log("RuntimeError: shapes differ\n" + trace) == []


def test_a_glog_backtrace():
    (crash,) = read_log(
        "*** SIGSEGV (@0x0) received by PID 7 (TID 0x7f00) from PID 0; stack trace: ***\n"
        "    @     0x7f1000001000 (unknown)\n"
        "    @     0x7f1000002000         96  graph::Node::run()\n"
    )
    assert (crash.signal, names(crash)) == ("SIGSEGV", ["", "graph::Node::run()"])


@pytest.mark.parametrize(
    "text",
    [
        "Caught signal 11 (Segmentation fault: bad)\n 0 0x0000000000001000 killpg()  ???:0\n"
        " 1 0x0000000000002000 grid::fill()  grid.cpp:0\n 2 0x0000000000003000 grid::run()  :0",
        "C++ Traceback (most recent call last):\n---\n0   grid::run\n1   grid::fill\n---\n"
        "FatalError: `Segmentation fault` is detected by the operating system.",
        "Signal: 11 (SEGV)\nStack trace of thread 7:\n#0  0x00007f0000001000 grid::fill (libgrid.so + 0x1000)\n"
        "#1  0x00007f0000002000 grid::run (libgrid.so + 0x2000)",
        "(1a.2b): Access violation - code c0000005 (first chance)\n"
        "00 000000aa`00001000 00007ffa`00002000     : grid!grid::fill+0x14\n"
        "01 000000aa`00001040 00007ffa`00003000     : grid!grid::run+0x2c",
        "Exception thrown at 0x00007FFA00001000 (grid.pyd) in python.exe: 0xC0000005: Access violation.\n"
        ">\tgrid.pyd!grid::fill(int rows) Line 12\tC++\n \tgrid.pyd!grid::run() Line 40\tC++",
    ],
    ids=["UCX", "Paddle", "coredumpctl", "WinDbg", "Visual Studio"],
)
def test_one_stack_in_several_formats(text):
    (crash,) = read_log(text)
    assert (crash.signal, names(crash)) == ("SIGSEGV", ["grid::fill", "grid::run"])
    assert re.search("Upgrade the package that provides (lib)?grid", diagnose(crash)[0].advice)


@pytest.mark.parametrize(("role", "python"), [("Current thread", ["solve"]), ("Thread", [])])
def test_the_c_stack_of_python_3_14_goes_under_the_failing_threads(role, python):
    (crash,) = read_log(
        f"Fatal Python error: Segmentation fault\n{role} 0x7f01 [python] (most recent call first):\n"
        '  File "/srv/job.py", line 3 in solve\n'
        "Current thread's C stack trace (most recent call first):\n"
        '  Binary file "python", at _Py_DumpStack+0x40 [0x550000001000]\n'
        '  Binary file "/lib/libc.so.6", at +0x3c000 [0x7f0000001000]\n'
        '  Binary file "/env/site-packages/grid/_core.so", at fill+0x10 [0x7f0000002000]\n'
        '  Binary file "python", at _PyEval_EvalFrameDefault+0x20 [0x550000002000]\n'
    )
    assert names(crash) == ["fill", *python] and "inside grid, in fill" in diagnose(crash)[0].cause


def test_a_stack_that_lacks_its_first_frames_is_not_said_to_end_where_it_starts():
    stack = [f"#{n} 0x00007f000000{n}000 in _PyEval_Vector () from /lib/libpython3.11.so" for n in (7, 8, 9)]
    (failure,) = read_log("\n".join(stack))
    assert failure.stack[0].omitted == 6 and diagnose(failure)[0].rule == "unknown"
    assert read_log("\n".join(stack[:2])) == []


def test_an_abort_with_no_message_says_where_to_find_one():
    silent, spoken = (diagnose(*read_log(f"{said}\nAborted (core dumped)"))[0] for said in ("step 1", "ERROR: no room"))
    assert "pytest" in silent.advice and "pytest" not in spoken.advice


def test_a_backtrace_with_no_signal_gives_only_possibilities():
    frames = [
        "#0 0x10 in _int_malloc () from /lib/libc.so.6",
        "#1 0x20 in malloc () from /lib/libc.so.6",
        "#2 0x30 in f ()",
    ]
    (failure,) = read_log("\n".join(frames))
    assert [(finding.rule, finding.certainty) for finding in diagnose(failure)] == [("heap-corruption", "possible")]
    assert read_log(" ".join(frames)) == [failure]


def test_a_class_called_fatal_in_a_table_is_no_failure():
    assert read_log("       MILD    0.90    0.80    400\n      FATAL    0.50    0.25     40\n") == []


def test_an_import_error_does_not_explain_a_later_fault():
    error, fault = read_log("ImportError: libGL.so.1: cannot open shared object file\nSegmentation fault (core dumped)")
    assert [diagnose(failure)[0].rule for failure in (error, fault)] == ["missing-library", "unknown"]


@each_sample
def test_json_records_change_nothing(text):
    records = (json.dumps({"log": line, "stream": "stderr"}) for line in text.splitlines(keepends=True))
    assert read_log("\n".join(records)) == read_log(text)


def test_a_dump_from_a_real_python():
    code = "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)"
    child = subprocess.run([sys.executable, "-X", "faulthandler", "-c", code], capture_output=True, text=True)
    (crash,) = read_log(child.stderr)
    assert (crash.signal, names(crash)) == ("SIGSEGV", ["string_at", "<module>"])


@pytest.mark.parametrize(
    ("text", "signal", "rule"),
    [
        ("Segmentation fault", "SIGSEGV", "unknown"),
        ("fit.service: Main process exited, code=dumped, status=11/SEGV", "SIGSEGV", "unknown"),
        ("zsh: segmentation fault  python fit.py", "SIGSEGV", "unknown"),
        ("[1]    4410 illegal hardware instruction  python fit.py", "SIGILL", "unsupported-instruction"),
        ("[1]    4410 IOT instruction (core dumped)  python fit.py", "SIGABRT", "unknown"),
        ("zsh: killed     python fit.py", "SIGKILL", "killed"),
        (">>> import grid\nSegmentation fault (core dumped)", "SIGSEGV", "during-import"),
        (
            "traps: python[77] trap invalid opcode ip:7f00 sp:7ffc error:0 in libx.so[7f00+100]",
            "SIGILL",
            "unsupported-instruction",
        ),
        ("The pool is terminating: it has no room.\n\n - Try a larger one.", "", "own-words"),
        ("thread 'main' panicked at 'no such row', src/lib.rs:1:1", "", "rust-abort"),
        ("#  SIGSEGV (0xb) at pc=0x01, pid=1\n# J 11 c1 org.grid.io.Page.put(J)V (9 bytes)", "SIGSEGV", "package-bug"),
        (
            'Process ForkProcess-1:\nFile "db.py", line 9, in ping\n  with self._lock:\nKeyboardInterrupt',
            "",
            "fork-inherited-lock",
        ),
        ("Fin du processus : -1073741819 (0xC0000005)", "SIGSEGV", "unknown"),
        ("Killed: 9", "SIGKILL", "killed"),
        ("run.sh: line 2: 615 Bus error: 10           python load.py", "SIGBUS", "unreadable-mapping"),
        ("Bus error: 7", "SIGBUS", "unreadable-mapping"),
        ("job ended with exit code 139, steps Aborted: 0", "SIGSEGV", "unknown"),
        ("grid.c:40: GRID_ASSERT(rows > 0) failed\nstep 2", "SIGABRT", "own-words"),
        ("nanny - WARNING - Worker exceeded 95% memory budget. Restarting", "", "out-of-memory-kill"),
        ("reader: cannot open `a.wav'\nProgram received signal SIGSEGV, x\n(gdb) bt", "SIGSEGV", "own-words"),
        ("reader: cannot open `a.wav'\nstep 1\nSegmentation fault", "SIGSEGV", "unknown"),
        ("Program received signal SIGSEGV, x\n0x0000000000000000 in ?? ()", "SIGSEGV", "null-pointer"),
        ("Caught signal 7 (Bus error)\n 0 0x0000000000001000 ncclCommInit()  ???:0", "SIGBUS", "shared-memory-full"),
        ("EXC_BAD_ACCESS (SIGSEGV)", "SIGSEGV", "unknown"),
        ("Caught signal 7 (Bus error: bad address)", "SIGBUS", "unreadable-mapping"),
        ("Caught signal 11 (Segmentation fault: invalid permissions)", "SIGSEGV", "unknown"),
        ("Fatal Python error: Fatal Python error: Bus errorBus error", "SIGBUS", "unreadable-mapping"),
        ("qemu: uncaught target signal 4 (Illegal instruction) - core dumped", "SIGILL", "emulated-processor"),
        (
            "The kernel died\nCould not locate cudnn_graph64_9.dll.\nInvalid handle. Cannot load symbol cudnnCreate",
            "SIGABRT",
            "missing-library",
        ),
        (
            "* thread #2, stop reason = EXC_BAD_ACCESS (code=1)\nframe #0: 0x01 libomp.dylib`__kmp_wait + 8",
            "SIGSEGV",
            "several-copies",
        ),
        (
            'Fatal Python error: Segmentation fault\nFile "urllib/request.py", line 9 in getproxies_macosx_sysconf',
            "SIGSEGV",
            "fork-after-threads",
        ),
        ("QWidget: Must construct a QApplication first\nAbort trap: 6", "SIGABRT", "own-words"),
        ("Process finished with exit code -1073741571 (0xC00000FD)", "SIGSEGV", "stack-overflow"),
        ("Process finished with exit code -1073740791 (0xC0000409)", "SIGABRT", "fail-fast"),
        ("Disposing session as kernel process died ExitCode: 3221226356, Reason:", "SIGABRT", "heap-corruption"),
        ("Windows fatal exception: code 0xc06d007f", "", "dll-load-failed"),
        ("ImportError: DLL load failed while importing _core: The module could not be found.", "", "dll-load-failed"),
        ('OSError: [WinError 1455] The paging file is too small. Error loading "C:/a.dll"', "", "commit-limit"),
        ("[I 10:00:00.000 ServerApp] AsyncIOLoopKernelRestarter: restarting kernel (1/5)", "", "unknown"),
        (
            "Mar 1, 2025, 9:15:04 AM\tINFO\tKernelRestarter: restarting kernel (1/5)\n"
            "Mar 1, 2025, 9:15:02 AM\tWARNING\tfree(): invalid pointer",
            "SIGABRT",
            "heap-corruption",
        ),
        ("srun: error: node3: task 2: Segmentation fault", "SIGSEGV", "unknown"),
        (
            "job.sh: line 9: 77 Killed  python a.py\nslurmstepd: error: Detected 1 oom_kill event in StepId=5.batch.",
            "SIGKILL",
            "out-of-memory-kill",
        ),
        (
            "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2025-03-01T09:15:02 DUE TO PREEMPTION ***",
            "",
            "job-cancelled",
        ),
        ("=>> PBS: job killed: walltime 3610 exceeded limit 3600", "", "time-limit"),
        ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=900)", "", "collective-timeout"),
        ("# There is insufficient memory for the Java Runtime Environment to continue.", "", "java-memory"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "", "gpu-memory"),
        ("2025-03-01 09:15:02.120: F ./grid/plan.h:55] tiles > 0 is false", "", "own-words"),
        ("LLVM ERROR: Symbol not found: __svml_sin8", "", "own-words"),
        ("ImportError: dlopen(/env/a.so, 2): Symbol not found: _cblas_sdot", "", "undefined-symbol"),
        ("concurrent.futures.process.BrokenProcessPool: A process was terminated abruptly", "", "unknown"),
        (
            'File "/env/lib/python3.11/ssl.py", line 9, in read\n  return self._read()\nKeyboardInterrupt',
            "",
            "waits-for-network",
        ),
        ("Illegal instruction (core dumped)", "SIGILL", "unsupported-instruction"),
        ("[1]+  Bus error               python load.py", "SIGBUS", "unreadable-mapping"),
        ("job.sh: line 9: 31337 Killed                  python big.py", "SIGKILL", "killed"),
        ("[812.5] Out of memory: Killed process 77 (python) total-vm:9kB", "SIGKILL", "out-of-memory-kill"),
        ("python[77]: segfault at 0 ip 00007f00 sp 00007ffc error 4 in libx.so", "SIGSEGV", "package-bug"),
        ("Process finished with exit code 136 (interrupted by signal 8: SIGFPE)", "SIGFPE", "integer-division"),
        ("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed.", "SIGKILL", "killed"),
        ("CalledProcessError: Command 'x' died with <Signals.SIGSEGV: 11>.", "SIGSEGV", "unknown"),
        ("memory allocation of 4096000000 bytes failed\nAborted", "SIGABRT", "failed-allocation"),
        ("qt.qpa.xcb: could not connect to display\nAborted (core dumped)", "SIGABRT", "no-display"),
        ("OMP: Error #15: Initializing libomp.so, but found libiomp5.so already", "SIGABRT", "duplicate-openmp"),
        ("ImportError: /env/_C.so: undefined symbol: _ZN2at4zeroEv", "", "undefined-symbol"),
        (
            "ImportError: /lib/libm.so.6: version `GLIBC_2.29' not found (required by a.so)",
            "",
            "missing-symbol-version",
        ),
        ("ImportError: libGL.so.1: cannot open shared object file: No such file or directory", "", "missing-library"),
        ("libgomp: Thread creation failed: Resource temporarily unavailable", "", "failed-thread-creation"),
        ("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "", "fork-after-cuda"),
        ("RuntimeError: CUDA error: misaligned address", "", "sticky-cuda-error"),
        (
            "k.cu:9: f: block: [0,0,0] Assertion `t < n` failed.\nCUDA error: device-side assert triggered",
            "",
            "sticky-cuda-error",
        ),
    ],
)
def test_a_line_or_two_can_be_enough(text, signal, rule):
    (failure,) = read_log(f"starting\n{text}\n")
    assert (failure.signal, diagnose(failure)[0].rule) == (signal, rule)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "epoch 1 loss 0.4",
        "- the exporter gives a Segmentation fault on ARM",
        "test_free_invalid_pointer PASSED; SIGSEGV handler installed",
        "fixed: free(): invalid pointer, Segmentation fault",
        "Aborted the upload\nKilled 3 idle workers\nAborted!",
        "Passed: 40\nAborted: 0\nSkipped: 2",
        "mutants Survived: 2\nKilled: 91",
        "transactions Aborted: 3\nBus error: 0",
        "Could not load dynamic library 'libnvinfer.so.7'; dlerror: libnvinfer.so.7: cannot open shared object file",
        "qt.qpa.xcb: could not connect to display\nfalling back to offscreen",
        "thread 'main' panicked at src/lib.rs:1:1:\noops\nrecovered",
        "#1 priority (urgent)\n#0 build step (cached)",
        "[I 10:00:00.000 ServerApp] Kernel started: 1234-5678\nERROR: no such notebook",
        "tcmalloc: large alloc 9000000000 bytes == 0x7f00\nepoch 2",
        "fatal: not a git repository\nProcess 12: done\nThread 3:\nexit code 0",
        "Process finished with exit code -1073741510 (0xC000013A: interrupted by Ctrl+C)",
        "all done\nTerminating idle workers",
        "done!next\nloading grid.dll!\nsheet!total(3)",
        "buffer allocated at [0x7f0000001000]",
        'Program received signal SIGPIPE, Broken pipe.\nThread 1 "a" received signal SIGINT, Interrupt.',
        'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError: 1\nexit code 1',
    ],
)
def test_alarming_words_are_not_a_failure(text):
    assert read_log(text) == []


@each_sample
@pytest.mark.parametrize(
    "prefix",
    [
        "> ",
        ">> > ",
        "    ",
        "2025-03-01T09:15:02.1234567Z ",
        "2025-03-01T09:15:02.123456789+01:00 stderr F ",
        "2025-03-01 09:15:02,120 - runner - ERROR - ",
        "2025-03-01 09:15:02 INFO ",
        "Mar  1 09:15:02 node7 run.sh[88]: ",
        "[E 09:15:02.120 ServerApp] ",
        "[rank3]: ",
        "[1,0]<stderr>:",
        "worker-1  | ",
        " 12: ",
        "\x1b[36m(Trainer pid=41, ip=10.0.0.2)\x1b[0m ",
        "#14 31.07 ",
        "WARNING:root:",
    ],
)
def test_line_prefixes_change_nothing(text, prefix):
    assert read_log("".join(prefix + line for line in text.splitlines(keepends=True))) == read_log(text)


@each_sample
@pytest.mark.parametrize("size", [1, 7, 64])
def test_where_the_text_is_cut_into_pieces_changes_nothing(text, size):
    text = text.replace("\n", "\r\n")
    assert read_log(text[start : start + size] for start in range(0, len(text), size)) == read_log(text)


@each_sample
def test_colours_change_nothing(text):
    assert read_log("\x1b[1;31m" + text.replace(" ", "\x1b[m \x1b[34m")) == read_log(text)


@each_sample
def test_a_failure_pasted_twice_counts_once(text):
    assert read_log(text + "\nAnd again today:\n" * 20 + text) == read_log(text)


@each_sample
def test_the_position_in_a_long_log_does_not_matter(text):
    for lines in range(4060, 4100, 3):
        assert read_log("epoch 1 loss 0.\n" * lines + text + "epoch 2\n" * 9000) == read_log(text)


def test_a_first_line_quoted_earlier_is_not_a_second_failure():
    title = "double free or corruption (out)\n" + "some words\n" * 30
    assert read_log(title + SAMPLES["glibc"]) == read_log(SAMPLES["glibc"])


def test_lldb_shows_the_stopped_thread_twice_and_it_counts_once():
    (crash,) = read_log(SAMPLES["lldb"])
    assert names(crash) == ["__kmp_fork_barrier(int, int)", "__kmp_launch_thread", "_pthread_start"]
    assert (crash.signal, crash.fault.region, len(crash.threads), len(crash.libraries)) == ("SIGSEGV", "null", 1, 2)


def test_a_macos_report():
    (crash,) = read_log(SAMPLES["macos"])
    assert names(crash) == ["_os_log_preferences_refresh", "SCDynamicStoreCopyProxies", "get_proxy_settings", ""]
    assert crash.stack[2].library.startswith("/opt/env/") and len(crash.threads) == 2


def test_a_jvm_aborts_after_its_report_of_a_fault():
    (crash,) = read_log(SAMPLES["jvm"])
    assert (crash.signal, crash.fault.address) == ("SIGSEGV", 0x18)
    assert names(crash) == ["codec_inflate", "Java_codec_Native_inflate", "codec.Native.inflate"]


def test_a_dump_of_stacks_is_a_possible_hang():
    (hang,) = read_log(SAMPLES["pyspy"])
    assert (hang.kind, hang.culprit.name, names(hang)[0]) == ("stall", "MainThread", "acquire")
    code = "import faulthandler, time; faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(60)"
    (hang,) = read_log(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr)
    assert (hang.kind, names(hang)) == ("stall", ["<module>"])


def test_a_library_reached_through_a_packages_folder_is_not_that_packages():
    frame = "#0 0x10 in gemm () from /env/site-packages/scipy/sparse/../../../libfast.so"
    (crash,) = read_log(f"Program received signal SIGSEGV, Segmentation fault.\n{frame}")
    assert crash.stack[0].library == "/env/libfast.so" and diagnose(crash)[0].rule == "unknown"


def test_a_native_threads_crash_is_laid_to_the_call_that_it_worked_for():
    (crash,) = read_log(SAMPLES["faulthandler"].replace("Current thread", "Thread"))
    assert not crash.culprit and "Upgrade scipy" in diagnose(crash)[-1].advice


def test_the_thread_that_holds_up_a_dump_need_not_be_the_main_one():
    dump = SAMPLES["pyspy"].replace('"MainThread"', '"Worker"').replace('"Thread-1"', '"MainThread"')
    assert [(finding.rule, finding.certainty) for finding in diagnose(*read_log(dump))] == [("lock-file", "possible")]


def test_a_fatal_message_with_no_ending_is_only_a_possible_cause():
    (failure,) = read_log("The pool is terminating: it has no room.")
    assert [(finding.rule, finding.certainty) for finding in diagnose(failure)] == [("own-words", "possible")]


@pytest.mark.parametrize("row", ["{}\t{}\t{}", "{} | {} | {}", '"{}",{},"{}"'])
def test_colabs_log_is_read_from_its_end(row):
    rows = [
        ("Mar 1, 2025, 1:00:04 PM", "INFO", "KernelRestarter: restarting kernel (1/5), keep random ports"),
        ("Mar 1, 2025, 1:00:02 PM", "WARNING", "what(): no such row"),
        ("Mar 1, 2025, 1:00:02 PM", "WARNING", "terminate called after throwing an instance of 'std::range_error'"),
        ("Mar 1, 2025, 11:59:00 AM", "INFO", "Kernel started"),
    ]
    for order in (rows, rows[::-1]):
        (crash,) = read_log("\n".join(row.format(*fields) for fields in order))
        assert re.search("range_error.*no such row", diagnose(crash)[0].cause)


def test_a_parents_notice_far_below_is_not_a_second_failure():
    notice = "\nsome words" * 40 + "\nKernelRestarter: restarting kernel (1/5)"
    assert read_log(SAMPLES["glibc"] + notice) == read_log(SAMPLES["glibc"])


def test_an_authors_theory_is_not_the_programs_last_words():
    (crash,) = read_log("I think the Error: bad driver is my problem\nAborted (core dumped)")
    assert diagnose(crash)[0].rule == "unknown"


def test_a_deep_stack_is_counted_not_kept():
    stack = "".join(f"#{number} 0x0000555555555290 in walk () at tree.c:7\n" for number in range(5000))
    (crash,) = read_log("Program received signal SIGSEGV, Segmentation fault.\n" + stack)
    assert len(crash.stack) == MOST_FRAMES and sum(1 + frame.omitted for frame in crash.stack) == 5000


def test_of_very_many_large_dumps_only_the_failing_threads_are_kept():
    idle = "".join(
        f"Thread 0x{n:x} (most recent call first):\n" + 'File "a.py", line 1 in f\n' * 100 for n in range(1, 60)
    )
    dump = 'Fatal Python error: Aborted\n{}Current thread 0xff (most recent call first):\nFile "a.py", line 1 in g{}\n'
    found = read_log("".join(dump.format(idle, number) for number in range(5)))
    assert [len(crash.threads) for crash in found] == [60, 60, 60, 1, 1] and names(found[-1]) == ["g4"]


def test_of_very_many_failures_the_last_is_kept():
    found = read_log("".join(f"p{number}: symbol lookup error: a.so: undefined symbol: f\n" for number in range(300)))
    assert len(found) == MOST_INCIDENTS and (found[0].program, found[-1].program) == ("p0", "p299")


fragments = st.builds(lambda line, a, b: line[a:][:b], st.sampled_from(LINES), st.integers(0, 9), st.integers(0, 150))


@quick
@given(st.lists(st.sampled_from(LINES) | fragments | st.text(max_size=20), max_size=40))
def test_any_jumble_of_lines_gives_printable_text(lines):
    incidents = read_log("\n".join(lines))
    for incident in incidents:
        incident.findings = diagnose(incident, incidents)
        assert incident.findings or incident.kind not in ("crash", "exit")
    assert not set(render(incidents)) & {"\x1b", "\r", "\0"}


@quick
@given(st.sampled_from(list(SAMPLES.values())), st.integers(0, 1200))
def test_a_cut_log_never_shows_more_failures_than_the_whole(text, length):
    assert len(read_log(text[:length])) <= len(read_log(text))
