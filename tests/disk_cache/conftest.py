import pytest


@pytest.fixture
def folder(tmp_path_factory):
    """For a disk cache. It does not exist yet, and is not below `tmp_path`, which servers show."""
    return tmp_path_factory.mktemp("disk") / "cache"
