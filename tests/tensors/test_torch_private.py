"""What Onward relies on behind each private name of torch. Run this first on a new release."""

import ast
import ctypes
import functools
import os
import pickle
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader, RandomSampler, default_collate, get_worker_info

from onward.tensors import torch_private

MODULE = Path(torch_private.__file__)
PACKAGE = MODULE.parents[1]
# These read files that torch has written, where the names are part of the file's format.
FILE_READERS = ("store/foreign/", "weights/fit.py", "weights/torch_files.py")
# Here the same names are those of the adapted library's own objects.
NAMESAKES = {
    "adapters/accelerate.py": {"_schedulers"},
    "adapters/lightning_files.py": {"_version"},
    "adapters/tensorflow/feed.py": {"_get_iterator"},
}


def private_names(path, in_text=True):
    """The attributes, imported names and, with `in_text`, strings that begin with an underscore."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                continue
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                found.update(name.split("."))
            case ast.Constant(value=str(text)) if in_text and " " not in text:
                found.update(text.split("."))
    return {name for name in found if name.startswith("_") and not name.startswith("__")}


def reached_from_torch(path):
    """The dotted names that begin at `torch` or at something imported from it."""
    tree = ast.parse(path.read_text())
    found = []
    roots = {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                dotted = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if dotted.partition(".")[0] == "torch":
                    found.append(dotted)
                    roots.add(alias.asname or alias.name)
    attributes = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return found + [dotted for dotted in attributes if dotted.partition(".")[0] in roots]


def test_no_other_module_uses_a_private_name_of_torch():
    known = private_names(MODULE) - {"_C"}  # also a type variable's; `torch._C` is found below
    assert {"_version", "_opt_called", "_utils", "_dynamo"} <= known
    uses = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        found = private_names(path, in_text=not name.startswith(FILE_READERS)) & known
        if name.startswith(("weights/", "worker/load.py")):
            found -= {"_modules"}  # also the name of a field of Onward's loaded checkpoints
        found -= NAMESAKES.get(name, set())
        for dotted in reached_from_torch(path):
            if any(part[0] == "_" and part[:2] != "__" for part in dotted.split(".")):
                found.add(dotted)
        if found and path != MODULE:
            uses[name] = found
    assert uses == {}


def test_every_name_has_a_test():
    defined = set()
    for node in ast.parse(MODULE.read_text()).body:
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AnnAssign(target=ast.Name(id=name))
                | ast.Assign(targets=[ast.Name(id=name)])
            ):
                defined.add(name)
    here = ast.walk(ast.parse(Path(__file__).read_text()))
    assert defined - {node.attr for node in here if isinstance(node, ast.Attribute)} == set()


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sgd():
    return SGD([nn.Parameter(torch.ones(1))], lr=1.0)


def test_the_extension_file_leads_to_openmp():
    if not torch.backends.openmp.is_available():
        pytest.skip("this torch has no OpenMP")
    threads = torch.get_num_threads()
    assert ctypes.CDLL(torch_private.EXTENSION_FILE).omp_get_max_threads() == threads


def test_an_optimizer_imports_the_compiler_module():
    sgd()
    assert torch_private.COMPILER_MODULE in sys.modules


def test_each_accelerators_module_can_be_asked_for_devices():
    modules = dict(torch_private.device_modules())
    assert modules["cuda"] is torch.cuda and modules["mps"] is torch.mps
    assert all(module.is_available() == (module.device_count() > 0) for module in modules.values())


@pytest.mark.parametrize("uses_cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_fork_is_bad_once_cuda_has_started(uses_cuda):
    if uses_cuda:
        torch.cuda.init()
    elif torch.backends.cuda.is_built():
        pytest.skip("CUDA may have started in this process")
    assert not torch_private.is_in_bad_fork()
    if not (pid := os.fork()):
        code = 2
        try:
            code = int(torch_private.is_in_bad_fork())
        finally:
            os._exit(code)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == uses_cuda


def test_the_largest_magnitude_of_each_tensor_shows_what_is_not_finite():
    tensors = [torch.tensor([1, value, 2]).bfloat16() for value in (-3e38, -torch.inf, torch.nan)]
    norms = torch.stack(torch_private.foreach_norm(tensors, torch.inf, dtype=torch.float32))
    assert (norms.dtype, norms.isfinite().tolist()) == (torch.float32, [True, False, False])


def test_cuda_is_like_itself_and_mps_is_not():
    devices = map(torch.device, ("cuda", "xpu", "mps", "cpu"))
    assert list(map(torch_private.is_like_cuda, devices)) == [True, True, False, False]


def test_hooks_and_wrappers_add_to_a_step_and_a_scheduler_does_not():
    optimizer = sgd()
    before = torch_private.additions_to_step(optimizer)
    lr_scheduler.StepLR(optimizer, 1)
    assert torch_private.additions_to_step(optimizer) == before
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(repr)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    with register_optimizer_step_pre_hook(len), register_optimizer_step_post_hook(id):
        found = set(torch_private.additions_to_step(optimizer))
    assert found - set(before) == {print, repr, len, id, optimizer.step}


def test_a_write_through_a_view_raises_the_version():
    tensor = torch.zeros(4)
    before = torch_private.version_of(tensor)
    tensor.sum()
    assert torch_private.version_of(tensor) == before
    tensor[1:].add_(1)
    assert torch_private.version_of(tensor) > before


def test_an_inference_tensor_has_no_version():
    with torch.inference_mode(), pytest.raises(RuntimeError):
        torch_private.version_of(torch.zeros(1))


def test_a_view_is_told_from_its_copy():
    view = torch.zeros(4).view(2, 2)
    assert torch_private.is_view(view) and not torch_private.is_view(view.clone())


def test_the_local_tensor_is_the_memory_of_a_sharded_one(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    sharded = DTensor.from_local(torch.zeros(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    local = torch_private.local_tensor(sharded)
    local.add_(3)
    assert type(local) is torch.Tensor and sharded.full_tensor().tolist() == [3, 3]


def test_a_sparse_tensor_is_read_without_coalescing_it():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [4], check_invariants=True)
    assert torch_private.sparse_indices(sparse).tolist() == [[1, 1]]
    assert torch_private.sparse_count(sparse) == 2
    torch_private.sparse_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [0, 10, 0, 0]


def test_lists_of_tensors_are_changed_in_place():
    first, second = torch.zeros(2), torch.zeros(1, dtype=torch.float64)
    torch_private.foreach_copy([first, second], [torch.ones(2), torch.full_like(second, 2)])
    torch_private.foreach_mul([first, second], 6)
    torch_private.foreach_div([first, second], 2)
    assert (first.tolist(), second.tolist()) == ([3, 3], [6])


def test_copying_a_list_refuses_a_tensor_of_another_size():
    with pytest.raises(RuntimeError):
        torch_private.foreach_copy([torch.zeros(2)], [torch.zeros(3)])


@pytest.mark.parametrize("value, flag", [(4.0, 0), (float("inf"), 1), (float("nan"), 1)])
def test_unscaling_flags_what_is_not_finite(value, flag):
    tensors, found = [torch.tensor([8.0]), torch.tensor([value])], torch.zeros(())
    torch_private.foreach_check_and_unscale(tensors, found, torch.tensor(0.25))
    assert (tensors[0].item(), found.item()) == (2, flag)


def test_all_batch_norms_share_a_base():
    norms = [nn.BatchNorm1d(1), nn.BatchNorm3d(1), nn.LazyBatchNorm2d(), nn.SyncBatchNorm(1)]
    norms[2](torch.zeros(2, 1, 1, 1))
    assert all(isinstance(norm, torch_private.BatchNorm) for norm in norms)
    assert not isinstance(nn.InstanceNorm1d(1), torch_private.BatchNorm)


def test_a_modules_own_tables_are_live():
    module = nn.Linear(1, 1, bias=False)
    module.child = nn.BatchNorm1d(1)
    module.register_buffer("bank", None)
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    assert torch_private.own_parameters(module) == {"weight": module.weight, "bias": None}
    assert list(torch_private.own_buffers(module)) == ["bank", "cache"]
    assert torch_private.non_persistent_buffers(module) == {"cache"}
    torch_private.own_buffers(module)["bank"] = torch.ones(1)
    assert module.state_dict()["bank"].item() == 1


def test_a_module_with_the_contents_of_another_loads_into_that_one():
    inner, outer, loaded = nn.BatchNorm1d(1), nn.Module(), []
    inner.child = nn.Linear(1, 1)
    inner.register_load_state_dict_post_hook(lambda *_: loaded.append(True))
    vars(outer).update({name: getattr(inner, name) for name in torch_private.MODULE_CONTENTS})
    state = {key: torch.full_like(value, 7) for key, value in inner.state_dict().items()}
    nn.Sequential(outer).load_state_dict({f"0.{key}": value for key, value in state.items()})
    assert list(outer.state_dict()) == list(state)
    assert all(value.item() == 7 for value in inner.state_dict().values()) and loaded


def test_a_state_dict_carries_its_layers_versions():
    state = nn.Sequential(nn.BatchNorm1d(1)).state_dict()
    assert getattr(state, torch_private.STATE_DICT_METADATA)["0"]["version"] >= 2


def test_a_compiled_module_holds_the_original():
    module = nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert isinstance(compiled, sys.modules[torch_private.COMPILED_WRAPPER_MODULE].OptimizedModule)
    assert torch_private.uncompiled(compiled) is module
    assert torch_private.COMPILED_CHILD in dict(compiled.named_children())


def test_a_reset_reducer_ignores_a_forward_pass_with_no_backward(one_rank):
    def sums_under_no_sync(reset):
        ddp, sums = DistributedDataParallel(nn.Linear(1, 1)), []

        def note(state, bucket):
            sums.append(bucket.index())
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

        ddp.register_comm_hook(None, note)
        ddp(torch.ones(1))
        if reset:
            torch_private.reset_reducer(ddp.reducer)
        with ddp.no_sync():
            ddp(torch.ones(1)).backward()
        return sums

    assert sums_under_no_sync(reset=False) and not sums_under_no_sync(reset=True)


def test_buckets_are_rebuilt_once_after_the_first_backward_pass(one_rank):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    assert not torch_private.rebuild_buckets(ddp.reducer)
    ddp(torch.ones(1)).backward()
    assert [torch_private.rebuild_buckets(ddp.reducer) for _ in range(2)] == [True, False]


def test_the_reducer_tells_when_it_waits_for_a_gradient(one_rank):
    module = nn.Linear(1, 1)
    module.unused = nn.Parameter(torch.ones(1))
    ddp = DistributedDataParallel(module)
    torch_private.check_reducer_finalized(ddp.reducer)
    ddp(torch.ones(1)).backward()
    with pytest.raises(RuntimeError):
        torch_private.check_reducer_finalized(ddp.reducer)


@pytest.mark.parametrize("marked", [False, True])
def test_a_scheduler_warns_unless_the_optimizer_is_marked_as_stepped(marked):
    optimizer = sgd()
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    if marked:
        torch_private.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scheduler.step()
    assert bool(caught) != marked


def test_a_step_under_a_scheduler_sets_the_flag_and_nothing_else():
    optimizer = sgd()
    lr_scheduler.StepLR(optimizer, 1)
    before = set(vars(optimizer))
    optimizer.step()
    assert set(vars(optimizer)) - before == {torch_private.STEPPED_FLAG}


def test_only_an_initialised_optimizer_takes_step_hooks():
    assert torch_private.takes_step_hooks(sgd())
    assert not torch_private.takes_step_hooks(object.__new__(SGD))


def test_a_sequence_of_schedulers_hands_over_at_its_milestone():
    optimizer = sgd()
    members = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    scheduler, active = lr_scheduler.SequentialLR(optimizer, members, [2]), []
    for _ in range(3):
        active.append(members.index(torch_private.active_scheduler(scheduler)))
        optimizer.step()
        scheduler.step()
    assert active == [0, 0, 1]


def test_a_closed_form_ignores_the_present_rate():
    scheduler = lr_scheduler.ExponentialLR(sgd(), 0.5)
    scheduler.last_epoch = 3
    assert torch_private.closed_form_rates(scheduler) == [0.125]
    assert torch_private.closed_form_rates(lr_scheduler.LambdaLR(sgd(), lambda _: 1)) is None


def test_the_last_rates_can_be_set():
    scheduler = lr_scheduler.StepLR(sgd(), 1)
    torch_private.set_last_rates(scheduler, [0.25])
    assert scheduler.get_last_lr() == [0.25]


def test_a_wrapped_exception_travels_with_its_type_and_origin():
    try:
        raise ValueError("bad sample")
    except ValueError:
        sent = pickle.dumps(torch_private.ExceptionWrapper(where="in the shard"))
    with pytest.raises(ValueError, match=r"(?s)in the shard.*bad sample"):
        pickle.loads(sent).reraise()


def test_pinning_goes_through_containers():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert torch_private.pin_batch({"a": [Pinnable(), 1]}) == {"a": ["pinned", 1]}


def test_the_default_collate_looks_tensors_up_in_the_table(monkeypatch):
    assert torch_private.COLLATE_FUNCTIONS[torch.Tensor] is torch_private.collate_tensors
    monkeypatch.setitem(torch_private.COLLATE_FUNCTIONS, torch.Tensor, lambda *_, **__: "own")
    assert default_collate([torch.ones(1)]) == "own"


def test_a_random_sampler_tells_whether_it_was_given_a_count():
    assert torch_private.requested_samples(RandomSampler(range(5))) is None
    assert torch_private.requested_samples(RandomSampler(range(5), num_samples=5)) == 5


def test_persistent_workers_can_be_found_and_ended():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert torch_private.persistent_iterator(loader) is None
    list(loader)
    iterator = torch_private.persistent_iterator(loader)
    (worker,) = torch_private.worker_processes(iterator)
    assert worker.is_alive()
    torch_private.shut_down_workers(iterator)
    assert not worker.is_alive()


def test_a_loader_installs_no_second_handler_for_dead_workers():
    torch_private.watch_for_dead_workers()
    handler = signal.getsignal(signal.SIGCHLD)
    list(DataLoader(range(2), num_workers=1))
    assert callable(handler)
    assert signal.getsignal(signal.SIGCHLD) is handler


@pytest.mark.skipif(torch.cuda.is_available(), reason="another test may have started CUDA")
def test_a_device_is_made_current_only_when_it_starts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_queued_calls", queued := [])
    torch_private.make_current_on_start(torch.device("cuda", 1))

    assert len(queued) == 1 and not torch.cuda.is_initialized()


def test_the_ways_into_a_device_and_the_default_group_are_there():
    """`test_first_use.py` shows that every use takes one of them."""
    assert len(torch_private.device_entry_points(torch.cuda)) == 6
    holder, name = torch_private.default_group_property()
    assert isinstance(vars(holder)[name], property)


class PatchingWorkerInfo:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        torch_private.patch_worker_info("seed", 123)
        seed = get_worker_info().seed
        torch_private.replace_worker_info("replaced")
        return seed, get_worker_info()


def test_a_workers_info_can_be_patched_and_replaced():
    assert list(DataLoader(PatchingWorkerInfo(), None, num_workers=1)) == [[123, "replaced"]]


def test_a_dispatch_mode_learns_which_tensors_an_operation_writes_to():
    written = []

    class Mode(torch_private.DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            written.extend(map(id, torch_private.written_by(operation, args, kwargs or {})))
            return operation(*args, **(kwargs or {}))

    read, changed, out, norm = (
        torch.ones(2, 2),
        torch.ones(2, 2),
        torch.ones(2, 2),
        nn.BatchNorm1d(2),
    )
    with Mode():
        changed.add_(read)
        torch.add(read, read, out=out)
        norm(read)
    assert {id(changed), id(out), id(norm.running_mean)} <= set(written)
    assert id(read) not in written


def test_a_module_that_holds_parametrizations_can_be_given_their_properties():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    weight = layer.weight
    layer.__class__ = nn.Linear
    assert not hasattr(layer, "weight")
    torch_private.attach_parametrizations(layer)
    assert torch.equal(layer.weight, weight)


def test_a_loader_takes_its_iterator_from_the_factory_and_keeps_one_for_lasting_workers():
    class Counting(torch_private.LoaderIterator):
        passes = 1

        def restart(self):
            self.passes += 1

    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    vars(loader)[torch_private.ITERATOR_FACTORY] = Counting
    assert loader.__iter__() is loader.__iter__() is vars(loader)[torch_private.KEPT_ITERATOR]
    assert loader.__iter__().passes == 3
