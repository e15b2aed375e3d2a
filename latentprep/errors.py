"""The three ways in which work stops: a wrong request, a failed run and one unusable input."""

from enum import Enum


class UsageError(ValueError):
    """A wrong flag, list or folder. The command prints the message and exits with status 2."""


class RunError(RuntimeError):
    """A failure with a known cause. The command prints the message and exits with status 1."""


class Reason(str, Enum):
    """Why an input was left out. The values are part of the format of `rejected.jsonl`."""

    MISSING = "missing"
    UNREADABLE = "unreadable"
    NOT_LOCAL = "not_local"
    NOT_MEDIA = "not_media"
    DAMAGED = "damaged"
    UNSUPPORTED = "unsupported"
    TOO_LARGE = "too_large"
    TOO_SHORT = "too_short"
    BAD_CAPTION = "bad_caption"
    WRONG_DECODER = "wrong_decoder"
    DECODER_CRASHED = "decoder_crashed"
    CHANGED = "changed"
    NON_FINITE = "non_finite"


class Rejected(ValueError):
    """One input cannot be used. The message gives the cause and the fix; `about` adds the file."""

    def __init__(self, message: str, reason: Reason = Reason.UNREADABLE) -> None:
        super().__init__(message)
        self.reason = reason

    def about(self, name: object) -> "Rejected":
        return Rejected(f"{name}: {self}", self.reason)

    @classmethod
    def from_os_error(cls, error: OSError) -> "Rejected":
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return cls("no such file. Check the path, which is under --data_root.", Reason.MISSING)
        return cls(f"cannot be read ({error.strerror}). Check its permissions and its disk.")

    @classmethod
    def damaged(cls, detail: object) -> "Rejected":
        return cls(f"is damaged ({detail}). Download or export it again.", Reason.DAMAGED)
