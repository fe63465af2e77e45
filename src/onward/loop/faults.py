"""Errors of the loop that carry more than words."""

from onward.errors import OnwardError


class Restart(OnwardError):
    """This process cannot go on, but one that starts from the last snapshot can."""

    def __init__(self, cause: str, suspect_until: int = 0) -> None:
        super().__init__(
            f"{cause}. That takes a restart from the saved state, which `onward run` does by "
            "itself. With no supervisor, launch the script again with the same dir."
        )
        self.cause, self.suspect_until = cause, suspect_until


class Diverged(OnwardError):
    """Non-finite values keep coming. `step` is the one to look at."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step
