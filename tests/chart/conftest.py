import tempfile
from pathlib import Path

import pytest

from tests.harness.admission import admitting_api_server


@pytest.fixture(scope="session")
def admission():
    """An API server for the admission policies alone, so that they slow no other test."""
    with (
        tempfile.TemporaryDirectory(dir="/run") as directory,
        admitting_api_server(Path(directory)) as server,
    ):
        yield server
