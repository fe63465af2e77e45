import pytest

from onward.config import registry


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file below an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_constructors", {})
