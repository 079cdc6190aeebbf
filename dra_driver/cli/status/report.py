"""The report: the node's snapshot, and a fresh look at its processes."""

import contextlib
from collections.abc import Iterator

from dra_driver.cli import offline
from dra_driver.cli.output import Report
from dra_driver.cluster.workloads import Workloads
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import Gpu
from dra_driver.gpus.inventory import Inventory
from dra_driver.gpus.usage import processes_on
from dra_driver.host.processes import uid_of
from dra_driver.mps import probe
from dra_driver.mps.daemon import Daemon
from dra_driver.parts import Parts
from dra_driver.plan.model import ClaimPlan
from dra_driver.status.gpu_use import UseKey, use_key
from dra_driver.status.snapshot import DeviceStatus, Snapshot


class GpuStatus(Report, frozen=True):
    name: str
    uuid: str
    product: str
    health: str
    cordoned: bool
    memory_bytes: int | None
    memory_used_bytes: int | None
    claims: int
    mig: str | None
    """Dynamic for a GPU or MIG device that the plugin cuts or has made, Static for one by hand."""


class Client(Report, frozen=True):
    pid: int
    uid: int | None
    container: str | None
    memory_used_bytes: int
    through_mps: bool | None


class DeviceUse(Report, frozen=True):
    """What one request of a claim has of one GPU."""

    request: str
    gpu: str
    devices: list[str]
    sharing: str
    daemon: str | None
    memory_limit_bytes: int | None
    thread_percentage: int | None
    budget_bytes: int | None
    memory_used_bytes: int | None
    clients: list[Client]
    budget_mode: str | None
    enforced_by: str | None
    """DriverLimits, Eviction or None. Null for a device that has no share."""
    why: str | None
    """Why it is not a stronger mechanism."""
    over_budget: bool


class ClaimStatus(Report, frozen=True):
    namespace: str
    name: str
    uid: str
    pods: list[str]
    uses: list[DeviceUse]


class DaemonStatus(Report, frozen=True):
    name: str
    state: str
    pid: int | None
    server_pids: list[int]
    gpus: list[str]
    clients: int


class NodeProblem(Report, frozen=True):
    reason: str
    message: str


class Status(Report, frozen=True):
    node: str
    plugin_running: bool
    driver_version: str | None
    gpus: list[GpuStatus]
    claims: list[ClaimStatus]
    daemons: list[DaemonStatus]
    problems: list[str]
    node_problems: list[NodeProblem]
    """Those of `problems` that are events, with their reasons."""


def gather(parts: Parts, config_error: str | None) -> Status:
    node_problems = offline.node_problems(parts)
    has_state, is_running = parts.records.directory.exists(), parts.locks.has_leader()
    problems = [config_error] if config_error else []
    if not is_running:
        problems.append(
            "The plugin is not running: no claim is prepared, and no daemon is repaired."
            if has_state
            else f"No plugin has run with {parts.settings.plugin_directory}. "
            "If the kubelet's root is elsewhere, pass --kubelet-plugins-directory-path."
        )
    try:
        parts.inventory.current()
        parts.health.look()
    except PluginError as error:
        problems.append(str(error))
    if has_state:
        parts.gpu_use.measure()
    node = parts.status.snapshot()
    plans = sorted((each.plan for each in node.records.values()), key=lambda plan: str(plan.claim))
    claims = [_claim(node, parts.workloads, plan) for plan in plans]
    names = (parts.daemons.names() if has_state else set()).union(*(p.daemons for p in plans))
    daemons = [_daemon(parts.daemons.named(name), claims) for name in sorted(names)]

    gpus = sorted(set(node.gpus).union(node.faults, *(plan.gpus for plan in plans)))
    problems += dict.fromkeys(p.message for gpu in gpus if (p := node.gpu_problem(gpu)))
    problems += [
        f"The record of claim {uid} is damaged. A running plugin rebuilds it."
        for uid, record in node.records.items()
        if record.is_damaged
    ]
    problems += [problem for claim in claims for problem in _misuses(claim)]
    problems += [f"MPS daemon {d.name} is {d.state}." for d in daemons if d.state != "up"]
    problems += [each.message for each in node_problems if each.message not in problems]
    driver = parts.inventory.driver
    cordons = {uuid for facts in parts.own_node.by_uid.values() for uuid in facts.cordons}
    return Status(
        node=node.node_name,
        plugin_running=is_running,
        driver_version=driver.version if driver else None,
        gpus=[_gpu(node, parts.inventory, gpu, cordons) for gpu in node.gpus_with_parents],
        claims=claims,
        daemons=daemons,
        problems=problems,
        node_problems=[NodeProblem(each.reason, each.message) for each in node_problems],
    )


def _gpu(node: Snapshot, inventory: Inventory, gpu: Gpu, cordons: set[str]) -> GpuStatus:
    parts = node.dynamic[gpu.name].devices if gpu.name in node.dynamic else [gpu]
    used = None
    with contextlib.suppress(PluginError):
        driver = inventory.current().driver
        used = sum(each.memory_bytes for part in parts for each in processes_on(driver, part))
    fault = node.faults.get(gpu.name)
    health = f"{fault.kind} {fault.value}".strip() if fault else "ok"
    claims = sum(any(p.name in each.plan.gpus for p in parts) for each in node.records.values())
    cordoned = not cordons.isdisjoint({gpu.uuid, gpu.physical_uuid})
    mig = "Dynamic" if gpu.is_dynamic or gpu.name in node.dynamic else "Static" if gpu.mig else None
    return GpuStatus(
        gpu.name, gpu.uuid, gpu.product_name, health, cordoned, gpu.memory_bytes, used, claims, mig
    )


def _claim(node: Snapshot, workloads: Workloads, plan: ClaimPlan) -> ClaimStatus:
    together: dict[UseKey, list[DeviceStatus]] = {}
    for each in node.devices(plan):
        together.setdefault(use_key(plan, each.device), []).append(each)
    pods = sorted(pod.name for pod in workloads.pods.using(plan.claim))
    uses = [_use(devices, workloads) for devices in together.values()]
    return ClaimStatus(plan.claim.namespace, plan.claim.name, plan.claim.uid, pods, uses)


def _use(devices: list[DeviceStatus], workloads: Workloads) -> DeviceUse:
    first, device = devices[0], devices[0].device
    use = first.use or first.idle_use
    clients, held = [], first.enforcement
    for pid, used, is_client, is_graphics in sorted(use.processes):
        through_mps = None if is_graphics else is_client
        place = workloads.container_of(pid, first.plan.claim)
        clients.append(Client(pid, uid_of(pid), place and "/".join(place), used, through_mps))
    return DeviceUse(
        request=device.request,
        gpu=device.gpu,
        devices=[each.device.name for each in devices],
        sharing=device.sharing,
        daemon=device.daemon,
        memory_limit_bytes=first.memory_limit_bytes,
        thread_percentage=first.thread_percentage,
        budget_bytes=use.budget_bytes,
        memory_used_bytes=use.memory_bytes if first.use else None,
        clients=clients,
        budget_mode=held.mode if held else None,
        enforced_by=held.mechanism if held else None,
        why=(held.reason or None) if held else None,
        over_budget=use.is_over_budget,
    )


def _misuses(claim: ClaimStatus) -> Iterator[str]:
    name = f"{claim.namespace}/{claim.name}"
    for use in (each for each in claim.uses if each.daemon):
        if use.over_budget:
            yield f"Claim {name} uses more of {use.gpu} than its share."
        if use.enforced_by == "None" and use.budget_mode != "Report":
            yield f"Nothing holds claim {name} to its share of {use.gpu}. {use.why}"
        for client in (each for each in use.clients if each.through_mps is False):
            process = f"Process {client.pid} of claim {name}"
            yield f"{process} is on {use.gpu} without MPS, and so without limits."


def _daemon(daemon: Daemon, claims: list[ClaimStatus]) -> DaemonStatus:
    uses = [use for claim in claims for use in claim.uses if use.daemon == daemon.name]
    if (process := daemon.process()) is None:
        state = "down"
    elif not probe.answers(daemon.directories):
        state = "frozen"
    else:
        state = "up" if daemon.directories.is_open_to_clients() else "starting"
    return DaemonStatus(
        name=daemon.name,
        state=state,
        pid=process.pid if process else None,
        server_pids=sorted(server.pid for server in daemon.servers()),
        gpus=sorted({use.gpu for use in uses}),
        clients=len({c.pid for use in uses for c in use.clients if c.through_mps is not False}),
    )
