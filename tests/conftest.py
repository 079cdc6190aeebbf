import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from hack.isolate import is_isolated
from hack.localcluster.control_plane import control_plane
from tests.harness.api import TestApi
from tests.harness.rig import Rig

settings.register_profile("quick", derandomize=True, database=None, deadline=None)
settings.register_profile("explore", derandomize=False, max_examples=1000, deadline=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--change-gpu-settings",
        action="store_true",
        help="let the tests marked gpu set compute modes and time slices, and put them back",
    )
    parser.addoption(
        "--change-mig",
        action="store_true",
        help="let the tests marked gpu change MIG mode and create MIG devices, and undo that",
    )


def pytest_cmdline_main(config):
    """As root, start over in namespaces of our own: these tests make mounts and cgroups."""
    # Those namespaces have no /dev/nvidia*, and the tests on real GPUs need no download.
    if os.geteuid() == 0 and not is_isolated() and config.option.markexpr != "gpu":
        root = config.rootpath
        subprocess.run([sys.executable, "-m", "hack.downloads", "fetch"], cwd=root, check=True)
        pytest_again = [sys.executable, "-m", "pytest", *config.invocation_params.args]
        capture = config.pluginmanager.getplugin("capturemanager")
        capture.stop_global_capturing()
        os.execv(sys.executable, [sys.executable, str(root / "hack/isolate.py"), *pytest_again])


def pytest_collection_modifyitems(items):
    for item in items:
        if "api" in item.fixturenames:
            item.add_marker(pytest.mark.root)
        if item.get_closest_marker("root") and os.geteuid() != 0:
            if os.environ.get("CI"):
                raise pytest.UsageError("CI must run as root, so that no test is left out")
            item.add_marker(pytest.mark.skip(reason="needs root"))


@pytest.fixture(scope="session")
def api():
    """A real API server, with no scheduler and no kubelet."""
    with (
        tempfile.TemporaryDirectory(dir="/run") as directory,
        control_plane(Path(directory)) as server,
    ):
        yield TestApi(server)


@pytest.fixture
def make_rig(api):
    """Makes a node with a simulated driver. It must be clean once its claims are unprepared."""
    with ExitStack() as stack:
        yield lambda **driver_options: stack.enter_context(Rig(api, **driver_options))


@pytest.fixture
def rig(make_rig):
    """A node with four simulated A100s and a running plugin."""
    rig = make_rig()
    rig.start()
    return rig
