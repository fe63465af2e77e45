"""How the ranks' gradients become one: not at all for one process, else by DDP or FSDP2.

Lane `n` belongs to rank `n % ranks`, and the lanes' gradients are added up in their order.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from onward.errors import UsageError
from onward.format import Seed
from onward.loop.core import Core
from onward.step.split import Piece
from onward.tensors import torch_private
from onward.tensors.distributed.ordered_sum import OrderedSum
from onward.tensors.distributed.replica import Replica, Traffic, options_for
from onward.tensors.distributed.sharding import is_sharded
from onward.tensors.gradients import NARROW_TYPES
from onward.tensors.modules import is_lazy, unwrap
from onward.tensors.trees import map_tensors

# By rank: the lane of each of its pieces.
LanesByRank = list[list[int]]

STAND_IN = -1  # the lane of a piece that is computed only to keep in step with other ranks
_BUCKET = 1 << 23  # values in one sum, where the sums are not DDP's


class Strategy:
    """Wraps modules for training, and turns the gradients of a batch's pieces into one.

    This base class serves one process, where autograd adds each piece's gradient to those before.
    `Replicated` and `Sharded` serve several. `run.prepare` calls `wrap`; an update goes through
    `schedule`, and makes one forward and backward pass for each piece that it yields.
    """

    shares_each_pass = False  # whether even a forward pass needs all ranks

    def __init__(self, core: Core) -> None:
        self._core, self._attempt, self._group = core, core.attempt, core.attempt.group

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        """Put the module on the device, and return what the script is to call."""
        options_for(None, options)  # A misspelt one must not wait for a launch on several.
        return module.to(self._attempt.device)

    def schedule(
        self, pieces: list[Piece], lanes: LanesByRank, parameters: list[torch.Tensor]
    ) -> Iterator[Piece]:
        """Yield the pieces to compute. Afterwards each gradient is the sum over all ranks."""
        return iter(pieces)

    def for_evaluation(self, pieces: list[Piece]) -> list[Piece]:
        """Return the pieces to evaluate, with any that only keep this rank in step."""
        return pieces


class _Distributed(Strategy):
    """Sums the gradients that neither DDP nor FSDP2 has summed."""

    @cached_property
    def _adder(self) -> OrderedSum:
        """Made at the first use, as it needs the device and the process group."""
        attempt = self._attempt
        # A GPU's bits vary anyway, unless they are asked not to. Format 1 always kept the order.
        is_exact = attempt.device.type == "cpu" or attempt.settings.deterministic
        return OrderedSum(attempt.device, is_exact or attempt.first_format == 1)

    def _sum_afterwards(self, parameters: list[torch.Tensor]) -> None:
        """Add up gradients with no help from DDP. A rank may lack any of them."""
        if not parameters:
            return
        own = [None if p.grad is None else p.grad.is_sparse for p in parameters]
        kinds = list(zip(*self._group.exchange(own, "the sum of the gradients"), strict=True))
        bucket: list[torch.Tensor] = []
        values = 0
        for parameter, kind in zip(parameters, kinds, strict=True):
            if True in kind:
                self._sum_sparse(parameter)
            elif False in kind:
                if bucket and (values > _BUCKET or parameter.dtype != bucket[0].dtype):
                    self._sum_dense(bucket)
                    bucket, values = [], 0
                bucket.append(parameter)
                values += parameter.numel()
        if bucket:
            self._sum_dense(bucket)

    def _sum_dense(self, parameters: list[torch.Tensor]) -> None:
        # Adding minus zero changes no bit of any number, not even of zero.
        gradients = [torch.full_like(p, -0.0) if p.grad is None else p.grad for p in parameters]
        # A weight outside the prepared modules, such as a temperature, may be on the CPU.
        rows = [gradient.reshape(-1).to(self._attempt.device) for gradient in gradients]
        flat = self._adder.start(torch.cat(rows)).wait()
        parts = flat.split([parameter.numel() for parameter in parameters])
        for parameter, gradient, part in zip(parameters, gradients, parts, strict=True):
            parameter.grad = gradient.copy_(part.view(parameter.shape))

    def _sum_sparse(self, parameter: torch.Tensor) -> None:
        own = None if parameter.grad is None else parameter.grad.cpu()
        parts = self._group.exchange(own, "the sum of a sparse gradient")
        first, *others = (part for part in parts if part is not None)
        parameter.grad = sum(others, first).to(parameter.device)


class Replicated(_Distributed):
    """Trains with DDP, and gets the same bits from any number of ranks.

    The ranks take the lanes in rounds, one lane each. After a round their gradients are summed in
    the order of the ranks, and only rank 0 carries the sum into the next. So the lanes are added in
    the order in which one process would add them.

    DDP sums during the backward pass only where that is safe: every rank has a piece in the round,
    and an earlier round has shown that each weight gets a gradient. The rest is summed afterwards.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._replicas: list[Replica] = []
        # By the identities of some parameters: the replicas whose weights all got a gradient.
        self._complete: dict[tuple[int, ...], list[Replica]] = {}

    @cached_property
    def _traffic(self) -> Traffic:
        return Traffic(self._adder, self._unguarded)

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        module.to(self._attempt.device)
        if made := next((r for r in self._replicas if r.module is unwrap(module)), None):
            return made
        if not any(p.requires_grad for p in module.parameters()):
            return module
        if options.get("static_graph"):
            raise UsageError(
                "run.prepare cannot take static_graph, as DDP does not sum every pass here. Leave "
                "it out; give torch.utils.checkpoint use_reentrant=False if it was for that."
            )
        _refuse_lazy(module)
        self._replicas.append(Replica(unwrap(module), self._traffic, **options_for("ddp", options)))
        return self._replicas[-1]

    @contextlib.contextmanager
    def _unguarded(self) -> Iterator[None]:
        """Seed a forward pass outside any lane by rank, so that each drops out other units."""
        core, attempt = self._core, self._attempt
        self._core.state.buffers_differ = True
        # Between steps, one rank may make passes alone, and all resume with rank 0's counts.
        is_training = core.step_owner is not None and not core.is_validating
        kind = Seed.FORWARD if is_training else Seed.FORWARD_BETWEEN_STEPS
        seeds = attempt.seeds(kind, core.count(kind), self._group.rank)
        with attempt.generators.preserved():
            attempt.generators.seed(seeds + attempt.position.step)
            yield

    def schedule(
        self, pieces: list[Piece], lanes: LanesByRank, parameters: list[torch.Tensor]
    ) -> Iterator[Piece]:
        ranks = self._group.size
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        busy_ranks = Counter(lane // ranks for own in lanes for lane in set(own))
        key = tuple(map(id, parameters))
        # The usual step: one round, in which each rank has one piece.
        is_one_pass = list(busy_ranks.values()) == [ranks] and sum(map(len, lanes)) == ranks
        if not (is_one_pass and self._complete.get(key) == self._replicas):
            self._reset_stray_reducers()
        self._traffic.in_lanes = True
        try:
            for number in sorted(busy_ranks):
                if not self._group.is_rank_zero:
                    for parameter in parameters:
                        parameter.grad = None
                # DDP overlaps the sum with the backward pass, but only if every rank makes one.
                overlapped = self._complete.get(key, []) if busy_ranks[number] == ranks else []
                if len(busy_ranks) > 1:
                    overlapped = [r for r in overlapped if not r.find_unused_parameters]
                for replica in overlapped:
                    if replica.find_unused_parameters:
                        replica._reset()  # It remembers what was used in passes that it sat out.
                own = [piece for piece in pieces if piece.lane // ranks == number]
                for piece in own:
                    self._let_sum(overlapped if piece is own[-1] else [])
                    yield piece
                if key not in self._complete and busy_ranks[number] == ranks:
                    self._complete[key] = self._find_complete(parameters)
                summed = self._summed_by(overlapped)
                self._sum_afterwards([p for p in parameters if id(p) not in summed])
        finally:
            self._traffic.in_lanes = False
            self._let_sum(self._replicas)

    def _reset_stray_reducers(self) -> None:
        """Reset DDP's reducer on all ranks if any ran a forward pass without a backward pass.

        Otherwise DDP would sum the next backward pass, which it may have to leave alone.
        """
        own = [replica._is_armed for replica in self._replicas]
        by_rank = self._group.exchange(own, "the start of a training pass")
        for replica, *armed in zip(self._replicas, *by_rank, strict=False):
            if any(armed):
                replica._reset()

    def _let_sum(self, replicas: list[Replica]) -> None:
        """Let these replicas sum during the next backward pass, and no others."""
        for replica in self._replicas:
            vars(replica).update(require_backward_grad_sync=replica in replicas, _is_summed=None)

    def _find_complete(self, parameters: list[torch.Tensor]) -> list[Replica]:
        """Find the replicas whose weights all got a gradient, on every rank.

        DDP waits for ever for a weight that gets none, so the first round is summed without it.
        """
        wanted = {id(p) for p in parameters if p.grad is not None and not p.grad.is_sparse}
        own = [
            all(id(p) in wanted for p in replica._reduced)
            or (replica.find_unused_parameters and any(id(p) in wanted for p in replica._reduced))
            for replica in self._replicas
        ]
        votes = zip(*self._group.exchange(own, "the search for unused weights"), strict=True)
        return [replica for replica, vote in zip(self._replicas, votes, strict=True) if all(vote)]

    def _summed_by(self, replicas: list[Replica]) -> set[int]:
        """Return the `id` of each parameter that DDP has summed. Raise if it stopped halfway."""
        summed: set[int] = set()
        for replica in replicas:
            if replica._is_summed:
                # It regroups its buckets once, with a collective that no idle rank must miss.
                torch_private.rebuild_buckets(replica.reducer)
                summed.update(map(id, replica._reduced))
            elif replica._is_summed is False or _is_waiting(replica):
                raise UsageError(
                    f"Some weights of {type(replica.module).__name__} got a gradient in an earlier "
                    "step, and none in this one. For a model that does that, write "
                    "run.prepare(model, find_unused_parameters=True)."
                )
        return summed


def _refuse_lazy(module: nn.Module) -> None:
    """Refuse lazy layers, as each rank would draw other first weights under its lane's seed."""
    if lazy := [name for name, parameter in module.named_parameters() if is_lazy(parameter)]:
        raise UsageError(
            f"{lazy[0]} of {type(module).__name__} has no shape yet, which several processes need. "
            "Call the module once on a sample, before run.prepare."
        )


def _is_waiting(replica: Replica) -> bool:
    """Tell whether DDP still waits for gradients from the last backward pass."""
    try:
        torch_private.check_reducer_finalized(replica.reducer)
    except RuntimeError:
        return True
    return False


class Sharded(_Distributed):
    """Trains with FSDP2, where each rank holds some rows of every weight.

    Every forward and backward pass is a collective, so all ranks must make equally many. A rank
    with fewer pieces computes stand-ins, which have no weight.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.shares_each_pass = core.attempt.group.size > 1

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        sharder = self._core.state.sharder
        assert sharder
        if not any(map(is_sharded, module.parameters())):
            _refuse_lazy(module)
            # Under format 1 the weights were gathered in fp32, which gives other bits.
            precision = self._attempt.settings.precision
            narrow = NARROW_TYPES.get(precision) if self._attempt.first_format > 1 else None
            sharder.shard(module, narrow, **options_for("fsdp", options))
            module.register_forward_pre_hook(self._note_forward)
        return module

    def _note_forward(self, module: nn.Module, inputs: object) -> None:
        self._core.state.buffers_differ |= module.training

    def schedule(
        self, pieces: list[Piece], lanes: LanesByRank, parameters: list[torch.Tensor]
    ) -> Iterator[Piece]:
        sharded = [p for p in parameters if is_sharded(p)]
        plain = [p for p in parameters if not is_sharded(p) and p.requires_grad]
        # FSDP2 averages over the ranks where a sum is wanted, so what is there is scaled to match.
        _scale(sharded, 1 / self._group.size)
        if not self._group.is_rank_zero:
            for parameter in plain:
                parameter.grad = None
        yield from self._with_stand_ins(pieces, lanes)
        _scale(sharded, self._group.size)
        self._sum_afterwards(plain)

    def for_evaluation(self, pieces: list[Piece]) -> list[Piece]:
        lanes = self._group.exchange([piece.lane for piece in pieces], "a batch of an evaluation")
        return self._with_stand_ins(pieces, lanes)

    def _with_stand_ins(self, pieces: list[Piece], lanes: LanesByRank) -> list[Piece]:
        """Add stand-ins until this rank has as many pieces as any. One with none borrows."""
        most, fewest = max(map(len, lanes)), min(map(len, lanes))
        model = min(pieces, key=lambda piece: piece.size, default=None)
        if most and not fewest:
            lender = next(rank for rank, own in enumerate(lanes) if own)
            lent = None
            if model and self._group.rank == lender:
                data = model.read(model) if model.read else model.data
                lent = replace(model, data=map_tensors(torch.Tensor.cpu, data), read=None)
            model = self._group.exchange(lent, "the loan of a piece to an idle rank")[lender]
        if not model:
            return pieces
        stand_in = replace(model, lane=STAND_IN, weight=0, splittable=False)
        return pieces + [stand_in] * (most - len(pieces))


def _scale(parameters: list[torch.Tensor], factor: float) -> None:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if gradients and factor != 1:
        torch_private.foreach_mul(gradients, factor)


def choose_strategy(core: Core) -> Strategy:
    """Choose by `--strategy` and the number of ranks."""
    if core.attempt.settings.strategy == "fsdp":
        return Sharded(core)
    return Replicated(core) if core.attempt.group.size > 1 else Strategy(core)
