import pytest

from tests.scripts.forks import Scripts


@pytest.fixture
def scripts(tmp_path):
    return Scripts(tmp_path)
