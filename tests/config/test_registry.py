import copy
import functools
import inspect
import sys
from dataclasses import dataclass

import pytest

import onward
from onward.config.components import lookup
from onward.config.registry import find_registered, recorded_constructor
from onward.config.tree import Config
from onward.errors import UsageError

pytestmark = pytest.mark.usefixtures("empty_registry")


def test_each_kind_and_framework_has_its_own_names():
    @onward.register(kind="model", name="Net", framework="pytorch")
    class TorchNet: ...

    @onward.register("model", name="Net", framework="tf")
    class KerasNet: ...

    @onward.register("dataset", name="Net", framework="torch")
    class Scans: ...

    @onward.register
    class Anything: ...

    assert lookup("Net", "model", "torch") is TorchNet
    assert lookup("Net", "model", "TensorFlow") is KerasNet
    assert lookup("Net", "dataset", "tf") is Scans
    assert lookup("Anything", "pipeline", "tf") is Anything
    with pytest.raises(UsageError, match="the torch model 'Net' or the tf model 'Net'"):
        lookup("Net", "model")
    with pytest.raises(UsageError, match="There is only the torch model 'Net'"):
        lookup("Net", "pipeline", "torch")
    with pytest.raises(UsageError, match="Did you mean 'Net'"):
        lookup("net", "model", "torch")


def test_a_name_is_taken_once_but_a_definition_may_run_again():
    for _ in range(2):

        @onward.register
        class Net: ...

    assert lookup("Net") is Net
    with pytest.raises(UsageError, match="registered twice"):
        onward.register(name="Net")(lambda: None)


def test_a_class_records_its_arguments_as_they_were_given():
    @onward.register("model")
    class Net:
        def __init__(self, sizes, head=None):
            self.first = sizes.pop(0)

    class Wider(Net): ...

    net = Net([1, 2], head=Config({"a": 1}))
    record = recorded_constructor(copy.deepcopy(net))

    assert record == {
        "name": "Net",
        "kind": "model",
        "args": [[1, 2]],
        "kwargs": {"head": {"a": 1}},
    }
    assert type(record["kwargs"]["head"]) is dict
    assert lookup("Net")(*record["args"], **record["kwargs"]).first == 1
    assert list(inspect.signature(Net).parameters) == ["sizes", "head"]
    assert recorded_constructor(Wider([1])) is None


def test_the_outermost_constructor_is_the_one_recorded():
    @onward.register
    @dataclass(frozen=True)
    class Net:
        depth: int

    @onward.register
    def deep_net(extra=0):
        return Net(50 + extra)

    assert recorded_constructor(Net(3))["args"] == [3]
    assert recorded_constructor(deep_net(extra=1)) == {
        "name": "deep_net",
        "kind": None,
        "args": [],
        "kwargs": {"extra": 1},
    }


def test_a_factory_may_return_what_holds_no_record():
    assert onward.register(name="pair")(lambda: (1, 2))() == (1, 2)


def test_the_lookup_for_checkpoints_imports_nothing(write, monkeypatch):
    monkeypatch.syspath_prepend(write("never_imported.py", "class Net: ...").parent)
    assert find_registered("never_imported.Net") is None
    assert "never_imported" not in sys.modules


def test_slips_in_the_call_of_register_are_named(empty_registry):
    with pytest.raises(UsageError, match="expected a class"):
        onward.register(functools.partial(dict, a=1))
    onward.register("Wide")(lambda: None)
    with pytest.raises(UsageError, match=r"register\(name='Wide'\)"):
        lookup("Wide", "model")
