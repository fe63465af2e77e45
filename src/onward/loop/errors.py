"""The errors of a training loop that tell the supervisor what to do next."""

from onward.errors import OnwardError
from onward.protocol.messages import Leak


class Restart(OnwardError):
    """This process cannot go on, but one that starts from the last snapshot can."""

    def __init__(self, cause: str, suspect_until: int = 0, leak: Leak | None = None) -> None:
        super().__init__(
            f"{cause}. That takes a restart from the saved state, which `onward run` does by "
            "itself. With no supervisor, launch the script again with the same dir."
        )
        self.cause, self.suspect_until, self.leak = cause, suspect_until, leak


class Diverged(OnwardError):
    """Non-finite values keep coming. `step` is the one to look at."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class Interrupted(OnwardError):
    """The script has gone on after an exception that left steps untrained."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"An exception has ended {what} in the middle of a step, and the script has caught it "
            "and gone on, which would leave the other steps untrained. Let the exception through, "
            "or catch it inside the loop. To end a pass or a loop early, use break."
        )


_IN_UPDATE = "_onward_in_update"


def mark_in_update(error: BaseException) -> None:
    """Note on an exception that it came out of `run.update`, which changes the advice for it."""
    vars(error)[_IN_UPDATE] = True


def was_in_update(error: BaseException) -> bool:
    return _IN_UPDATE in vars(error)
