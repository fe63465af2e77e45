import os

import pytest

from tests.faults.s3_server import WEED, S3Server, client_environment


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not WEED:
        pytest.skip("needs SeaweedFS; see .ci/run")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in client_environment(9).items():  # Nothing listens there.
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3_url(s3_server, no_real_credentials, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_url()


@pytest.fixture
def folder_url(tmp_path):
    (tmp_path / "disk").mkdir()
    return f"file://{tmp_path}/disk/mirror"


@pytest.fixture(params=["folder_url", pytest.param("s3_url", marks=pytest.mark.system)])
def url(request):
    """A new mirror's URL: in a folder, and on the S3 server."""
    return request.getfixturevalue(request.param)
