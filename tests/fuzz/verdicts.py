"""What can become of a program."""

import enum


class Verdict(enum.Enum):
    EXACT = "exact"
    REFUSED = "rightly refused"
    NEEDLESSLY_REFUSED = "needlessly refused"
    NOT_EXPORTED = "exact, but an export was refused"
    NO_REFERENCE = "fails offline"
    WRONG = "WRONG"
    EXCEPTION = "STRAY EXCEPTION"
    HANG = "HANG"
    ABORT = "ABORT"


FAILURES = {Verdict.WRONG, Verdict.EXCEPTION, Verdict.HANG, Verdict.ABORT}
