"""Finds the driver's files in a driver root, whichever layout the node image gave it."""

import os
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dra_driver.errors import PluginError
from dra_driver.gpus.libraries import find_libraries
from dra_driver.host import processes
from dra_driver.host.view import Host, resolve_inside, under

MULTIARCH = f"{platform.machine()}-linux-gnu"

_LIBRARY_DIRECTORIES = (
    "/",
    "/usr/lib64",
    f"/usr/lib/{MULTIARCH}",
    "/lib64",  # GKE
    f"/lib/{MULTIARCH}",
    "/usr/lib",
    f"/usr/lib/{MULTIARCH}/nvidia/current",  # Debian
    "/usr/lib/nvidia/tesla",  # Bottlerocket
    "/usr/local/glibc/usr/lib",  # Talos
    "/usr/local/lib",
)
_PROGRAM_DIRECTORIES = (
    "/",
    "/opt/bin",
    "/usr/bin",
    "/usr/sbin",
    "/bin",  # GKE
    "/sbin",
    "/usr/lib/nvidia/current",  # Debian
    "/usr/libexec/nvidia/tesla/bin",  # Bottlerocket
    "/usr/local/bin",  # Talos
    "/usr/local/sbin",
)
_PROGRAMS = (
    "nvidia-smi",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-imex",
    "nvidia-imex-ctl",
    "nvidia-modprobe",
)
_NVML = re.compile(r"libnvidia-ml\.so\.(\d+\.[\d.]+)")


class DriverUnavailable(PluginError):
    """The NVIDIA driver is not installed, not loaded or not answering."""


class DriverHung(DriverUnavailable):
    """A call into the driver timed out."""


@dataclass(frozen=True)
class DriverRoot:
    """Where the driver is installed. Paths "in the root" are absolute, as if it were `/`."""

    host: Host
    configured_path: Path
    search_path: tuple[str, ...] = ()
    mounted_at: Path | None = None
    """Where it is mounted in the plugin's container. Otherwise it is read through the host's."""
    pause_file: Path | None = None

    @cached_property
    def host_path(self) -> Path:
        return resolve_inside(self.host.root, self.configured_path)

    @cached_property
    def view(self) -> Path:
        """Where the plugin reads it."""
        return self.mounted_at or under(self.host.root, self.host_path)

    @property
    def program_directories(self) -> tuple[str, ...]:
        return self.search_path + _PROGRAM_DIRECTORIES

    def find(self, path: Path | str) -> Path | None:
        """The path in the driver root with its symlinks resolved, or None if it does not exist."""
        view = self.view
        try:
            resolved = resolve_inside(view, path)
            os.lstat(f"{view}{resolved}")
        except OSError:
            return None
        return resolved

    def find_program(self, name: str) -> Path | None:
        found = (self.find(f"{directory}/{name}") for directory in self.program_directories)
        return next((path for path in found if path and under(self.view, path).is_file()), None)


@dataclass(frozen=True)
class Driver:
    """One installed driver. All its paths are in the root, with links resolved."""

    root: DriverRoot
    version: str
    nvml: Path
    identity: tuple[int, int]
    libraries: Mapping[str, Path]
    """By every name that a loader or linker may ask for."""
    library_directories: tuple[Path, ...]
    programs: Mapping[str, Path]

    def __hash__(self) -> int:
        return hash(self.identity)

    def is_still_installed(self) -> bool:
        try:
            return _identity(under(self.root.view, self.nvml)) == self.identity
        except OSError:
            return False

    def require(self, program: str) -> None:
        if program not in self.programs:
            raise PluginError(
                f"{program} is not in the driver root {self.root.configured_path} (searched "
                f"{', '.join(self.root.program_directories)}).",
                "Install it on the node, or add its directory to --driver-search-path.",
            )


def find_driver(root: DriverRoot) -> Driver:
    root = replace(root)  # A copy resolves its links again.
    directories = root.search_path + _LIBRARY_DIRECTORIES
    present = list(filter(None, map(root.find, directories)))
    for directory in present:
        for nvml in _nvml_candidates(root, directory):
            if match := _NVML.fullmatch(nvml.name):
                # Debian spreads them over two directories.
                library_directories = tuple(dict.fromkeys([nvml.parent, directory, *present]))
                return Driver(
                    root=root,
                    version=match[1],
                    nvml=nvml,
                    identity=_identity(under(root.view, nvml)),
                    libraries=find_libraries(root.view, library_directories, match[1]),
                    library_directories=library_directories,
                    programs={name: at for name in _PROGRAMS if (at := root.find_program(name))},
                )
    raise DriverUnavailable(
        f"No NVIDIA driver in {root.configured_path}: libnvidia-ml.so.1 is not in "
        f"{', '.join(directories)}.",
        "Install the driver, or set --nvidia-driver-root (Helm: nvidiaDriverRoot) or "
        "--driver-search-path.",
    )


def _nvml_candidates(root: DriverRoot, directory: Path) -> Iterator[Path]:
    """The target of the SONAME link comes first, as an older driver's file may be there too."""
    names = sorted(file.name for file in under(root.view, directory).glob("libnvidia-ml.so.*.*"))
    for name in ["libnvidia-ml.so.1", *reversed(names)]:
        if path := root.find(directory / name):
            yield path


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def driver_run() -> str:
    """Changes at a reboot and when the kernel module is loaded again. Both reset all GPUs."""
    try:
        return f"{processes.boot_id()}/{Path('/sys/module/nvidia').stat().st_ino}"
    except FileNotFoundError:
        return processes.boot_id()
