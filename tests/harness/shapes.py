"""The kinds of claim that the crash tests go through. Add one here, and they all cover it."""

from dataclasses import dataclass

from hack.simulator import ComputeMode
from tests.harness.configs import entry, mig_mps, mps, result, time_slicing
from tests.harness.sharing import configure, node_config, pool_of, slice_of

WHOLE_GPUS = ("gpu-0", "gpu-1", "gpu-2", "gpu-3")
ISOLATED_GPU, POOLED_GPU = "gpu-4", "gpu-5"
ALL_GPUS = (*WHOLE_GPUS, ISOLATED_GPU, POOLED_GPU)
# Of an H100, by the end of their names, with their memory slices.
MIG_DEVICES = {"1g10gb-19-5": {5}, "3g40gb-9-4": {4, 5, 6, 7}, "2g20gb-14-0": {0, 1}}


def share_the_last_gpus(rig):
    """For a rig that has ALL_GPUS. By index, which outlasts a change of GPUs."""
    indexes = {f"gpu-{gpu.minor}": index for index, gpu in enumerate(rig.driver.gpus)}
    profiles = (
        {"select": {"indexes": [indexes[gpu]]}, "size": "2Gi", "mode": mode, "maxShare": "8Gi"}
        for gpu, mode in ((ISOLATED_GPU, "Isolated"), (POOLED_GPU, "Pooled"))
    )
    configure(rig, node_config(*profiles))
    rig.environment["FEATURE_GATES"] = "DynamicMIG=true"


@dataclass(frozen=True)
class Request:
    """One device of a claim, and what must hold for it once the claim is prepared."""

    config: dict | None = None
    limits: tuple[str, ...] | None = None
    """As a container reads them from its MPS daemon. None without MPS."""
    time_slice: int = 0
    exclusive: bool = True
    result_fields: tuple[tuple[str, object], ...] = ()
    slice_of: str | None = None
    """The shared GPU, if it asks for a slice."""
    env: str | None = None
    mig: str | None = None
    """The MIG device that is to be created on its GPU."""

    def device(self, whole_gpu):
        """Requests that would contest a whole GPU contest a slice."""
        if self.mig:
            return f"{whole_gpu}-mig-{self.mig}"
        return slice_of(self.slice_of, WHOLE_GPUS.index(whole_gpu)) if self.slice_of else whole_gpu

    def check(self, rig, claim, position, gpu):
        edits = rig.spec(claim)["devices"][position]["containerEdits"]
        nodes = [node["path"] for node in edits["deviceNodes"]]
        assert nodes[0] == f"/dev/nvidia{rig.gpu(gpu).minor}"
        assert len(nodes) == (3 if self.mig else 1)
        if self.mig:
            assert gpu in rig.instances()
        elif self.exclusive:
            assert not rig.gpu(gpu).mig_enabled
        assert not self.env or self.env in edits["env"]
        if self.limits:
            assert rig.container(claim, position).limits() == list(self.limits)
        if self.limits and gpu != ISOLATED_GPU and not self.mig:
            assert rig.gpu(gpu).compute_mode == ComputeMode.EXCLUSIVE_PROCESS
        elif self.exclusive:
            assert rig.gpu(gpu).compute_mode == ComputeMode.DEFAULT
        if self.exclusive:
            assert rig.gpu(gpu).time_slice == self.time_slice


@dataclass(frozen=True)
class Shape:
    name: str
    requests: tuple[Request, ...]

    def __repr__(self):
        return self.name

    def allocate(self, rig, gpus):
        """Each request gets the next of the whole GPUs, or the slice that stands for it."""
        results, entries = [], []
        for position, request in enumerate(self.requests):
            device = request.device(gpus[position])
            results.append(result(device, f"r{position}", **dict(request.result_fields)))
            entries += [entry(request.config, f"r{position}")] if request.config else []
        devices = tuple(each["device"] for each in results)
        return Allocated(rig, rig.claim(results, *entries), self, devices)


@dataclass(frozen=True, eq=False)
class Allocated:
    rig: object
    claim: object
    shape: Shape
    devices: tuple[str, ...]

    def __repr__(self):
        return f"{self.shape} on {', '.join(self.devices)}"

    @property
    def gpus(self):
        return [device.partition("-slice")[0] for device in self.devices]

    @property
    def exclusive_devices(self):
        pairs = zip(self.devices, self.shape.requests, strict=True)
        return {device for device, request in pairs if request.exclusive}

    def conflicts_with(self, other):
        return any(_overlap(a, b) for a in self.exclusive_devices for b in other.exclusive_devices)

    def daemons(self):
        owners = [self.claim, *([pool_of(POOLED_GPU)] if POOLED_GPU in self.gpus else [])]
        return [daemon for owner in owners for daemon in self.rig.processes(owner, "control")]

    def is_in_force(self):
        assert [file for file in self.rig.cdi.glob("*.json") if self.claim.uid in file.name]
        for position, request in enumerate(self.shape.requests):
            request.check(self.rig, self.claim, position, self.gpus[position])
        return True

    def use(self):
        """Run a CUDA process on each MPS device, which leaves a server behind."""
        for position, request in enumerate(self.shape.requests):
            if request.limits:
                assert self.rig.container(self.claim, position).can_allocate(64)


def _overlap(one, other):
    (gpu, _, mig), (other_gpu, _, other_mig) = one.partition("-mig-"), other.partition("-mig-")
    return gpu == other_gpu and not (
        mig and other_mig and MIG_DEVICES[mig].isdisjoint(MIG_DEVICES[other_mig])
    )


_SMALL_MIG = Request(mig_mps(50, "2Gi"), limits=("50.0", "2G"), mig="1g10gb-19-5")
_MPS = Request(mps(50, "10Gi"), limits=("50.0", "10G"))
_OTHER_MPS = Request(mps(20, "512Mi"), limits=("20.0", "512M"))
_TIME_SLICED = Request(time_slicing("Long"), time_slice=3)
_ADMIN = Request(exclusive=False, result_fields=(("adminAccess", True),))
_ISOLATED = Request(limits=("100.0", "2G"), slice_of=ISOLATED_GPU)
_POOLED = Request(
    limits=("100.0", "8G"), slice_of=POOLED_GPU, env="CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=2048M"
)

ISOLATED_SHARE = Shape("isolated share", (_ISOLATED,))
POOLED_SHARE = Shape("pooled share", (_POOLED,))
SMALL_MIG = Shape("small MIG device with MPS", (_SMALL_MIG,))
LARGE_MIG = Shape("large MIG device", (Request(mig="3g40gb-9-4"),))
OTHER_MIG = Shape("MIG device at the other end", (Request(mig="2g20gb-14-0"),))
MIG_SHAPES = (SMALL_MIG, LARGE_MIG, OTHER_MIG)

# Each of these is killed at each of its side effects, which takes up to half a minute.
BASIC_SHAPES = (
    Shape("time slice", (_TIME_SLICED,)),
    Shape("MPS", (_MPS,)),
)
SHAPES = (
    *BASIC_SHAPES,
    Shape("whole GPU", (Request(),)),
    Shape("two MPS groups", (_MPS, _OTHER_MPS)),
    Shape("MPS and time slice", (_OTHER_MPS, _TIME_SLICED)),
    Shape("admin access", (_ADMIN,)),
    ISOLATED_SHARE,
    POOLED_SHARE,
    *MIG_SHAPES,
    Shape("two pooled shares and an isolated one", (_POOLED, _POOLED, _ISOLATED)),
)
