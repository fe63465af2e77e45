import fractions

import pytest

import onward
from onward.config.components import build, lookup
from onward.config.tree import Config
from onward.errors import UsageError


@pytest.fixture(autouse=True)
def components(empty_registry):
    @onward.register("model")
    class PointNet:
        def __init__(self, depth, type="flat", seed=None):
            self.given = depth, type, seed

    @onward.register("dataset")
    class Scans:
        def __init__(self, **keywords):
            self.given = keywords


def test_both_spellings_build_the_same():
    named = {"name": "PointNet", "depth": 2, "type": "tall"}
    typed = {"type": "PointNet", "args": {"depth": 2, "type": "tall"}}
    assert build(named, "model").given == build(typed, "model").given == (2, "tall", None)


def test_the_name_and_offered_keywords_go_only_where_they_are_taken():
    offered = {"seed": 7, "rank": 0}
    assert build({"type": "PointNet"}, args=[3], offered=offered).given == (3, "flat", 7)
    assert build({"name": "Scans"}, offered=offered).given == {"name": "Scans", **offered}


def test_a_constructor_cannot_edit_the_config():
    section = Config({"name": "Scans", "crop": {"size": 1}})
    build(section).given["crop"].size = 2
    assert section.crop.size == 1


def test_import_paths_and_modules():
    assert lookup("fractions.Fraction") is lookup("fractions:Fraction") is fractions.Fraction
    assert build({"type": "Fraction", "args": {"numerator": 3}}, modules=[fractions]) == 3


def test_entry_points(write, monkeypatch):
    write("site/plugin-1.0.dist-info/METADATA", "Name: plugin\nVersion: 1.0\n")
    listing = write("site/plugin-1.0.dist-info/entry_points.txt", "")
    listing.write_text("[onward.models]\nRatioNet = fractions:Fraction\n")
    monkeypatch.syspath_prepend(listing.parents[1])

    assert lookup("RatioNet", "model") is fractions.Fraction
    with pytest.raises(UsageError, match="Did you mean 'RatioNet'"):
        lookup("RatioNett", "model")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"name": "Pointnet"}, "Did you mean 'PointNet'"),
        ({"name": "PointNet", "dept": 1}, "no argument 'dept'. Did you mean 'depth'"),
        ({"name": "PointNet"}, "missing a required argument: 'depth'"),
        ({"type": "PointNet", "depth": 1}, "has depth beside its `type`"),
        ({"depth": 1}, "describes no object"),
        (None, "not a section"),
        ({"name": "fractions.Fractoin"}, "Did you mean 'Fraction'"),
        ({"name": "no_such_package.Net"}, "No module named 'no_such_package'"),
        ({"name": "math.pi"}, "is a float"),
        ({"name": "nets/point.py"}, "not an import path"),
    ],
)
def test_a_wrong_section_is_explained(section, message):
    with pytest.raises(UsageError, match=message):
        build(section, "model")


def test_a_class_with_no_constructor_is_offered_nothing():
    @onward.register
    class Bare:
        pass

    assert isinstance(build(Config({"name": "Bare"}), "model", None, offered={"seed": 1}), Bare)
