import pytest


@pytest.fixture
def pid_directory(tmp_path):
    (directory := tmp_path / "pids").mkdir()
    return directory
