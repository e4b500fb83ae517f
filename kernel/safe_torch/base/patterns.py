"""What libraries print as they give up. The log readers spot failures by the patterns that the rules explain.

Every repetition that a search could restart inside is bounded, since logs are untrusted.
"""

_MALLOC_FUNCTION = (
    r"(?:free|malloc|calloc|realloc|memalign|munmap_chunk|mremap_chunk|malloc_consolidate|_?int_(?:free|malloc"
    r"|mallinfo)"
    r"|tcache_thread_shutdown|malloc_check_get_size)\(\)"
)
_MALLOC_COMPLAINT = (
    r"(?:invalid|corrupted|unaligned|double free|memory corruption|too many chunks|mismatching|smallbin|largebin"
    r"|unsorted|chunk size)"
)
HEAP = (
    rf"(?:{_MALLOC_FUNCTION}: {_MALLOC_COMPLAINT}[\w >()-]{{0,60}}"
    r"|double free or corruption(?: \([!\w]{1,10}\))?"
    r"|corrupted (?:double-linked list(?: \(not small\))?|size vs\. prev_size[ a-z]{0,25})"
    r"|invalid fastbin entry \(free\)|break adjusted to free malloc space"
    r"|malloc\.c:\d{1,6}(?:: \w{1,30}: Assertion| \(\w{1,30}\): assertion failed).*"
    r"|malloc assertion failure in .*"
    r"|Attempt to free invalid pointer|pointer being (?:freed|realloc'd) was not allocated"
    r"|[Ii]ncorrect checksum for freed object.*)"
    r"(?=:? ?(?:0x[0-9a-f]{1,16})?(?: \*\*\*)?$)"
)
BUFFER_OVERRUN = r"\*\*\* (stack smashing|buffer overflow) detected \*\*\*"
SANITIZER = r"ERROR: AddressSanitizer: (?:attempting )?([a-z]{1,20}(?:-[a-z]{1,20}){1,4})"

DUPLICATE_OPENMP = r"OMP: Error #15: Initializing ([\w.]{1,40}), but found"
MKL_LAYER = r"MKL_THREADING_LAYER=\w{1,12} is incompatible with ([\w.-]{1,60})"
UNDEFINED_SYMBOL = (
    r"(?:symbol lookup error|ImportError|OSError): (?P<library>[^:]{1,400}): undefined symbol: (?P<symbol>[^\s,]+)"
    r"(?:, version (?P<version>[\w.]{1,60}))?"
)
RELOCATION = (
    r"(?:relocation error|ImportError|OSError): (?P<library>[^:]{1,400}): symbol:? (?P<symbol>[^\s,]{1,1000}),?"
    r" version (?P<version>[\w.]{1,60}) not defined in file"
)
MISSING_VERSION = (
    r": version [`'\u2018](?P<version>[\w.]{1,60})['\u2019] not found(?: \(required by (?P<user>[^)]{1,400})\))?"
)
MISSING_LIBRARY = (
    r"(?:error while loading shared libraries:|(?:Import|OS)Error:|Could not load library|Unable to load any of"
    r"|MKL FATAL ERROR: Cannot load|Library not loaded:|Could not locate) [{']?(?:[^\s:(]{0,300}/)?"
    r"(?P<library>[\w+.-]{1,80}?\.(?:so(?:\.\d{1,4}){0,4}|dll|dylib))"
    r"(?=: cannot open shared object|[,}']|\.?$|\. | or | +Referenced)"
)
CUDNN_SYMBOL = r"Invalid handle\. Cannot load symbol (cudnn\w{1,60})"

CXX_EXCEPTION = (
    r"(?:terminate called after throwing an instance of '|terminating (?:with|due to) uncaught exception of type )"
    r"(?P<type>[\w:<>, *]{0,200}[\w>*])"
)
CXX_TERMINATE = r"terminate called without an active exception|pure virtual method called"
RUST_ABORT = (
    r"thread caused non-unwinding panic|panic in a function that cannot unwind|panic in a destructor during cleanup"
    r"|thread panicked while (?:panicking|processing panic)|fatal runtime error: (?!stack overflow).{1,100}"
)
RUST_PANIC = r"thread '[^']{0,80}'(?: \(\d{1,10}\))? panicked at .{1,200}"
RUST_OVERFLOW = r"has overflowed its stack|fatal runtime error: stack overflow"
# faulthandler announces a signal in the same words, and other threads may write into the middle of its line.
PYTHON_FATAL = (
    r"Fatal Python error: (?!.{0,200}(?:Segmentation fault|Aborted|Bus error|Illegal instruction|Floating.point"
    r"|Fatal Python error|File \"))(?<!error: Fatal Python error: )(.+)"
)
ASSERTION = r"Assertion [`'].{1,300}' failed|Assertion failed: |Check failed: "
NO_DISPLAY = r"[Cc]ould not connect to display|cannot connect to X server|cannot open display"
QT_PLUGIN = r"no Qt platform plugin could be initialized|(?:not load|not find or load) the Qt platform plugin"
CPU_FEATURE = r"compiled to use (\w{1,12}) instructions, but these aren't available"

FAILED_ALLOCATION = (
    r"memory allocation of (?P<bytes>\d{1,20}) bytes failed|(?:instance of '|exception of type )(?:std::|St9)bad_alloc"
    r"|libgomp: Out of memory|LLVM ERROR: out of memory|OpenBLAS.{0,10}Memory allocation (?:still )?failed"
    r"|cannot allocate memory for thread-local data|Allocation would exceed memory limit|out of memory allocating \d"
    r"|virtual memory exhausted|DefaultCPUAllocator: (?:can't allocate|not enough) memory|^MemoryError: std::bad_alloc"
)
MISALIGNED = (
    r"EXC_ARM_(?:DA|SP)_ALIGN|BUS_ADRALN|[Ii]nvalid address alignment|Alignment trap|[Aa]lignment fault"
    r"|misaligned pointer dereference|(?:load of|store to|access within) misaligned address|DATATYPE_MISALIGNMENT"
)
FAILED_THREAD = (
    r"libgomp: Thread creation failed|OMP: Error #34|blas_thread_init: pthread_create failed"
    r"|ThreadPoolBuildError.{0,80}(?:WouldBlock|temporarily unavailable)|thread constructor failed"
    r"|can't start new thread"
    r"|unable to create (?:new )?native thread|failed to spawn thread|creation via pthread_create\(\) failed"
    r"|pthread_create has failed"
)
OOM_KILL = (
    r"[Oo]ut of memory: Kill(?:ed)? process \d|Detected \d{1,6} oom[-_]kill event|(?:Reason|reason): {1,12}OOMKilled"
    r"|Exceeded (?:job|step) memory limit|exceeded memory limit \(\d|task \d{1,6}: Out Of Memory|TERM_MEMLIMIT"
    r"|job killed: [pv]?mem .{0,30}exceeded|killed due to (?:the node running low on memory|memory pressure)"
    r"|session crashed after using all available RAM|tried to allocate more memory than is available"
    r"|Container killed by YARN for exceeding"
)
OVER_MEMORY_BUDGET = r"exceeded \d\d?% memory budget\. +Restarting"  # Dask then sends SIGTERM
SHARED_MEMORY = r"insufficient shared memory \(shm\)|workers are out of shared memory"
CUDA_AFTER_FORK = r"Cannot re-initialize CUDA in forked subprocess|CUDA initialized before forking"
OPENMP_AFTER_FORK = r"fork\(\) called from a process already using GNU OpenMP"
BAD_LAPACK_ARGUMENT = r"(?:On entry to|incorrect on entry to) ([SDCZ](?:LASCL|GEBAL))"
COMPILER_CRASH = r"internal compiler error: (.{1,200})"
# A line from a library's own signal handler, as opposed to a sentence that mentions a crash.
HANDLED_SIGNAL = (
    r"^(?:Segmentation fault|Bus error|Illegal instruction|Floating point exception)(?:: ?\d{1,2})?$"
    r"|Caught signal (?:number )?(?:4|7|8|11)\b|\*\*\* SIG(?:SEGV|BUS|ILL|FPE)\b|Signal: Segmentation fault"
    r"|^# +SIG(?:SEGV|BUS|ILL|FPE) \(0x|severe \(174\): SIGSEGV|Program received signal SIG\w{3,4}: "
    r"|\*\*\* Break \*\*\* segmentation violation"
)
DLL_LOAD = (
    r"DLL load failed(?: while importing (?P<module>\w{1,80}))?: .{1,200}"
    r"|\[WinError (?:12[67]|182|193|1114)\].{0,120}Error loading \"(?P<library>[^\"]{1,400})\""
)
DYLD_SYMBOL = (
    r"(?:dyld|dlopen).{0,900}?(?:[Ss]ymbol not found(?: in flat namespace)?:? \(?'?|missing symbol called)"
    r"(?P<symbol>\w{0,1000})"
)
WRONG_ARCHITECTURE = r"incompatible architecture \(have '?\w{1,12}|wrong ELF class: ELFCLASS\d\d|but wrong architecture"
OTHER_PLATFORM = r"image's platform \(\S{1,30}\) does not match the detected host platform"
ROSETTA_ERROR = r"^rosetta error: .{1,200}"
NUMPY_ABI = (
    r"compiled using NumPy 1\.x cannot be run in|numpy\.\w{1,12} size changed, may indicate binary incompatibility"
    r"|module compiled against A[BP]I version 0x"
)
STATIC_TLS = r"([^\s:]{1,400}): cannot allocate memory in static TLS block|load any more object with static TLS"
REGISTERED_TWICE = (
    r"File already exists in database: \S{1,200}|registered (?:more than once|twice|multiple times)"
    r"|Only a single TORCH_LIBRARY can be used|was defined more than once|is being linked both statically and"
    r"|type \"[^\"]{1,100}\" is already registered|Key already registered with the same priority"
)
OPENBLAS_THREADS = r"tried to allocate too many memory regions|precompiled NUM_THREADS exceeded"
OBJC_AFTER_FORK = (
    r"may have been in progress in another thread when fork\(\) was called|crashed on child side of fork"
    r"|multi-threaded process forked|The process has forked and you cannot use this CoreFoundation"
)
WRONG_THREAD = (
    r"Tcl_AsyncDelete: async handler deleted by the wrong thread"
    r"|\b(?:NS|UI|Q)[A-Z]\w.{0,200}\b(?:only|must) (?:\w{1,20} ){1,4}(?:on|from) the [Mm]ain [Tt]hread"
    r"|modification of a menu's items on a non-main thread|main thread is not in main loop"
    r"|Cannot create children for a parent that is in a different thread|Most likely this is a multi-threaded client"
)
FINALIZING = r"Python runtime state: finalizing|at interpreter shutdown|FATAL: exception not rethrown"
CODE_SIGNATURE = r"Code Signature Invalid|Namespace CODESIGNING"

LARGE_ALLOCATION = r"tcmalloc: large alloc (?P<bytes>\d{1,20}) bytes|Allocation of (?P<size>\d{1,20}) exceeds \d\d?% of"
PAGING_FILE = r"\[WinError 1455\]|The paging file is too small"
GPU_HARDWARE = r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable|GPU has fallen off the bus"
GPU_MEMORY = (
    r"(?:CUDA|HIP|MPS backend) (?:error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY: out of memory$"
    r"|CUBLAS_STATUS_ALLOC_FAILED"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor"
)
GPU_UNSUPPORTED = r"no kernel image is available for execution|PTX was compiled with an unsupported toolchain"
CUDA_ASSERTION = r"block: \[[\d,]{5,30}\], thread: \[[\d,]{5,30}\] Assertion `(?P<condition>.{1,400})` failed"
COLLECTIVE_TIMEOUT = (
    r"Watchdog caught collective operation timeout|Timed out waiting \d{1,12}ms for (?:recv|send) operation"
    r"|NCCL watchdog got stuck|watchdog got stuck for \d{1,9} seconds"
)
RENDEZVOUS_TIMEOUT = r"waiting for clients\. \d{1,6}/\d{1,6} clients joined|Timed out initializing process group"
PEER_LOST = (
    r"gloo/transport.{0,200}Connection (?:closed|reset) by peer|ncclRemoteError|remote process exited or there was a"
)
TIME_LIMIT = (
    r"CANCELLED AT \S{1,30} DUE TO TIME LIMIT|job killed: walltime \d{1,12} exceeded|TERM_RUNLIMIT"
    r"|[Rr]eason: {1,12}DeadlineExceeded"
)
JOB_CANCELLED = (
    r"\*\*\* (?:JOB|STEP) \S{1,30} (?:ON \S{1,80} )?CANCELLED AT \S{1,30}(?: DUE TO (?P<reason>[A-Z][\w ]{1,40}\w))?"
)
HANGUP = r"Received (?:Signals\.SIGHUP|1) death signal|got signal: 1$"
JVM_MEMORY = r"insufficient memory for the Java Runtime Environment|java\.lang\.OutOfMemoryError"
PANIC_EXCEPTION = r"\bPanicException: .{1,600}"
NOT_WRITABLE = r"The given (?:NumPy array|buffer) is not write?able"

# Code: the runtime's name, the driver's name, and the text that both give.
_STICKY_CUDA = {
    226: ("Contained", "CONTAINED", "Invalid access of peer GPU memory over nvlink"),
    700: ("IllegalAddress", "ILLEGAL_ADDRESS", "an illegal memory access was encountered"),
    702: ("LaunchTimeout", "LAUNCH_TIMEOUT", "the launch timed out and was terminated"),
    710: ("Assert", "ASSERT", "device-side assert triggered"),
    714: ("HardwareStackError", "HARDWARE_STACK_ERROR", "hardware stack error"),
    715: ("IllegalInstruction", "ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"),
    716: ("MisalignedAddress", "MISALIGNED_ADDRESS", "misaligned address"),
    717: ("InvalidAddressSpace", "INVALID_ADDRESS_SPACE", "operation not supported on global/shared address space"),
    718: ("InvalidPc", "INVALID_PC", "invalid program counter"),
    719: ("LaunchFailure", "LAUNCH_FAILED", "unspecified launch failure"),
    721: ("TensorMemoryLeak", "TENSOR_MEMORY_LEAK", "tensor memory not completely freed"),
    810: ("MpsClientTerminated", "MPS_CLIENT_TERMINATED", "the MPS client has been terminated"),
    911: ("ExternalDevice", "EXTERNAL_DEVICE", "in external entity outside of CUDA"),
}
# Some of the texts are everyday words, so they count only where CUDA is named first. numba gives just the number.
# ROCm's HIP has the same codes and texts.
STICKY_CUDA_ERRORS = {
    code: rf"\b(?:cuda|hip)Error(?i:{runtime})\b|\bCUDA_ERROR_{driver}\b|(?:CUDA|[Cc]uda|\bHIP\b).{{0,120}}?{text}"
    rf"|CudaAPIError: \[{code}\]"
    for code, (runtime, driver, text) in _STICKY_CUDA.items()
}
STICKY_CUDA_HINTS = ("cudaError", "hipError", "CUDA_ERROR_", "CudaAPIError", *(t for _, _, t in _STICKY_CUDA.values()))
ROCM_FAULT = r"Memory access fault by GPU node-\d|HSA_STATUS_ERROR_(?:EXCEPTION|MEMORY_APERTURE_VIOLATION)"
