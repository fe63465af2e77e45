import copy
import inspect
import sys
from dataclasses import dataclass

import pytest

import onward
from onward.config.registry import recorded_constructor, registered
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

    assert registered("Net", "model", "torch") is TorchNet
    assert registered("Net", "model", "TensorFlow") is KerasNet
    assert registered("Net", "dataset", "tf") is Scans
    assert registered("Anything", "pipeline", "tf") is Anything
    with pytest.raises(UsageError, match="the torch model 'Net' or the tf model 'Net'"):
        registered("Net", "model")
    with pytest.raises(UsageError, match="There is only the torch model 'Net'"):
        registered("Net", "pipeline", "torch")
    with pytest.raises(UsageError, match="Did you mean 'Net'"):
        registered("net", "model", "torch")


def test_a_name_is_taken_once_but_a_definition_may_run_again():
    for _ in range(2):

        @onward.register
        class Net: ...

    assert registered("Net") is Net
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
    assert registered("Net")(*record["args"], **record["kwargs"]).first == 1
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
    with pytest.raises(UsageError, match="is registered"):
        registered("never_imported.Net")
    assert "never_imported" not in sys.modules
