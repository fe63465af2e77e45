"""Says how the steps that an attempt has redone compare with those of the attempt before."""

from dataclasses import dataclass
from typing import Self

from onward.config.units import counted
from onward.format import VERDICT, Redone
from onward.runs.lines import Entry


@dataclass(frozen=True)
class Verdict:
    """The outcome of one self-check, as it is journalled, printed and shown."""

    result: str  # one of `format.Redone`
    resumed_at: int
    matched: int = 0  # how many steps did, counted from `resumed_at`
    at_step: int | None = None  # the first that did not match, or is not promised to
    cause: str = ""  # why no match is promised

    @classmethod
    def of(cls, entry: Entry) -> Self | None:
        """Read a journal's event. None if it is damaged."""
        try:
            verdict = cls(**VERDICT.load({k: v for k, v in entry.items() if k in VERDICT}))
        except TypeError:
            return None
        numbers = (verdict.resumed_at, verdict.matched, verdict.at_step or 0)
        return verdict if all(isinstance(number, int) for number in numbers) else None

    @property
    def line(self) -> str:
        """The text as a line of its own."""
        return f"since step {self.resumed_at}: {self.text}"

    @property
    def text(self) -> str:
        matched = f"{counted(self.matched, 'redone step')} matched"
        match self.result:
            case Redone.MATCHED:
                return matched
            case Redone.DIFFERED:
                return (
                    f"redone step {self.at_step} did not match the attempt before, so the script "
                    "does not resume exactly: find the cause with `onward check`"
                )
            case Redone.NOT_PROMISED if self.matched:
                return f"{matched}; from step {self.at_step} no match is promised, as {self.cause}"
            case Redone.NOT_PROMISED:
                return f"no match is promised, as {self.cause}"
        return "no redone step was compared"
