"""What any Python object holds, and which objects are not looked into at all."""

import argparse
import collections
import enum
import functools
import io
import random
import socket
import sys
import threading
import types
from typing import Any

import numpy
import torch
import xxhash
from torch.nn.modules.lazy import LazyModuleMixin

from onward.introspect.frames import is_own_file
from onward.state import mapped
from onward.state.encode import SCALARS, TEXTS, attributes
from onward.tensors.modules import unwrap
from onward.tensors.seeds import GENERATORS
from onward.tensors.torch_private import version_of

CELL_CONTENTS = "cell_contents"
SEQUENCES = (list, collections.deque, set)
# Packages whose objects stand for something outside the training: a display, a file, a service or
# the other ranks. A resumed script makes them anew.
_OUTSIDE = (
    *("tqdm", "rich", "loguru", "matplotlib", "wandb", "mlflow", "comet_ml", "neptune", "clearml"),
    *("aim", "tensorboard", "tensorboardX", "torch.utils.tensorboard", "torch.profiler"),
    *("torch.distributed", "torch.cuda.streams", "torch.fx", "torch.jit", "torch._", "optuna"),
    *("tensorflow", "keras", "pytest", "_pytest", "hypothesis", "IPython", "onward."),
)
# Ours, but for the script to build on.
_INSIDE = ("onward.config.", "onward.step.result", "onward.trainer.")
# Their objects fill caches as they are read, which changes nothing.
_CACHING = ("pandas", "transformers")
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, threading.Condition, threading.Event)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_BASES: tuple[type, ...] = (object, dict, list, set, collections.deque, collections.OrderedDict)
_BASES += (collections.defaultdict, types.SimpleNamespace)
_VALUES = (*(kind for kind, _, _ in TEXTS.values() if kind is not bytearray), numpy.generic)
_VALUES += (enum.Enum, frozenset, torch.Size, int, float, str)
_IMMUTABLE_TYPE = 1 << 8  # the flag of classes written in C
_SAMPLE = 4096  # elements of a large array that are looked at every time


class Kind(enum.Enum):
    """How an object is treated, by its type."""

    VALUE = enum.auto()  # immutable, and stored as it is
    ARRAY = enum.auto()  # a tensor, an array or a random generator: compared by a digest
    OBJECT = enum.auto()  # made of attributes and items, which can be set
    FIXED = enum.auto()  # refers to others, but cannot change: a tuple, a function, a method
    ITERATOR = enum.auto()
    OUTSIDE = enum.auto()  # no part of the training's state
    OPAQUE = enum.auto()  # may have state, but not where Python can see it


def kind_of(value: object) -> Kind:
    """Classify an object by its type alone, so that none of its code runs."""
    kind: Any = type(value)
    return kind_of_type(kind)


@functools.lru_cache(maxsize=4096)
def kind_of_type(kind: type) -> Kind:
    module = str(kind.__module__)
    if kind in SCALARS or issubclass(kind, _VALUES):
        return Kind.VALUE
    if issubclass(kind, (torch.Tensor, numpy.ndarray, bytearray, *GENERATORS)):
        return Kind.OUTSIDE if module.startswith("torch.distributed") else Kind.ARRAY
    if issubclass(kind, tuple | types.FunctionType | types.MethodType | functools.partial):
        return Kind.FIXED
    if issubclass(kind, type | types.ModuleType | types.CellType):
        return Kind.OBJECT
    bases = [str(base.__module__) for base in kind.__mro__]
    if any(base.startswith(("tensorflow.", "keras.src.backend")) for base in bases):
        return Kind.OUTSIDE  # Its state is in TensorFlow, and is saved if it is tracked.
    is_sharded_module = kind.__name__.startswith("FSDP") and issubclass(kind, torch.nn.Module)
    if is_own_module(module) or is_sharded_module:
        return Kind.OBJECT if _is_all_python(kind) else Kind.OPAQUE
    if hasattr(kind, "__next__") and not module.startswith("onward."):
        return Kind.ITERATOR
    if _is_in(module, _OUTSIDE) and not _is_in(module, _INSIDE):
        return Kind.OUTSIDE
    is_container = kind in _BASES[1:] or module == "collections" or kind is argparse.Namespace
    if module.partition(".")[0] in sys.stdlib_module_names and not is_container:
        return Kind.OUTSIDE
    return Kind.OBJECT if _is_all_python(kind) else Kind.OPAQUE


def _is_in(module: str, packages: tuple[str, ...]) -> bool:
    return any(
        module.startswith(name) if name[-1] in "._" else f"{module}.".startswith(f"{name}.")
        for name in packages
    )


def _is_all_python(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if base not in _BASES and base.__module__ != "typing"]
    return not any(
        base.__flags__ & _IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)  # Cython, pybind11
        for base in bases
    )


def is_own_module(name: str) -> bool:
    """Tell whether a module is the user's own code."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return name == "__main__" or (isinstance(file, str) and is_own_file(file))


def is_looked_into(value: Any) -> bool:
    """Tell whether an OBJECT's members are state. A library's classes and modules are not."""
    if isinstance(value, type):
        return is_own_module(str(value.__module__)) and not issubclass(value, enum.Enum)
    if isinstance(value, types.ModuleType):
        return is_own_module(str(vars(value).get("__name__")))
    if type(value) in _BASES or is_own_module(type(value).__module__):
        return True
    if isinstance(value, LazyModuleMixin):  # Loading its weights is what gives it its shape.
        return False
    # A library's object that holds a file, a thread or a lock stands for something outside.
    members = getattr(value, "__dict__", {}).values()
    holds_resource = any(issubclass(type(each), _RESOURCES + _LOCKS) for each in members)
    return isinstance(value, torch.nn.Module) or not holds_resource


def attributes_of(value: Any) -> dict[str, Any]:
    """Return a copy of an OBJECT's attributes."""
    kind = type(value)
    if kind in _BASES and kind is not types.SimpleNamespace:
        return {}
    if kind is types.CellType:
        try:
            return {CELL_CONTENTS: value.cell_contents}
        except ValueError:
            return {}
    if isinstance(value, type | types.ModuleType):
        members = dict(vars(value)).items()
        return {k: v for k, v in members if k[:2] != "__" or isinstance(v, types.FunctionType)}
    found = attributes(value) if hasattr(kind, "__slots__") else dict(vars(value))
    if kind.__module__.startswith(_CACHING) and not isinstance(value, torch.nn.Module):
        return {name: item for name, item in found.items() if not name.endswith("cache")}
    return found


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute without running the `__setattr__` of the script or of torch."""
    if isinstance(owner, type):
        type.__setattr__(owner, name, value)
    elif isinstance(getattr(type(owner), name, None), property):
        vars(owner)[name] = value
    else:
        object.__setattr__(owner, name, value)


def delete_attribute(owner: Any, name: str) -> None:
    (type if isinstance(owner, type) else object).__delattr__(owner, name)


def base_of(container: Any) -> Any:
    """Return the built-in type through which to reach a container's items, or None."""
    kind: Any = type(container)
    return _base_of_type(kind)


@functools.lru_cache(maxsize=4096)
def _base_of_type(kind: type) -> Any:
    bases = (collections.OrderedDict, dict, *SEQUENCES)
    return next((base for base in bases if issubclass(kind, base)), None)


def items_of(container: Any) -> dict[Any, Any] | list[Any] | None:
    """Return a copy of a container's items, or None for any other object."""
    if (base := base_of(container)) is None:
        return None
    return dict(base.items(container)) if issubclass(base, dict) else list(base.__iter__(container))


def set_items(container: Any, items: Any) -> None:
    """Replace a container's items."""
    base = base_of(container)
    base.clear(container)
    if isinstance(items, dict):
        for key, item in items.items():
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def references_of(value: Any) -> dict[str, Any]:
    """Return what a FIXED object, or a wrapper of a module, refers to."""
    if isinstance(value, tuple):
        return {f"[{index}]": item for index, item in enumerate(value[:_SAMPLE])}
    if isinstance(value, types.MethodType):
        return {".__self__": value.__self__, ".__func__": value.__func__}
    if isinstance(value, functools.partial):
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if not isinstance(value, types.FunctionType):
        return {"": unwrap(value)}
    if not is_own_file(value.__code__.co_filename):  # It may be a decorator around the user's own.
        return {".__wrapped__": vars(value).get("__wrapped__")}
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    return {
        **{f".{name}": cell for name, cell in cells},
        ".__defaults__": value.__defaults__,
        ".__dict__": vars(value),
        ".__module__": sys.modules.get(value.__module__),
    }


def size_of(array: Any) -> int:
    """Return the bytes of an ARRAY, or -1 if its values are not to be read."""
    if isinstance(array, torch.Tensor):
        is_plain = type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        is_dense = array.layout == torch.strided and not (array.is_quantized or array.is_nested)
        is_real = not array.is_meta and not torch.nn.parameter.is_lazy(array)
        return array.nbytes if is_plain and is_dense and is_real else -1
    if isinstance(array, numpy.ndarray):
        is_large_file = isinstance(array, numpy.memmap) and mapped.is_large(array)
        return array.nbytes if array.flags.writeable and not is_large_file else -1
    return len(array) if isinstance(array, bytearray) else 0


def outline(array: Any) -> object:
    """Return what is quick to tell of a large ARRAY: its shape, its version and a few values."""
    if isinstance(array, bytearray):
        return len(array)
    count = array.numel() if isinstance(array, torch.Tensor) else array.size
    places = numpy.r_[0 : min(count, 256), 0 : count : max(count // _SAMPLE, 1) | 1]
    if isinstance(array, numpy.ndarray):
        return array.shape, digest(array.flat[places])
    sample = array.detach()[numpy.unravel_index(places, array.shape)]
    return array.shape, array.is_inference() or version_of(array), digest(sample)


def digest(array: Any) -> object:
    """Return a value that changes with any bit of an ARRAY."""
    if isinstance(array, torch.Tensor):
        raw = array.detach().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
        facts = array.shape, array.dtype, array.requires_grad, array.is_leaf and array.grad is None
        if raw.is_cpu:
            return facts, xxhash.xxh3_64_intdigest(raw.numpy())  # type: ignore[arg-type]
        words = raw.view(torch.int32 if array.itemsize % 4 == 0 else torch.uint8)
        return facts, words.sum().item(), words[::3].sum().item()  # on the device, for speed
    if isinstance(array, numpy.ndarray):
        if array.dtype.hasobject:  # Its bytes are the addresses of its members.
            return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())
        flat: Any = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
        return array.shape, array.dtype, xxhash.xxh3_64_intdigest(flat)
    if isinstance(array, bytearray):
        return xxhash.xxh3_64_intdigest(array)
    if isinstance(array, torch.Generator):
        return digest(array.get_state())
    if isinstance(array, numpy.random.Generator):
        return _flat(array.bit_generator.state)
    if isinstance(array, numpy.random.RandomState):
        return _flat(array.get_state(legacy=False))
    return array.getstate() if not isinstance(array, random.SystemRandom) else None


def _flat(state: Any) -> object:
    if isinstance(state, dict):
        return [_flat(item) for item in state.values()]
    return state.tobytes() if isinstance(state, numpy.ndarray) else state


def new_instance(kind: type) -> Any:
    """Make an OBJECT with no members, without running its class's code."""
    base: Any = next(base for base in kind.__mro__ if base in _BASES)
    return base.__new__(kind)
