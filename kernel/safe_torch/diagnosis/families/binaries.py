"""Clashing or missing binaries"""

import posixpath
import re

from safe_torch.base import frames, patterns
from safe_torch.base.words import whole_words
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.families.heap import heap_corruption
from safe_torch.diagnosis.rules import DEATHS, HANGS, Rank, Verdict, rule

_VENDORS = {"gomp": "GNU", "iomp5": "Intel", "omp": "LLVM"}
_MKL_LAYERS = {"libmkl_gnu_thread": "gomp", "libmkl_intel_thread": "iomp5"}
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/nix/store/")
# Parts of the C++ library that are compiled code, not templates from its headers.
_IN_LIBSTDCXX_ONLY = re.compile(
    r"^(\w+ )?std::(__cxx11::)?(locale|ctype|codecvt|num_?(put|get|punct)|ios_base|__facet_shims)\b"
)
# Symbol versions that only the library itself defines.
_OWN_VERSIONS = {"libstdc++.": ("GLIBCXX_", "CXXABI_"), "libgomp.": ("GOMP_", "OMP_"), "libgfortran.": ("GFORTRAN_",)}


@rule("duplicate-openmp", DEATHS)
def duplicate_openmp(clues: Clues) -> Verdict | None:
    """An abort with OpenMP's error 15."""
    message = clues.gave_up and clues.said(patterns.DUPLICATE_OPENMP, within=12)
    if not message:
        return None
    copies = [path for path in clues.incident.libraries if re.match(r"lib(iomp5|omp)\b", frames.file_name(path))]
    return Verdict(
        "certain",
        f"Two copies of the OpenMP runtime were loaded, and the second ({message[1]}) refused to start.",
        "Install the packages that bundle it from one source, all pip or all conda. "
        "KMP_DUPLICATE_LIB_OK=TRUE hides the error but can give wrong results.",
        [message[0], *copies],
    )


@rule("mixed-openmp", (*DEATHS, *HANGS))
def mixed_openmp(clues: Clues) -> Verdict | None:
    """The failing stack runs through two makers' OpenMP runtimes, or through one and MKL's layer for another."""
    runtimes = {runtime: frame.library for frame in clues.stack if (runtime := frames.openmp_runtime(frame))}
    layer = clues.find(library="libmkl_(gnu|intel)_thread")
    # LLVM's runtime shares Intel's interface, and conda-forge pairs it with MKL on purpose.
    if layer and runtimes and not ("omp" in runtimes and "intel_thread" in layer.library):
        runtimes.setdefault(_MKL_LAYERS[frames.file_name(layer.library or layer.file).partition(".")[0]], layer.library)
    if len(runtimes) < 2 or clues.signal_was_sent:
        return None
    makers = " and ".join(sorted(_VENDORS[runtime] for runtime in runtimes))
    names = [frames.file_name(path) for path in runtimes.values()]
    advice = "Install the packages that use OpenMP from one source. OMP_NUM_THREADS=1, set before they load, avoids it."
    if layer:
        advice = (
            "Set MKL_THREADING_LAYER=GNU (or SEQUENTIAL) before Python starts, "
            "and install numpy, MKL and the packages that use them from one source."
        )
    return Verdict(
        # A forced stop may have cut short a healthy computation.
        "possible" if clues.incident.kind in ("forced_stop", "timeout") else "likely",
        f"{makers} OpenMP are mixed in one call ({', '.join(names)}), which can hang or crash.",
        advice,
        [f"the stack passes through {' and '.join(names)}"],
    )


@rule("mkl-threading-layer", DEATHS)
def mkl_threading_layer(clues: Clues) -> Verdict | None:
    """MKL says that its threading layer does not match the OpenMP runtime, and the process ends."""
    message = clues.gave_up and clues.said(patterns.MKL_LAYER)
    if not message:
        return None
    return Verdict(
        "certain",
        f"MKL is set to use Intel's OpenMP, but GNU's ({message[1].rstrip('.')}) is already loaded.",
        "Set MKL_THREADING_LAYER=GNU before Python starts.",
        [message[0]],
    )


@rule("foreign-libstdcxx", rank=Rank.FACTOR)
def foreign_libstdcxx(clues: Clues) -> Verdict | None:
    """A bad access or a bad `free` directly inside a libstdc++ that is not the system's, or is built into a library."""
    if not (clues.bad_access or heap_corruption(clues)):
        return None
    top = next((frame for frame in clues.native if not frames.in_libc(frame)), None)
    if top and top.library and not frames.in_runtime(top) and _IN_LIBSTDCXX_ONLY.search(frames.bare_name(top)):
        return Verdict(
            "possible",
            f"{frames.file_name(top.library)} has a C++ runtime built in, which can clash with another that is loaded.",
            f"Import {clues.package.partition(' ')[0] or 'its package'} first, or last. Otherwise {clues.last_resort}",
            [f"it crashed in {frames.describe(top)}"],
        )
    if not top or not frames.file_name(top.library).startswith("libstdc++"):
        return None
    path = posixpath.normpath(top.library)
    # Every `new` and `delete` passes through it, whoever is at fault.
    if not path.startswith("/") or path.startswith(_SYSTEM_FOLDERS) or top.function.startswith("operator "):
        return None
    return Verdict(
        "possible",
        f"It failed inside {path}, which is not the system's C++ runtime. "
        "Libraries built for another copy can disagree with it about who owns memory.",
        "Update that copy (in conda, the libstdcxx-ng package), or install the packages involved from one source.",
        [f"the stack passes through {frames.describe(top)}"],
    )


@rule("damaged-library", DEATHS)
def damaged_library(clues: Clues) -> Verdict | None:
    """The loader cannot find, for a compiler's runtime library, a symbol that the same library defines."""
    message = clues.gave_up and clues.said(patterns.UNDEFINED_SYMBOL)
    if not message:
        return None
    name, version = frames.file_name(message["library"]), message["version"] or ""
    if not any(name.startswith(stem) and version.startswith(own) for stem, own in _OWN_VERSIONS.items()):
        return None
    return Verdict(
        "likely",
        f"{name} could not find one of its own symbols ({version}), so its copy on disk or in memory is damaged.",
        "Verify or reinstall its package. If the file is intact, or a reboot cures it, test the RAM with memtest86+.",
        [message[0]],
    )


@rule("undefined-symbol", DEATHS)
def undefined_symbol(clues: Clues) -> Verdict | None:
    """The loader ends the process, or an import in a log, over a symbol that no library defines."""
    forms = (patterns.UNDEFINED_SYMBOL, patterns.RELOCATION, patterns.DYLD_SYMBOL)
    message = clues.gave_up and next(filter(None, map(clues.said, forms)), None)
    if not message or damaged_library(clues) or _survived_import_error(clues, message):
        return None
    name = frames.file_name(message.groupdict().get("library", "the extension"))
    lister = "ldd -r" if "library" in message.groupdict() else "otool -L"
    return Verdict(
        "likely",
        f"{name} needs {whole_words(message['symbol'], 300) or 'a symbol'}, which no loaded library has: "
        "it was built against another version of a dependency.",
        f"Reinstall or rebuild {name} against the versions installed now. `{lister}` on it shows what it resolves to.",
        [message[0]],
    )


@rule("missing-symbol-version", DEATHS)
def missing_symbol_version(clues: Clues) -> Verdict | None:
    """The loader says that a library lacks a symbol version, such as `GLIBCXX_3.4.29`."""
    message = clues.gave_up and clues.said(patterns.MISSING_VERSION)
    if not message or _survived_import_error(clues, message):
        return None
    version, user = message["version"], frames.file_name(message["user"] or "") or "the program"
    if version.startswith("GLIBC_"):
        old, advice = "glibc", "Install a build made for this system, build it here, or run it in a newer container."
    elif version.startswith(("GLIBCXX_", "CXXABI_")):
        old, advice = "libstdc++", "Update it (in conda, libstdcxx-ng), or put a newer one first on LD_LIBRARY_PATH."
    else:
        old, advice = "library", "Install matching versions, and look for a stray copy on LD_LIBRARY_PATH."
    cause = f"The {old} that was loaded lacks {version}, which {user} was built to need."
    return Verdict("certain", cause, advice, [message.string])


@rule("missing-library", DEATHS)
def missing_library(clues: Clues) -> Verdict | None:
    """The process ends after failing to load a library, such as a part of cuDNN or MKL."""
    if not clues.gave_up:
        return None
    message = clues.said(patterns.MISSING_LIBRARY) or clues.said(patterns.CUDNN_SYMBOL)
    if not message or _survived_import_error(clues, message) or clues.said(patterns.WRONG_ARCHITECTURE):
        return None
    name = message.groupdict().get("library", "A part of cuDNN")
    search_path = {"dll": "PATH", "dylib": "DYLD_LIBRARY_PATH"}.get(name.rpartition(".")[2], "LD_LIBRARY_PATH")
    if "cudnn" in name.lower():
        advice = f"Install that major version of cuDNN, and put its lib folder on {search_path} before Python starts."
    elif "mkl" in name:
        advice = f"Reinstall mkl and numpy from one source, and look for another MKL on {search_path}."
    else:
        advice = f"Install the package that provides it, or put its folder on {search_path} before starting."
    cause = f"{name} could not be loaded: it, or something that it needs, is missing or of the wrong version."
    return Verdict("certain", cause, advice, [message[0]])


def _survived_import_error(clues: Clues, message: re.Match[str]) -> bool:
    """In a kernel these are ordinary exceptions, so such a line in the output is some other program's."""
    return not clues.from_log and bool(re.search(r"(Import|OS)Error: ", message.string))
