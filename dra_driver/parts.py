"""Builds the node's parts from the settings. Each is handed only the others that it uses."""

import psutil
import structlog

from dra_driver.cdi.common import CommonEdits
from dra_driver.cdi.files import SpecFiles
from dra_driver.cdi.hooks import Hooks
from dra_driver.claims.claim_problems import ClaimProblems
from dra_driver.claims.planner import Planner
from dra_driver.claims.reserve import Reservations
from dra_driver.claims.steps.cdi import CdiSpec
from dra_driver.claims.steps.compute_mode import ComputeMode
from dra_driver.claims.steps.device_nodes import DeviceNodes
from dra_driver.claims.steps.memory_limit import MemoryLimit
from dra_driver.claims.steps.mig import MigDevices
from dra_driver.claims.steps.mps import MpsDaemons, MpsPools, MpsSettings
from dra_driver.claims.steps.time_slice import TimeSlice
from dra_driver.cluster.allocations import ClaimReader
from dra_driver.cluster.api import Api
from dra_driver.cluster.events import EventRecorder
from dra_driver.cluster.own_node import NodeFacts, OwnNode
from dra_driver.cluster.pods import Pod, Pods
from dra_driver.cluster.workloads import Workloads
from dra_driver.config.quantity import MIB
from dra_driver.gpus import pause
from dra_driver.gpus.driver import DriverRoot
from dra_driver.gpus.health import Health
from dra_driver.gpus.inventory import Inventory
from dra_driver.host.cgroups import Cgroup
from dra_driver.host.locks import LockFile
from dra_driver.host.mounts import Label
from dra_driver.host.view import Host, under
from dra_driver.migration.leftovers import Leftovers
from dra_driver.migration.nvidia_state import NvidiaState
from dra_driver.migration.takeover import ClaimsWithTakeover, InUseWithTakeover
from dra_driver.mps.daemon import Daemons
from dra_driver.problems import Problem, Problems
from dra_driver.settings import Settings
from dra_driver.state.budget_modes import BudgetModes
from dra_driver.state.dynamic_mig import DynamicMig
from dra_driver.state.locks import Locks
from dra_driver.state.mig_instances import MigInstances
from dra_driver.state.pending_resets import PendingResets
from dra_driver.state.pod_limits import PodLimits
from dra_driver.state.published_layouts import PublishedLayouts
from dra_driver.state.records import Records
from dra_driver.state.saved import SavedFile
from dra_driver.status.conditions import Conditions
from dra_driver.status.device_plugin import DevicePlugins
from dra_driver.status.enforcement import Enforcements
from dra_driver.status.gpu_use import GpuUse
from dra_driver.status.inspection import Inspection
from dra_driver.status.snapshot import NodeStatus

log = structlog.get_logger()


class Parts:
    """Building them changes nothing, and asks neither the API server nor the driver."""

    def __init__(self, settings: Settings, api: Api, driver_root: DriverRoot | None = None) -> None:
        self.settings, self.api = settings, api
        name, directory, config = (
            settings.node_name,
            settings.plugin_directory,
            settings.config.node,
        )

        self.own_node, self.pods = OwnNode(api, name), Pods(api, name)
        self.reader = ClaimReader(api)
        self.workloads = workloads = Workloads(self.pods, self.reader)
        self.events = events = EventRecorder(api, name, self.pods)

        self.host, lock = Host.detect(), LockFile(directory / "lock")
        driver_root = driver_root or _driver_root(settings, self.host)
        self.inventory = inventory = Inventory(driver_root, directory / "mig")
        cgroup = Cgroup.on(self.host, settings.mps_cgroup_parent)
        self.daemons = daemons = Daemons(directory / "daemons", cgroup)
        self.specs = SpecFiles(settings.cdi_root)
        self.hooks = Hooks(self.host, directory, settings.nvidia_cdi_hook_path)

        self.locks = locks = Locks(lock)
        self.records = records = Records(directory / "claims", directory / "damaged", self.specs)
        self.resets = resets = PendingResets(directory / "owed", inventory, records, locks)
        shares, history = settings.consumable_shares, directory / "layouts.json"
        modes = BudgetModes(config, settings.budgets_mode, self.own_node.last_labels)
        self.layouts = layouts = PublishedLayouts(
            config, shares, self.own_node.labels, records, history, modes
        )
        self.mig_instances = instances = MigInstances(inventory, records)
        self.dynamic_mig = dynamic = DynamicMig(
            config, settings.dynamic_mig, self.own_node.last_labels, records, instances.stuck_on
        )
        xids = settings.additional_xids_to_ignore
        self.health = Health(inventory, directory / "xids", lock, xids, dynamic.may_apply)
        self.pod_limits = pod_limits = PodLimits(directory / "limits", self.host)
        by_source = dict[str, list[Problem]]
        self.saved_pods = SavedFile(directory / "pods.json", dict[str, Pod])
        self.saved_node = SavedFile(directory / "node.json", dict[str, NodeFacts])
        self.saved_problems = SavedFile(directory / "problems.json", by_source, lock)
        self.saved_conditions = SavedFile(directory / "conditions.json", by_source, lock)

        self.problems, self.claim_problems = Problems(), ClaimProblems(events)
        self.conditions = Conditions()
        self.gpu_use = GpuUse(records, inventory, daemons, workloads, modes)
        self.enforcements = Enforcements(self.gpu_use, pod_limits)
        self.status = NodeStatus(
            name,
            inventory,
            self.health,
            records,
            self.conditions,
            self.gpu_use,
            self.enforcements,
            dynamic,
        )
        kubelet_root = settings.kubelet_plugins_directory_path.parent
        self.device_plugins = DevicePlugins(kubelet_root, inventory)
        nvidia = NvidiaState(directory, settings.cdi_root, inventory)
        leftovers = Leftovers(nvidia, records, layouts, resets, workloads)
        self.inspection = Inspection(
            self.problems, inventory, records, resets, dynamic, leftovers.checks
        )

        self.in_use = in_use = InUseWithTakeover(records, inventory, daemons, nvidia)
        self.mps = _mps_settings(settings, self.host)
        mps = self.mps, daemons, records, locks, in_use, events
        self.pools = MpsPools(*mps, modes)
        common = CommonEdits(inventory, self.hooks)
        self.cdi = CdiSpec(
            self.specs, common, daemons, pod_limits, settings.mps_expose_pipe_directory
        )
        self.memory_limit = MemoryLimit(
            pod_limits, modes, self.pods, records, inventory, locks, events
        )
        max_shm, problems = self.mps.max_shm_bytes, self.claim_problems
        self.claims = ClaimsWithTakeover(
            records,
            locks,
            Planner(name, max_shm, self.reader, workloads, inventory, layouts, dynamic, problems),
            Reservations(records, locks, inventory, resets, instances),
            in_use,
            create=MigDevices(instances, dynamic, locks),
            gpu_steps=[
                DeviceNodes(),
                ComputeMode(records, resets, events),
                TimeSlice(records, resets),
                self.memory_limit,
                self.pools,
            ],
            claim_steps=[MpsDaemons(*mps), nvidia],
            hand_out=self.cdi,
            nvidia=nvidia,
        )

    def set_up(self) -> None:
        """Before the first prepare."""
        self.settings.plugin_directory.mkdir(0o750, parents=True, exist_ok=True)
        for name in ("claims", "daemons", "damaged", "mig", "owed", "xids"):
            (self.settings.plugin_directory / name).mkdir(0o700, exist_ok=True)
        self.hooks.keep_usable(self.problems)


def _driver_root(settings: Settings, host: Host) -> DriverRoot:
    mounted_at = settings.container_driver_root
    if settings.host_root and not mounted_at:
        mounted_at = under(settings.host_root, settings.nvidia_driver_root)
    # NVIDIA's chart names mounts that ours does not make, and their variables get copied over.
    if mounted_at and not mounted_at.is_dir():
        log.info("Reading the driver root from the host, as nothing is mounted", at=str(mounted_at))
        mounted_at = None
    path, pause_file = settings.nvidia_driver_root, settings.plugin_directory / pause.FILE_NAME
    return DriverRoot(host, path, settings.driver_search_path, mounted_at, pause_file)


def _mps_settings(settings: Settings, host: Host) -> MpsSettings:
    selinux, max_shm_mib = host.selinux_mode(), settings.config.node.max_shm_mib
    return MpsSettings(
        settings.node_name,
        settings.mps_preflight,
        None if selinux == "off" else Label(settings.mps_selinux_context, selinux == "enforcing"),
        max_shm_mib * MIB if max_shm_mib else psutil.virtual_memory().total // 2,
        settings.mps_expose_pipe_directory,
    )
