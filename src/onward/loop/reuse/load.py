"""`onward.load`: a checkpoint's state, for use outside the run that wrote it."""

from collections.abc import Iterable

from onward.errors import UsageError, suggestion
from onward.loop.reuse.sources import Loaded as Loaded
from onward.loop.reuse.sources import Select, read_source
from onward.loop.start import flush_current_run
from onward.store.choosing import Choice, Source, locate, split_source


def load(
    source: Source,
    *,
    name: str | None = None,
    epoch: int | None = None,
    step: int | None = None,
    fields: str | Iterable[str] | None = None,
    ignore_fields: str | Iterable[str] | None = None,
) -> Loaded:
    """The newest checkpoint of a run, or the one with a name (such as "best"), epoch or step.

    `source` is a run as on the command line, a checkpoint's own folder, or another tool's file or
    folder. `fields` selects keys and `ignore_fields` leaves some out. Tensors are on the CPU.
    Nothing that a file names is imported or called.
    """
    wanted = None if fields is None else _names("fields", fields)
    ignored = _names("ignore_fields", ignore_fields or ())

    def select(present: list[str], modules: list[str]) -> list[str]:
        for field in wanted or ():
            if field not in present:
                names = [str(key) for key in present]
                raise UsageError(
                    f"The checkpoint has no field {field!r}.{suggestion(field, names)} "
                    f"It holds {', '.join(names) or 'nothing'}."
                )
        return [f for f in present if (wanted is None or f in wanted) and f not in ignored]

    return read(source, Choice(name, epoch, step), select)


def read(source: Source, choice: Choice, select: Select) -> Loaded:
    flush_current_run()
    spec, choice = split_source(source, choice)
    return read_source(locate(spec), choice, select)


def _names(label: str, given: str | Iterable[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{label} is {given!r}; expected a name or a list of names.")
    return names
