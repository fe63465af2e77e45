"""The script's own seed, which decides the order and every draw together with `--seed`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from onward.format import GeneratorLibrary, Label, OwnSeedState, Part, Seed
from onward.loop.attempt import Attempt
from onward.loop.state import State
from onward.tensors.devices import started_accelerator
from onward.tensors.seed_watch import WATCH, Seeds, is_hand_picked, seed_of
from onward.tensors.seeds import HOST, stream

_LOADER_OPTIONS = ("generator", "sampler", "batch_sampler")
# Whose generator each of `Generators.get_state` is. The last stands for every device's.
_LIBRARIES: tuple[str, ...] = (
    GeneratorLibrary.TORCH,
    GeneratorLibrary.NUMPY,
    GeneratorLibrary.PYTHON,
)
_LIBRARIES += (GeneratorLibrary.TORCH,)


class OwnSeed:
    """Finds the seeds that the script sets, and makes `Attempt.root_seed` depend on them.

    Onward seeds the global generators before every step, which would undo the script's seeding. So
    it looks for a seed wherever the script has had them to itself:

    | The script seeds                  | It is taken up     | It holds                   |
    |-----------------------------------|--------------------|----------------------------|
    | before `onward.start`             | by `begin_run`     | until it sets another      |
    | before a loop, or between two     | by `begin_loop`    | until it sets another      |
    | at the top of an epoch            | by `begin_pass`    | for that epoch             |
    | a loader's generator, once more   | by either of those | for that loader's passes   |

    There all ranks agree on rank 0's seeds. A loader that is read before then, perhaps by one rank
    alone, goes by that rank's own. The seeds are state: the saved ones beat those that the script
    gives on a resume, and an open pass keeps the root seed that it was begun with.

    A run that was begun under format 1 ignored the script's seeds, and so goes on ignoring them.
    """

    def __init__(self, attempt: Attempt, state: State) -> None:
        self._attempt, self._state = attempt, state
        self._is_honoured = False
        self._at_start: Seeds = {}
        self._by_loop: list[Seeds] = []  # for each loop so far: `_lasting` as it began
        self._lasting: Seeds = {}
        self._in_epoch: Seeds = {}
        self._reseeded: Seeds = {}  # by loader
        self._passes: Seeds = {}  # the root seed of each open pass, by its name
        # Where a seed for the global generators belongs now. None while Onward seeds them.
        self._watching: Seeds | None = None
        # By loader: its generators and samplers, each with the seed that it was last seen to have.
        self._holders: dict[str, list[tuple[object, int | None]]] = {}
        self._unread: set[str] = set()  # loaders that were made within a loop since the last look
        self._has_warned = False
        # By place in `Generators.get_state`: the state before `onward.start`, and after it.
        self._replaced: dict[int, tuple[Any, Any]] = {}
        self._start_seed = 0
        self._device_seed: int | None = None  # the script's, for a device that had yet to start

    def begin_run(self, given: Seeds, agreed: Seeds) -> None:
        """Take up the seeds that were set before `onward.start`: here, and on rank 0."""
        attempt = self._attempt
        if attempt.resume_target:
            if not self.look_ahead():
                return
            self._compare(self._at_start, given)
        elif attempt.first_format > 1:
            self._at_start = dict(agreed)
        else:
            return
        self._is_honoured = True
        self._state.add_part(Part.OWN_SEED, self)
        self._lasting = dict(self._at_start)
        self._apply()

    def look_ahead(self) -> bool:
        """Take up the saved seeds ahead of the restore, and return whether there are any."""
        target = self._attempt.resume_target
        if not target or (saved := self._state.saved_part(target, Part.OWN_SEED)) is None:
            return False
        self.load_state_dict(saved)
        self._in_epoch = {}
        self._apply()
        return True

    def seed_at_start(self, given: Seeds) -> None:
        """Seed the global generators for the script's set-up. `given` has the script's seeds."""
        # Reading a device's generator would start the device. Until then, it has only a seed.
        generators = self._attempt.generators if started_accelerator() else HOST
        self._device_seed = None if started_accelerator() else given.get(GeneratorLibrary.TORCH)
        before = generators.get_state()
        self._start_seed = self._attempt.seeds(Seed.START)
        self._attempt.generators.seed(self._start_seed)
        self._replaced = {
            place: pair
            for place, pair in enumerate(zip(before, generators.get_state(), strict=True))
            if _LIBRARIES[min(place, len(_LIBRARIES) - 1)] in given
        }

    def undo_seed_at_start(self) -> None:
        """Put back the generators that the script had seeded, unless it has used them since."""
        states = self._attempt.generators.get_state()
        for place, (before, after) in self._replaced.items():
            if _is_same_state(states[place], after):
                states[place] = before
        if (device := self._attempt.device).type != "cpu" and self._device_seed is not None:
            ours, its = (
                torch.Generator(device).manual_seed(seed).get_state()
                for seed in (self._start_seed, self._device_seed)
            )
            states[3:] = [its if _is_same_state(state, ours) else state for state in states[3:]]
        self._attempt.generators.set_state(states)

    def watch(self, in_epoch: bool = False) -> None:
        """Leave the generators, which Onward has just seeded, to the script."""
        WATCH.begin(thorough=not in_epoch)
        if self._is_honoured:
            self._watching = self._in_epoch if in_epoch else self._lasting

    def look(self) -> None:
        """Take up what this rank has seeded, if the script has the generators to itself."""
        if self._watching is not None:
            self._watching.update(WATCH.look())
            self._look_at_loaders()
            self._apply()

    def change_scope(self) -> None:
        """Stop watching, and drop the seeds of the epoch if one has ended."""
        self._watching = None
        if self._in_epoch:
            self._in_epoch = {}
            self._apply()

    def begin_loop(self, number: int) -> None:
        """Settle the seeds for a loop: the saved ones, if it was begun before."""
        if not self._is_honoured:
            return
        self._agree("the start of a loop")
        if number < len(self._by_loop):
            self._compare(self._by_loop[number], self._lasting)
            self._lasting = dict(self._by_loop[number])
        else:
            self._by_loop.append(dict(self._lasting))
        self._watching = None
        self._apply()

    def begin_pass(self) -> None:
        """Settle the seeds for a pass whose turns are steps."""
        if self._is_honoured:
            self._agree("the start of a pass")
            self._watching = None

    def _agree(self, occasion: str) -> None:
        self.look()
        self._look_at_loaders()
        own = (self._lasting, self._in_epoch, self._reseeded, self._passes)
        for seeds, agreed in zip(own, self._attempt.group.exchange(own, occasion)[0], strict=True):
            if seeds is not agreed:
                seeds.clear()
                seeds.update(agreed)
        self._apply()

    def _apply(self) -> None:
        root = self._attempt.settings.seed
        for seeds in (self._lasting, self._in_epoch):
            if seeds:
                root = stream(root, Seed.OWN, *_values(seeds))
        self._attempt.set_root_seed(root)

    def _compare(self, saved: Seeds, given: Seeds) -> None:
        if _values(saved) == _values(given) or self._has_warned:
            return
        self._has_warned = True
        self._attempt.say(
            f"the script now sets {_described(given)}, but the run was saved with "
            f"{_described(saved)}, and keeps that for its order and its steps. "
            "For another seed, begin a new run."
        )

    # Loaders

    def add_loader(self, name: str, source: object, options: Mapping[str, object]) -> None:
        """Take up the seeds of a training loader's generators and samplers, and follow them."""
        if not self._is_honoured:
            return
        given = [options.get(option) for option in _LOADER_OPTIONS]
        if isinstance(source, DataLoader):
            given += [getattr(source, option) for option in _LOADER_OPTIONS]
        self.look()
        # Onward may have seeded a generator that another loader has used.
        known = {id(holder): seed for held in self._holders.values() for holder, seed in held}
        held = [(holder, known.get(id(holder), seed_of(holder))) for holder in _holders_in(given)]
        self._holders[name] = held
        if self._watching is not self._lasting:
            self._unread.add(name)
            return
        for holder, seed in held:
            if seed is not None and id(holder) not in known:
                self._lasting[Label.LOADER_SEED.format(seed=seed)] = seed
        self._apply()

    def _look_at_loaders(self) -> None:
        for name, held in self._holders.items():
            now = [(holder, _newest_seed(holder, seen)) for holder, seen in held]
            seeds = [seed for _, seed in now]
            if name in self._unread or seeds != [seen for _, seen in held]:
                self._holders[name] = now
                self._reseeded.pop(name, None)
                if new := [s for s in seeds if s is not None and s not in self._lasting.values()]:
                    self._reseeded[name] = stream(0, Seed.OWN, *new)
        self._unread.clear()

    def for_pass(self, loader: str, name: str, was_open: bool) -> int:
        """Return the root seed of a pass over a training loader."""
        if not (was_open and name in self._passes):
            root = self.for_validation(on_all_ranks=False)
            if loader in self._reseeded:
                root = stream(root, Seed.OWN, loader, self._reseeded[loader])
            still_open = {
                Label.OCCURRENCE.format(name=other, number=cursor.number)
                for other, progress in self._attempt.position.loaders.items()
                for cursor in progress.open
            }
            self._passes = {key: seed for key, seed in self._passes.items() if key in still_open}
            self._passes[name] = root
        return self._passes[name]

    def for_validation(self, on_all_ranks: bool) -> int:
        """Return the root seed of a pass that is no part of the position."""
        if on_all_ranks and self._watching is not None:
            self._agree("run.evaluate")
        else:
            self.look()
        WATCH.expect_reading()
        return self._attempt.root_seed

    def state_dict(self) -> dict[str, Any]:
        return {
            OwnSeedState.AT_START: dict(self._at_start),
            OwnSeedState.BY_LOOP: [dict(seeds) for seeds in self._by_loop],
            OwnSeedState.IN_EPOCH: dict(self._in_epoch),
            OwnSeedState.RESEEDED: dict(self._reseeded),
            OwnSeedState.PASSES: dict(self._passes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._at_start = state[OwnSeedState.AT_START]
        by_loop = state[OwnSeedState.BY_LOOP]
        self._by_loop[: len(by_loop)] = by_loop  # The script may have begun a later one.
        self._reseeded, self._passes = state[OwnSeedState.RESEEDED], state[OwnSeedState.PASSES]
        # An epoch that a bound on the steps has cut was saved after its end, without its seeds.
        if in_epoch := state[OwnSeedState.IN_EPOCH]:
            if self._in_epoch:
                self._compare(in_epoch, self._in_epoch)
            self._in_epoch = in_epoch
        self._apply()


def _is_same_state(one: Any, other: Any) -> bool:
    pairs = zip(one, other, strict=True) if isinstance(one, tuple) else [(one, other)]
    return all(numpy.array_equal(*pair) for pair in pairs)


def _values(seeds: Seeds) -> list[int]:
    """List the different seeds, so that it does not matter how many libraries were given each."""
    return list(dict.fromkeys(seeds[key] for key in sorted(seeds)))


def _described(seeds: Seeds) -> str:
    values = _values(seeds)
    if not values:
        return "no seed"
    return f"the {'seed' if len(values) == 1 else 'seeds'} {' and '.join(map(str, values))}"


def _newest_seed(holder: object, seen: int | None) -> int | None:
    """Return the script's latest seed. Onward seeds a sampler's generators too, for each pass."""
    seed = seed_of(holder)
    return seed if seed is not None and is_hand_picked(seed) else seen


def _holders_in(given: Iterable[object]) -> list[object]:
    """List the given generators and samplers, and those that the samplers hold in turn."""
    found = {id(value): value for value in given if value is not None}
    waiting = list(found.values())
    while waiting:
        for name, value in getattr(waiting.pop(), "__dict__", {}).items():
            is_sampler = name.endswith("sampler") and value is not None
            if id(value) not in found and (is_sampler or seed_of(value) is not None):
                found[id(value)] = value
                waiting.append(value)
    return list(found.values())
