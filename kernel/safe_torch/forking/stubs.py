"""The machine code of `stubs.s`, and the records that it reads and writes."""

import ctypes

CODE = bytes.fromhex(
    "00000000000000000000000000000000f30f1efa837e08b37406ff25e0ffffff488b5e184989d44983bc2490000000fc7531498b8424a800"
    "0000483b43107523498b8424a0000000483b43187515488b432049898424900000004983ac24a8000000024c896328b89e000000bf031000"
    "00488d73300f05c7430401000000b8ca000000488d7b04be81000000ba010000000f05b8ca000000488d3bbe80000000ba010000004c8d53"
    "380f05833b00741ff048ff4b087fdcb80300000087430448837b08007e09c7430401000000ebc4c74304020000004981bc2490000000db00"
    "00007523498b8c24a80000006681390f057514498bbc24e000000081bfd0010000535850467401c38b87d80100008b97dc010000480fae2f"
    "b80e000000bf02000000498db4242801000031d241ba080000000f05498d64242841584159415a415b415c415d415e415f5f5e5d5b5a5848"
    "8b4c2410488b642408ffe1000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000"
    "000000000000000000000000000000000000000000000000f30f1efa4889fbb811010000488b3bbe180000000f05b84e010000488b7b0848"
    "8b731031d241ba533005530f05488b6318b80f0000000f05000000000000000000000000000000000000000000000000f30f1efab8270000"
    "000f053b05dfffffff0f4405dcffffffc300000000000000f30f1efa51b8270000000f05593b05bdffffff75093b3db9ffffff0f44f8ff25"
    "b4ffffff000000000000000000000000"
)
PAUSE_AT, REVIVE_AT, IDS_AT = 16, 416, 480
GIVE_ID_AT, TAKE_ID_AT = 16, 48  # after IDS_AT
SIGNAL_CODE = -77
SENT, PAUSED, GONE_ON, LEAVING = range(4)


class PauseRequest(ctypes.Structure):
    _fields_ = (
        ("gate", ctypes.c_int32),  # 1 while the thread is to wait
        ("state", ctypes.c_int32),
        ("timeout", ctypes.c_int64),  # in ticks
        ("program_counter", ctypes.c_int64),  # of the system call that it was seen in
        ("stack_pointer", ctypes.c_int64),
        ("again", ctypes.c_int64),  # the number with which to make that call again
        ("frame", ctypes.c_int64),
        ("descriptor", ctypes.c_int64),  # its pthread_t
        ("tick_seconds", ctypes.c_int64),
        ("tick_nanoseconds", ctypes.c_int64),
    )


class StartRecord(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("robust_list", "rseq", "rseq_size", "frame"))


class SavedRegisters(ctypes.Structure):
    """The start of the ucontext_t in which the system saves a thread's registers."""

    _fields_ = (
        ("header", ctypes.c_int64 * 5),
        *((name, ctypes.c_int64) for name in ("r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15")),
        *((name, ctypes.c_int64) for name in ("rdi", "rsi", "rbp", "rbx", "rdx", "rax", "rcx", "rsp", "rip")),
        ("flags_and_segments", ctypes.c_int64 * 6),
        ("vectors", ctypes.c_int64),
        ("spare", ctypes.c_int64 * 2),  # reserved, and neither written nor read by the system
    )
