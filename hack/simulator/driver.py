"""Builds a simulated driver root, and reads and changes it afterwards."""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from pathlib import Path
from uuid import uuid4

from hack import downloads
from hack.simulator import cgroup_limits, mig, profiles, state_file
from hack.simulator.binaries import compiled
from hack.simulator.layouts import LAYOUTS, MPS_CONTROL, MPS_SERVER, PROGRAMS
from hack.simulator.state import MAX_GPUS, ComputeMode, Gpu, GpuInstance, MigDevice, State, Xid

_SIMULATED_VERSION = "580.95.05"
_CUDA_VERSIONS = {"simulated": 13000, "535": 12020, "550": 12040}
_STATE_SONAME = "libnvidia-state.so.1"
# Names the layout. It is not a library, so it never reaches a container: src/state.c goes by that.
_MARKER = "simulated-node"
_GPU_MAJOR = 195
_CAPABILITY_MAJOR = 508
_CONTROL_NODES = {
    "nvidiactl": (_GPU_MAJOR, 255),
    "nvidia-modeset": (_GPU_MAJOR, 254),
    "nvidia-uvm": (510, 0),
    "nvidia-uvm-tools": (510, 1),
}


class SimulatedDriver:
    """A driver root made by build_driver_root."""

    def __init__(self, root: Path | str) -> None:
        self.root = Path(root)
        markers = (self.root / layout.libraries / _MARKER for layout in LAYOUTS.values())
        marker = next((marker for marker in markers if marker.exists()), None)
        if marker is None:
            raise FileNotFoundError(f"{root} is not a driver root made by build_driver_root")
        self._layout = LAYOUTS[marker.read_text()]
        self.library_dir = marker.parent
        self.state_file = self.library_dir / os.readlink(self.library_dir / _STATE_SONAME)

    @property
    def state(self) -> State:
        """A snapshot; change the state through edit()."""
        return state_file.read(self.state_file)

    @property
    def version(self) -> str:
        return self.state.driver_version

    @property
    def gpus(self) -> list[Gpu]:
        """A snapshot, in the order of NVML's indices."""
        return [gpu for gpu in self.state.gpus if not gpu.removed]

    def gpu_by_minor(self, minor: int) -> Gpu:
        return {gpu.minor: gpu for gpu in self.gpus}[minor]

    def mig_devices(self, minor: int) -> list[MigDevice]:
        state = self.state
        return [each for each in state.mig_devices if state.gpus[each.gpu].minor == minor]

    def gpu_instances(self, minor: int) -> list[GpuInstance]:
        """Those without a compute instance too, by their start."""
        state = self.state
        position = _position(state, minor)
        found = [each for each in state.gpu_instances if each.gpu == position]
        return (
            sorted(found, key=lambda each: each.start) if state.gpus[position].mig_enabled else []
        )

    def create_mig_device(self, minor: int, profile: str, start: int) -> MigDevice:
        """As an operator would by hand, who turns MIG mode on first."""
        with self._edit(exclusive=True) as state:
            return mig.create(state, _position(state, minor), profile, start)

    def destroy_mig_device(self, uuid: str) -> None:
        """With its GPU instance, unless that has other MIG devices. MIG mode stays on."""
        with self._edit(exclusive=True) as state:
            _check_choice("MIG device", uuid, [each.uuid for each in state.mig_devices])
            state.mig_devices = [each for each in state.mig_devices if each.uuid != uuid]

    def reload(self, *, keep_preset: bool = False) -> None:
        """What a reboot does to MIG. With `keep_preset`, as if mig-parted then ran."""
        with self._edit(exclusive=True) as state:
            mig.reload(state, keep_preset=keep_preset)

    def raise_xid(self, uuid: str, number: int, *, recovery_action: int | None = None) -> None:
        """On a GPU or in a MIG device. Only those who are listening by now hear of it."""
        with self.edit() as state:
            if device := next((each for each in state.mig_devices if each.uuid == uuid), None):
                xid = Xid(device.gpu, number, device.gpu_instance_id, device.compute_instance_id)
            else:
                xid = Xid([gpu.uuid for gpu in state.gpus].index(uuid), number)
            state.xids.append(xid)
            if recovery_action is not None:
                state.gpus[xid.gpu].recovery_action = recovery_action

    def reset_gpu(self, minor: int) -> None:
        """What a successful nvidia-smi --gpu-reset leaves behind. NVML has no event for it."""
        with self._edit(exclusive=True) as state:
            position = _position(state, minor)
            mig.reset(state, position)
            gpu = state.gpus[position]
            gpu.lost = False
            gpu.uncorrected_ecc_errors = gpu.recovery_action = gpu.time_slice = 0
            gpu.compute_mode = ComputeMode.DEFAULT
            cgroup_limits.clear(state, minor)

    def memory_limits(self) -> list[cgroup_limits.MemoryLimit]:
        """Those that are set through NVML, on cgroups that still exist."""
        return cgroup_limits.live(self.state)

    def leaked_soft_bytes(self) -> int:
        """Under dmem, the soft limits that cgroups still had when they were removed."""
        return cgroup_limits.leaked_soft_bytes(self.state)

    def clear_memory_limits(self) -> None:
        """As a reboot does, leaks included."""
        with self.edit() as state:
            cgroup_limits.clear(state)

    def edit(self) -> AbstractContextManager[State]:
        """Changes take effect when the block ends, in running programs and containers too."""
        return self._edit(exclusive=False)

    @contextmanager
    def _edit(self, *, exclusive: bool) -> Iterator[State]:
        with state_file.edit(self.state_file, exclusive=exclusive) as state:
            back_end, mig_devices = state.memory_limits, deepcopy(state.mig_devices)
            yield state
            mig.follow_devices(state, mig_devices)
            _check_choice("memory_limits", state.memory_limits, cgroup_limits.BACK_ENDS)
            if state.memory_limits != back_end:  # on a real node, the driver is loaded anew
                cgroup_limits.clear(state)

    def replace_gpus(self) -> None:
        """As when a VM comes back on other hardware: the same minors, new UUIDs, default modes."""
        with self.edit() as state:
            for gpu, uuid in zip(state.gpus, profiles.new_uuids(len(state.gpus)), strict=True):
                gpu.uuid = uuid
                gpu.compute_mode = ComputeMode.DEFAULT
                gpu.time_slice = 0
            for device in state.mig_devices:
                device.uuid = f"MIG-{uuid4()}"
            cgroup_limits.clear(state)

    def program(self, name: str) -> Path:
        return self.root / self._layout.programs[name] / name

    def environment(self) -> dict[str, str]:
        """Runs the driver's programs in place, unless the layout has absolute library links."""
        directories = dict.fromkeys(str(self.program(name).parent) for name in PROGRAMS)
        return {"PATH": ":".join(directories), "LD_LIBRARY_PATH": str(self.library_dir)}


def build_driver_root(
    path: Path | str,
    *,
    gpus: int = 8,
    profile: str = "a100",
    mps: str = "simulated",
    layout: str = "plain",
    memory_limits: str = "off",
    mps_v3: bool = False,
) -> SimulatedDriver:
    """Install a simulated driver into a new or empty directory.

    With mps="535" or "550" the MPS programs and libcuda are NVIDIA's, which see no GPU.
    """
    _check_choice("profile", profile, profiles.PROFILES)
    _check_choice("mps", mps, _CUDA_VERSIONS)
    _check_choice("layout", layout, LAYOUTS)
    _check_choice("memory_limits", memory_limits, cgroup_limits.BACK_ENDS)
    if not 0 <= gpus <= MAX_GPUS:
        raise ValueError(f"cannot simulate {gpus} GPUs: choose 0 to {MAX_GPUS}")

    root, places = Path(path), LAYOUTS[layout]
    version, files = _driver_files(mps)
    devices = profiles.make_gpus(profiles.PROFILES[profile], gpus)
    state = State(version, _CUDA_VERSIONS[mps], devices, profiles.make_mig_devices(devices))
    mig.follow_devices(state, before=[])
    state.memory_limits = memory_limits
    state.mps_v3 = mps_v3

    library_dir = root / places.libraries
    library_dir.mkdir(parents=True, exist_ok=True)
    for name in ["libcuda", "libnvidia-ml", "libnvidia-state"]:
        (library_dir / f"{name}.so.1").symlink_to(f"{name}.so.{version}")
    for name in ["libcuda", "libnvidia-ml"]:
        (library_dir / f"{name}.so").symlink_to(f"{name}.so.1")
        _install(files[f"{name}.so.1"], library_dir / f"{name}.so.{version}")
    state_file.create(library_dir / _STATE_SONAME, files[_STATE_SONAME], state)
    (library_dir / _STATE_SONAME).chmod(0o644)
    (library_dir / _MARKER).write_text(layout)
    for name, directory in places.programs.items():
        _install(files[name], root / directory / name)
    _make_device_nodes(root / "dev", devices)
    if any(gpu.mig_capable for gpu in devices):
        _write_capability_tables(root / "proc", devices)
    if places.finish:
        places.finish(root, places)
    return SimulatedDriver(root)


def _position(state: State, minor: int) -> int:
    minors = [str(gpu.minor) for gpu in state.gpus]
    _check_choice("minor", str(minor), minors)
    return minors.index(str(minor))


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}: choose one of {', '.join(choices)}")


def _driver_files(mps: str) -> tuple[str, dict[str, Path]]:
    """The driver's version, and its files by program name or SONAME."""
    files = {file.name: file for file in compiled().iterdir()}
    if mps == "simulated":
        return _SIMULATED_VERSION, files
    real = downloads.nvidia_driver(mps)
    libcuda = next(real.glob(f"usr/lib/**/libcuda.so.{mps}.*"))
    files["libcuda.so.1"] = libcuda
    for name in [MPS_CONTROL, MPS_SERVER]:
        files[name] = real / LAYOUTS["debian"].programs[name] / name
    return libcuda.name.removeprefix("libcuda.so."), files


def _install(source: Path, target: Path) -> None:
    # A copy rather than a link: tests overwrite these files, and must not reach the cache.
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)


def _make_device_nodes(directory: Path, gpus: list[Gpu]) -> None:
    directory.mkdir(exist_ok=True)
    nodes = {f"nvidia{gpu.minor}": (_GPU_MAJOR, gpu.minor) for gpu in gpus} | _CONTROL_NODES
    for name, numbers in nodes.items():
        try:
            os.mknod(directory / name, stat.S_IFCHR, os.makedev(*numbers))
        except PermissionError:
            (directory / name).touch()  # enough for everything but starting a container
        (directory / name).chmod(0o666)


def _write_capability_tables(proc: Path, gpus: list[Gpu]) -> None:
    """The kernel module numbers every instance that could exist. src/state.c counts alike."""
    capabilities = ["config", "monitor"] + [
        f"gpu{minor}/gi{instance}/{part}access"
        for minor in range(len(gpus))
        for instance in range(15)
        for part in ["", *(f"ci{number}/" for number in range(8))]
    ]
    table = proc / "driver/nvidia-caps/mig-minors"
    table.parent.mkdir(parents=True, exist_ok=True)
    table.write_text("".join(f"{name} {minor}\n" for minor, name in enumerate(capabilities, 1)))
    (proc / "devices").write_text(
        f"Character devices:\n  1 mem\n{_GPU_MAJOR} nvidia\n{_GPU_MAJOR} nvidiactl\n"
        f"{_CAPABILITY_MAJOR} nvidia-caps\n\nBlock devices:\n  7 loop\n"
    )
