from onward.introspect.frames import is_own_file


def test_what_is_installed_beside_the_script_is_a_library(tmp_path, monkeypatch):
    (record := tmp_path / "library-1.0.dist-info" / "RECORD").parent.mkdir()
    record.write_text("library/__init__.py,sha256=x,1\nsingle.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    files = "library/inner/part.py", "single.py", "train.py", "library_of_mine/nets.py"
    assert [is_own_file(str(tmp_path / file)) for file in files] == [False, False, True, True]
