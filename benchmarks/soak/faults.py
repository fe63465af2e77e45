"""The kinds of fault, how common each is, and how each strikes: from outside, by process id."""

import enum
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil

from benchmarks.gauntlet import family
from benchmarks.soak.subject import PATIENCE, Failed, Subject

_STOPPED = 75


class Effect(enum.Enum):
    NONE = enum.auto()
    # A loader worker that has delivered its last batch is not missed.
    PERHAPS_RESTART = enum.auto()
    RESTART = enum.auto()
    EXIT = enum.auto()


@dataclass(frozen=True)
class Fault:
    name: str
    share: int  # of 10,000
    effect: Effect
    strike: Callable[[Subject, random.Random], None]


def signal_one(
    find: Callable[[Subject], list[psutil.Process]],
    number: int,
    subject: Subject,
    rng: random.Random,
) -> None:
    """Loader workers come and go, so this waits until one is there to be hit."""
    choice = rng.random()

    def has_hit() -> bool:
        found = find(subject)
        return bool(found) and family.send([found[int(choice * len(found))]], number)

    subject.wait_until(has_hit, "a process to strike")


def pause(subject: Subject, rng: random.Random) -> None:
    anyone = [subject.supervisor, *family.children(subject.supervisor, recursive=True)]
    target = anyone[int(rng.random() * len(anyone))]
    family.send([target], signal.SIGSTOP)
    time.sleep(rng.uniform(0, 0.05))
    family.send([target], signal.SIGCONT)


def kill_twice(subject: Subject, rng: random.Random) -> None:
    """Kill one rank in the middle of a step, and then its successor at the very same point."""
    hold = subject.folder / "hold"
    subject.held.clear()
    hold.symlink_to(str(subject.furthest.step + 1))
    subject.wait_until(lambda: subject.held, "a step to strike in")
    rank, first = rng.choice(sorted(subject.held.items()))
    hold.unlink()
    hold.symlink_to(str(first.step))
    family.send([w for w in subject.workers() if w.pid == first.pid], signal.SIGKILL)
    subject.wait_until(lambda: subject.held[rank].pid != first.pid, "the same step again")
    hold.unlink()
    family.send([w for w in subject.workers() if w.pid == subject.held[rank].pid], signal.SIGKILL)


def stall(subject: Subject, rng: random.Random) -> None:
    """The stall lasts through the next few faults, whatever they are."""
    subject.stall(rng.randint(2, 4))


def move(subject: Subject, rng: random.Random) -> None:
    """Another folder takes the old name, and has to stay empty."""
    old = subject.run
    subject.vacated.append(old)
    subject.run = old.rename(old.with_name(f"run-{len(subject.vacated)}"))
    old.mkdir()


def edit(subject: Subject, rng: random.Random) -> None:
    """Only a comment, so that the result can still be compared."""
    with subject.script.open("a") as script:
        script.write(f"# {rng.random()}\n")


def kill_supervisor(subject: Subject, rng: random.Random) -> None:
    subject.supervisor.kill()
    subject.expect_exit(-signal.SIGKILL)


def terminate(number: int, subject: Subject, rng: random.Random) -> None:
    """As schedulers do it: to the first process, or to every one."""
    others = family.children(subject.supervisor, recursive=True) if rng.random() < 0.5 else []
    family.send([subject.supervisor, *others], number)
    _expect_stop(subject)


def stop(subject: Subject, rng: random.Random) -> None:
    command = subject.onward("stop", subject.run)
    family.wait_for(lambda: command.poll() is not None, PATIENCE)
    if command.returncode != 0:
        raise Failed(f"onward stop has exit code {command.returncode}; expected 0")
    _expect_stop(subject)


def _expect_stop(subject: Subject) -> None:
    subject.expect_exit(_STOPPED)
    saved = int(subject.checkpoints()[-1].name.removeprefix("step-"))
    if saved <= subject.places[0].step:
        raise Failed(f"stopped after step {subject.places[0].step}, but saved at step {saved}")


def damage(subject: Subject, rng: random.Random) -> None:
    """A live run goes on from memory, so the job is killed first: then the disk has to be read."""
    # One more than is needed, since the kill may fall between a pruning and the next save.
    subject.wait_until(lambda: len(subject.checkpoints()) > 2, "an older checkpoint")
    kill_supervisor(subject, rng)
    file = rng.choice(sorted(subject.checkpoints()[-1].iterdir()))
    data, how, where = bytearray(file.read_bytes()), rng.randrange(3), rng.random()
    at = int(where * (len(data) - 1))
    if how == 0:
        file.unlink()
    elif how == 1:
        file.write_bytes(data[:at])
    else:
        data[at] ^= 1 << rng.randrange(8)
        file.write_bytes(data)


_worker = partial(partial, signal_one, Subject.workers)
_loader_worker = partial(partial, signal_one, Subject.loader_workers)
_template = partial(partial, signal_one, Subject.templates)
_reaper = partial(partial, signal_one, Subject.reapers)
_writer = partial(partial, signal_one, Subject.writers)

# A warm restart costs a fraction of a second, a hang its timeout, and a launch seconds of imports.
FAULTS = (
    Fault("SIGKILL of a worker", 2000, Effect.RESTART, _worker(signal.SIGKILL)),
    Fault(
        "SIGKILL of a loader worker", 700, Effect.PERHAPS_RESTART, _loader_worker(signal.SIGKILL)
    ),
    Fault("SIGSEGV of a worker", 200, Effect.RESTART, _worker(signal.SIGSEGV)),
    Fault("Two kills in one step", 150, Effect.RESTART, kill_twice),
    Fault("SIGSTOP of any process, then SIGCONT", 1870, Effect.NONE, pause),
    Fault("SIGKILL of the reaper", 1000, Effect.NONE, _reaper(signal.SIGKILL)),
    Fault("SIGKILL of the writer", 800, Effect.NONE, _writer(signal.SIGKILL)),
    Fault("The reader of the output stalls", 1000, Effect.NONE, stall),
    Fault("The run folder is moved", 1100, Effect.NONE, move),
    Fault("The script is edited", 1100, Effect.NONE, edit),
    Fault("SIGSTOP of a worker, for good", 10, Effect.RESTART, _worker(signal.SIGSTOP)),
    Fault(
        "SIGSTOP of a loader worker, for good",
        10,
        Effect.PERHAPS_RESTART,
        _loader_worker(signal.SIGSTOP),
    ),
    Fault("SIGKILL of the template", 10, Effect.RESTART, _template(signal.SIGKILL)),
    Fault("SIGKILL of the supervisor", 10, Effect.EXIT, kill_supervisor),
    Fault("SIGTERM", 10, Effect.EXIT, partial(terminate, signal.SIGTERM)),
    Fault("SIGUSR2", 10, Effect.EXIT, partial(terminate, signal.SIGUSR2)),
    Fault("`onward stop`", 10, Effect.EXIT, stop),
    Fault("The job killed and its newest checkpoint damaged", 10, Effect.EXIT, damage),
)


def deal(count: int, runs: int, rng: random.Random) -> list[list[Fault]]:
    """Each run's faults, with every kind among them.

    A run's last fault ends its launch, so that the next launch can be told where to finish.
    """
    deck = [f for f in FAULTS for _ in range(max(1, count * f.share // 10_000))]
    deck += [FAULTS[0]] * (count - len(deck))
    while len(deck) > count:  # The rare kinds have been rounded up.
        deck.remove(max(FAULTS, key=deck.count))
    rng.shuffle(deck)
    deck.sort(key=lambda fault: fault.effect is not Effect.EXIT)
    hands = [deck[run::runs] for run in range(runs)]
    return [[*rng.sample(rest, len(rest)), last] for last, *rest in hands]
