"""The exceptions by which a call turns out not to be put off as usual. None of them reaches the user."""

CUT_OFF = "a view that was taken under no_grad"
DRAWS = "it draws random numbers"
NEEDS_VALUES = "it needs values"
FAILED_TRIAL = "it refused a trial call"


class RefusedError(Exception):
    """Anfold does not compile this call, so PyTorch has to make it. The message says why.

    A call is `harmless` if it is known to write to none of its operands.
    """

    def __init__(self, reason: str = "", harmless: bool = False) -> None:
        super().__init__(reason)
        self.harmless = harmless


class StaleError(Exception):
    """A call can only be put off once the calls before it have run. The message says why."""


class EarlyEnd(Exception):
    """Ends the second run of a checkpoint's function, once that has made all the calls that save something."""
