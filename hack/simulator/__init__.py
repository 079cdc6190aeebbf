"""A simulated GPU node: a driver root that the plugin cannot tell from a real one.

See docs/simulator.md.
"""

from hack.simulator.binaries import cuda_client
from hack.simulator.cgroup_limits import MemoryLimit
from hack.simulator.driver import SimulatedDriver, build_driver_root
from hack.simulator.layouts import LAYOUTS
from hack.simulator.profiles import PROFILES
from hack.simulator.state import (
    ComputeMode,
    Faults,
    ForeignProcess,
    Gpu,
    GpuInstance,
    MigDevice,
    State,
)

__all__ = [
    "LAYOUTS",
    "PROFILES",
    "ComputeMode",
    "Faults",
    "ForeignProcess",
    "Gpu",
    "GpuInstance",
    "MemoryLimit",
    "MigDevice",
    "SimulatedDriver",
    "State",
    "build_driver_root",
    "cuda_client",
]
