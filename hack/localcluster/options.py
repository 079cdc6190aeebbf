"""What `up` can be asked for."""

from dataclasses import dataclass, field
from pathlib import Path

from hack.downloads.programs import CONTAINERD_VERSIONS, default_containerd
from hack.localcluster.processes import ClusterError
from hack.localcluster.state import Hardware

MPS_PROGRAMS = {"simulated": "simulated", "real": "550"}
MAX_GPUS = 16
MAX_NODES = 8
MEMORY_LIMITS = ("off", "disabled", "misc", "dmem")
_WITH_MIG = "-mig"


@dataclass(frozen=True)
class Options:
    mps: str = "simulated"
    gpus: int = 8
    """On each node."""
    helm_values: tuple[str, ...] = ()
    alpha_gates: bool = True
    plugin: bool = True
    plugin_from: str | None = None
    """A git ref, whose image and chart are installed in place of the checkout's."""
    config: Path | None = None
    """A file for the chart's value `config`."""
    memory_limits: str = "off"
    """The simulated driver's back end for limits per cgroup. Changing it clears the limits."""
    mps_v3: bool = False
    """Whether the simulated control daemon has MPS v3."""
    gpu_model: str = "a100"
    """A profile of the simulator for all nodes, or one for each with commas between."""
    mig: bool = False
    """Whether every GPU starts in MIG mode, with instances."""
    nodes: int | None = None
    """None: as many as `gpu_model` names."""
    containerd: str = field(default_factory=default_containerd)
    """Its major version."""

    def __post_init__(self) -> None:
        if self.mps not in MPS_PROGRAMS:
            raise ClusterError(f"--mps is {self.mps!r}; choose {' or '.join(MPS_PROGRAMS)}")
        if not 1 <= self.gpus <= MAX_GPUS:
            raise ClusterError(f"--gpus is {self.gpus}; choose 1 to {MAX_GPUS}")
        if self.memory_limits not in MEMORY_LIMITS:
            choices = ", ".join(MEMORY_LIMITS)
            raise ClusterError(f"--memory-limits is {self.memory_limits!r}; choose from {choices}")
        if self.mps_v3 and self.mps == "real":
            raise ClusterError("--mps-v3 needs --mps simulated: NVIDIA's driver 550 has no MPS v3")
        for value in self.helm_values:
            if "=" not in value:
                raise ClusterError(f"--set {value} has no value; write {value}=VALUE")
        if self.plugin_from is not None and not self.plugin:
            raise ClusterError("--plugin-from installs a plugin and --no-plugin none; choose one")
        if self.containerd not in CONTAINERD_VERSIONS:
            raise ClusterError(
                f"--containerd or $DRA_CONTAINERD is {self.containerd!r}; "
                f"choose {' or '.join(CONTAINERD_VERSIONS)}"
            )
        self._profiles()

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.mps, self.gpus, self.alpha_gates, self._profiles(), self.containerd)

    def _profiles(self) -> list[str]:
        models = [model.strip() for model in self.gpu_model.lower().split(",")]
        nodes = len(models) if self.nodes is None else self.nodes
        if not 1 <= nodes <= MAX_NODES:
            raise ClusterError(f"cannot start {nodes} nodes; choose 1 to {MAX_NODES}")
        if len(models) not in (1, nodes):
            raise ClusterError(
                f"--gpu-model names {len(models)} models and --nodes is {nodes}; "
                "name one model for all nodes, or one for each"
            )
        return [self._profile(model) for model in models] * (nodes // len(models))

    def _profile(self, model: str) -> str:
        from hack.simulator import PROFILES  # Imported here to keep `hack/cluster exec` quick.

        if model not in PROFILES:
            raise ClusterError(f"--gpu-model has {model!r}; choose from {', '.join(PROFILES)}")
        if not self.mig or model.endswith(_WITH_MIG):
            return model
        if model + _WITH_MIG not in PROFILES:
            able = [name.removesuffix(_WITH_MIG) for name in PROFILES if name.endswith(_WITH_MIG)]
            raise ClusterError(
                f"--mig: the {model} has no MIG; choose from {', '.join(able)}. For MIG on some "
                f"nodes only, leave --mig out and write --gpu-model {able[0]}{_WITH_MIG},{model}"
            )
        return model + _WITH_MIG
