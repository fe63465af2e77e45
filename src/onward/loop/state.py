"""Everything that a snapshot holds: the script's objects and values, and Onward's own parts."""

from collections.abc import Mapping
from typing import Any, Protocol

from onward.errors import CheckpointError, announce
from onward.frameworks.decoding import Decoder
from onward.frameworks.encoding import Encoder
from onward.frameworks.hyperparameters import Change
from onward.frameworks.images import Image, StoredImage
from onward.frameworks.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.runs.paths import STATE_FILE
from onward.store.keeper import Place


class Part(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class State:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.tracked = Tracked()
        self.values: dict[Any, Any] = {}  # `run.state`
        self.parts: dict[str, Part] = {"position": attempt.position}
        self.changes: list[Change] = []  # where the script now differs from the restored state
        self._misfit: CheckpointError | None = None
        self._last: dict[str, Image] = {}

    def images(self) -> dict[str, Image]:
        """The state as it is now, by file name. The tensors are not copied yet."""
        encoder = Encoder()
        sections, weights = self.tracked.encode(encoder)
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        tree = encoder.tree(
            **sections,
            values=encoder.encode(self.values, "run.state"),
            parts=encoder.encode(parts, "__parts__"),
        )
        self._last = {STATE_FILE: Image(tree, encoder.tensors, weights, self._last.get(STATE_FILE))}
        return self._last

    def restore(self, place: Place) -> None:
        """Load what fits. The script may still be on its way to building the rest."""
        image = StoredImage(place.files[STATE_FILE])
        decoder = Decoder(image.tree, image.tensor, self._attempt.device)
        self.changes, self._misfit = [], None
        try:
            self.changes += self.tracked.restore(image.tree, decoder)
        except CheckpointError as misfit:
            self._misfit = misfit
        self.values.clear()
        self.values.update(decoder.decode(image.tree["values"]))
        for name, state in decoder.decode(image.tree["parts"]).items():
            self.parts[name].load_state_dict(state)

    def confirm(self) -> None:
        """The script has arrived where the state was taken, so now all of it has to fit."""
        if self._misfit:
            raise self._misfit
        step = self._attempt.position.step
        for key, old, new in self.changes:
            announce(f"{key} has changed from {old!r} to {new!r}, in effect from step {step}")
            facts = {"step": step, "key": key, "old": repr(old), "new": repr(new)}
            self._attempt.keeper.note("changed", facts)
