"""What the data holds"""

from safe_torch.base.incident import Certainty, Value
from safe_torch.diagnosis.clues import Clues
from safe_torch.diagnosis.rules import DEATHS, Verdict, rule

_KINDS = (*DEATHS, "forced_stop")
_CUT_SHORT = ("forced_stop", "timeout")
_NOT_ON_THE_LINE = ("earlier", "local")
CHECK_FINITE = "Find where that arises, and check with `isfinite(...).all()` before the call."


def _data_may_be_to_blame(clues: Clues) -> bool:
    if clues.incident.kind in _CUT_SHORT:
        return bool(clues.owner) and not clues.culprit.wait_kind  # it was computing, in a library
    if clues.fault.region == "file" and not clues.is_library(clues.fault.path):
        return False
    return clues.gave_up or clues.died_of("SIGSEGV", "SIGFPE", "SIGBUS", "SIGILL")


def empty_input(clues: Clues) -> Value | None:
    return next(
        (value for value in clues.incident.values if 0 in (value.shape or ()) and value.role not in _NOT_ON_THE_LINE),
        None,
    )


def is_odd(clues: Clues) -> bool:
    return any(check(clues) for check in (no_storage, non_finite_data, empty_data, constant_data, invalid_arithmetic))


@rule("no-storage")
def no_storage(clues: Clues) -> Verdict | None:
    """A memory fault while a tensor or a module has shapes but no data, as on the meta device."""
    value = clues.with_trait("no_storage")
    if not value or not clues.bad_access:
        return None
    return Verdict(
        "likely" if clues.fault.region == "null" and value.role not in _NOT_ON_THE_LINE else "possible",
        f"`{value.name}` has no storage: it has a shape but no data, as meta and fake tensors do. "
        "Native code that takes its pointer gets null.",
        "Give it real data first: load the weights, or use `to_empty(device=...)` and then initialise them."
        if "meta" in value.device
        else "Call that code on a plain tensor, outside `vmap`, `grad` and tracing, "
        "or register it with `torch.library`.",
        [f"{value.name} has no storage"],
    )


@rule("non-finite-data", _KINDS)
def non_finite_data(clues: Clues) -> Verdict | None:
    """An array that the call uses, or that the cell has just made, holds NaN or infinity."""
    value = clues.with_trait("nan", "infinite")
    if not value or not _data_may_be_to_blame(clues):
        return None
    what = " and ".join(word for trait, word in (("nan", "NaN"), ("infinite", "infinity")) if trait in value.traits)
    return Verdict(
        "possible",
        f"`{value.name}` holds {what}. Native code can turn a non-finite number into a wild index or an endless loop.",
        f"{CHECK_FINITE} Drop or replace such values (`nan_to_num`).",
        [f"{value.name} holds {what}"],
    )


@rule("empty-data", DEATHS)
def empty_data(clues: Clues) -> Verdict | None:
    """Something that the call uses has no elements."""
    value = empty_input(clues)
    if not value or not _data_may_be_to_blame(clues):
        return None
    fits = clues.fault.region == "null" or clues.died_of("SIGFPE")
    certainty: Certainty = (
        "likely" if fits and clues.package and value.type not in ("list", "str", "bytes") else "possible"
    )
    return Verdict(
        certainty,
        f"`{value.name}` is empty, with shape {tuple(value.shape or ())}. "
        "Native code often takes an element for granted.",
        "Skip the call when there is no data, and find the filter or slice that left nothing.",
        [f"{value.name} has no elements"],
    )


@rule("constant-data", _KINDS)
def constant_data(clues: Clues) -> Verdict | None:
    """An input's rows are all the same, and the failure is endless work, a division, or follows invalid arithmetic."""
    value = clues.with_trait("constant")
    if not value or value.role in _NOT_ON_THE_LINE or not _data_may_be_to_blame(clues):
        return None
    # Arrays of ones and zeros are everywhere, so being constant is not suspicious by itself.
    endless = clues.overflowed_stack or clues.incident.kind in _CUT_SHORT
    if not (endless or clues.died_of("SIGFPE") or clues.incident.warnings):
        return None
    warned = f' NumPy warned of "{clues.incident.warnings[-1]}".' if clues.incident.warnings else ""
    return Verdict(
        "possible",
        f"`{value.name}` is constant: its rows are all identical. With no variance, "
        f"scaling divides by zero and gives NaN, and splitting the points never ends.{warned}",
        "Check that this is the data you meant to pass. If it is, drop duplicates or add a little noise.",
        [f"{value.name} is constant"],
    )


@rule("invalid-arithmetic", _KINDS)
def invalid_arithmetic(clues: Clues) -> Verdict | None:
    """NumPy warned of an invalid value, a division by zero or an overflow in the failing cell."""
    if (
        not clues.incident.warnings
        or not _data_may_be_to_blame(clues)
        or non_finite_data(clues)
        or constant_data(clues)
    ):
        return None
    warning = clues.incident.warnings[-1]
    return Verdict(
        "possible",
        f'NumPy warned of "{warning}" just before, so NaN or infinity may have reached native code.',
        'Call `np.seterr(all="raise")` to stop where that happens. Look for constant, empty or non-finite input.',
        [warning],
    )
