"""Compiles the simulator's C sources, once per version of them."""

import hashlib
import importlib.metadata
import shutil
import subprocess
from functools import cache
from pathlib import Path

from hack import downloads
from hack.simulator import mig_profiles, state_file

_SOURCES = Path(__file__).parent / "src"
_FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-Wall", "-Wextra", "-Wno-format-truncation"]
_BOOKS = ["state.c", "contexts.c", "cgroups.c", "cgroup_limits.c"]
_TARGETS = {
    "libnvidia-state.so.1": ["state_library.c"],
    "libnvidia-ml.so.1": [
        "nvml.c",
        "nvml_mig.c",
        "nvml_mig_profiles.c",
        "nvml_gpu_instances.c",
        "nvml_compute_instances.c",
        "nvml_health.c",
        "nvml_limits.c",
        *_BOOKS,
    ],
    "libcuda.so.1": ["cuda.c", "mps.c", *_BOOKS],
    "nvidia-smi": ["smi.c", "state.c"],
    "nvidia-cuda-mps-control": [
        "mps_control.c",
        "mps_daemon.c",
        "mps_queue.c",
        "mps_commands.c",
        "mps_namespaces.c",
        "mps_modules.c",
        "mps_request.c",
        "mps_tables.c",
        "mps.c",
        "state.c",
    ],
    "nvidia-cuda-mps-server": ["mps_server.c", "mps.c", "state.c", "contexts.c"],
    "cuda-client": ["cuda_client.c"],
}


def cuda_client() -> Path:
    """A CUDA program for workload images. It runs on the simulated libcuda and on NVIDIA's."""
    return compiled() / "cuda-client"


@cache
def compiled() -> Path:
    """The directory of compiled programs and libraries, the latter named by SONAME."""
    digest = hashlib.sha256(_generated_header().encode())
    for path in [Path(__file__), _nvml_header(), *sorted(_SOURCES.iterdir())]:
        digest.update(path.read_bytes())
    return downloads.cached(f"simulator-{digest.hexdigest()[:16]}", _compile)


def _generated_header() -> str:
    return state_file.c_header() + mig_profiles.c_header()


def _nvml_header() -> Path:
    files = importlib.metadata.files("nvidia-nvml-dev") or []
    return next(Path(file.locate()) for file in files if file.name == "nvml.h")


def _compile(directory: Path) -> None:
    compiler = shutil.which("gcc")
    if compiler is None:
        raise RuntimeError("The simulated GPU driver needs a C compiler: install gcc and libc6-dev")
    (directory / "state_layout.h").write_text(_generated_header())
    for target, sources in _TARGETS.items():
        command = [compiler, *_FLAGS, f"-I{directory}", f"-isystem{_nvml_header().parent}"]
        if target.startswith("lib"):
            # Symbolic binding keeps two drivers apart when one process has loaded both.
            command += ["-shared", "-fPIC", f"-Wl,-soname,{target},-Bsymbolic"]
        command += ["-o", str(directory / target), *sources, "-ldl"]
        subprocess.run(command, cwd=_SOURCES, check=True, timeout=120)
