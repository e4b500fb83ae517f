"""Why a variable stays behind."""

from safe_torch.base.words import plain


class CannotMove(Exception):
    """The message is a clause about the variable, such as "it holds an open file"."""


def error_in_words(error: BaseException) -> str:
    try:
        message = str(error).partition("\n")[0]
    except Exception:
        message = ""
    return plain(f"{type(error).__name__}: {message}" if message else type(error).__name__, 120)


def reason_for(error: BaseException, action: str) -> str:
    return plain(str(error), 200) if isinstance(error, CannotMove) else f"{action} raised {error_in_words(error)}"
