"""Tells the user what is kept of the script's own state, and what cannot be."""

import functools
import re
from collections.abc import Mapping

import torch
from torch.utils.hooks import RemovableHandle

from onward.errors import describe
from onward.format import EditKey, Event, NodeKey, NodeKind
from onward.loop.attempt import Attempt
from onward.state.elsewhere import ENVIRONMENTS, FULL_QUEUE, MANAGED
from onward.state.encode import Node
from onward.state.encode_changes import LARGE_DATA, LARGE_FILE

_MOST_LISTED = 100
# In a path, torch's own table between a module and its child or weight.
_TABLE = re.compile(r"\._\w+\['(\w+)'\]")
# In a path, all from a container's item on.
_MEMBER = re.compile(r"(/|\[\d).*")
_GRAPH = "the autograd graph that a later step's backward goes through"
_REMEDIES = {
    _GRAPH: "Put each backward into the same step as its forward passes.",
    "itertools.cycle": "Write a generator with `while True: yield from loader`.",
    "an iterator of a plain DataLoader": "Make the loader with run.loader.",
    "zip with the loader after another member": "Put the loader first, or use enumerate.",
    LARGE_DATA: "If it is more than a cache, pass it to run.track.",
    FULL_QUEUE: "If it holds batches, read them with run.loader and num_workers.",
    MANAGED: "If the loop changes it, use a plain container, or multiprocessing.Value.",
    ENVIRONMENTS: (
        "Use SyncVectorEnv and run.track; or reset them with a seed at the top of each epoch, and "
        "run with --resume-at epoch."
    ),
    LARGE_FILE: "If the loop also reads it, pass it to run.track.",
}


class ScriptMessages:
    """Says each thing once, and journals it for `onward show` and `onward check`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.named: set[str] = set()  # the paths of all that has been named as not saved
        self._kept: dict[str, None] = {}
        self._graph_hooks: list[RemovableHandle] = []

    def not_saved(self, path: str, what: str, is_within_epoch: bool) -> None:
        """Name something that cannot be stored, with the remedy for its kind."""
        remedy = _REMEDIES.get(what, "Keep its state in plain variables, or in run.state.")
        if is_within_epoch:
            remedy = f"{remedy.removesuffix('.')}, or use --resume-at epoch."
        self._name(path, what, remedy)

    def unreadable(self, error: Exception) -> None:
        """Say that nothing is kept, as an object has raised when it was looked into."""
        remedy = "Keep what the loop changes in run.state, and use --variables off."
        self._name("the script's own state", f"reading it raised {describe(error)}", remedy)

    def _name(self, path: str, what: str, remedy: str) -> None:
        if path in self.named:
            return
        self.named.add(path)
        name = _readable(path)
        self._attempt.say(f"a resume will not be exact: {name} ({what}) is not saved. {remedy}")
        if self._attempt.group.is_rank_zero:
            self._attempt.log_event(Event.NOT_KEPT, name=name, cause=what, remedy=remedy)

    def watch_graphs(self, graphs: Mapping[str, torch.autograd.graph.Node]) -> None:
        """Name a saved tensor if a gradient comes to it, which after a resume would stop there.

        Having a graph is no fault in itself: a hidden state is detached before its next use, and
        a sum of losses is only printed. So this waits for a backward.
        """
        for hook in self._graph_hooks:
            hook.remove()
        is_within_epoch = bool(self._attempt.position.within)
        self._graph_hooks = [
            node.register_prehook(functools.partial(self._name_graph, path, is_within_epoch))
            for path, node in graphs.items()
        ]

    def _name_graph(self, path: str, is_within_epoch: bool, gradients: object) -> None:
        self.not_saved(_MEMBER.sub("", path), _GRAPH, is_within_epoch)

    def list_kept(self, variables: Mapping[str, Node], edits: list[Node]) -> None:
        """Journal the names of what a snapshot holds, whenever there are new ones."""
        names = [name for name, node in variables.items() if _has_state(node)]
        for edit in edits:
            path, changed = edit[EditKey.PATH], edit.get(EditKey.ATTRIBUTES)
            inner = [f"{path}.{name}" for name, node in changed or () if _has_state(node)]
            names += inner if changed else [path]
        names = list(map(_readable, names[:_MOST_LISTED]))
        if len(self._kept) < _MOST_LISTED and not self._kept.keys() >= set(names):
            self._kept |= dict.fromkeys(names)
            if self._attempt.group.is_rank_zero:
                self._attempt.log_event(Event.KEPT, names=list(self._kept))

    def overruled(self, before: Mapping[str, float], now: Mapping[str, float]) -> None:
        """Name the numbers that the script now sets otherwise, and that the restore undid."""
        for path, old in before.items():
            if now.get(path, old) != old and not _is_a_time(old):
                self._attempt.say(
                    f"the script sets {_readable(path)} to {now[path]!r} where it was {old!r}, "
                    "but the loop has changed it since, so the saved value is restored"
                )

    def left_out(self, paths: list[str]) -> None:
        """Name saved objects that the script no longer builds."""
        if paths:
            others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            name = _readable(paths[0])
            self._attempt.say(f"the script has changed, so the saved {name}{others} is left out")

    def unmapped(self, files: list[str]) -> None:
        """Name the files that the saved state had mapped, and that are no longer whole."""
        for file in dict.fromkeys(files):
            self._attempt.say(f"{file} is gone or has shrunk, so a memmap of it is not restored")


def _readable(path: str) -> str:
    return _TABLE.sub(r".\1", path).removesuffix(".cell_contents")


def _is_a_time(number: float) -> bool:
    """Tell whether a number looks like a reading of a clock, which differs in every launch."""
    return isinstance(number, float) and len(repr(number)) > 12 and number > 1


def _has_state(node: Node) -> bool:
    kinds = (NodeKind.NOT_STORED, NodeKind.KNOWN, NodeKind.NAME)
    return not isinstance(node, dict) or node.get(NodeKey.KIND) not in kinds
