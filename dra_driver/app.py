"""The running plugin: its servers, and the tables of all its background work.

Two plugin pods overlap during an upgrade. Both serve the kubelet and watch the GPUs. Only the one
that holds the leader lock publishes, repairs and collects orphans.
"""

import math
import threading
import time
from collections.abc import Callable

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector

from dra_driver.cluster.features import Features
from dra_driver.concurrency.queue import Controller, WorkQueue
from dra_driver.controllers.budgets import Budgets
from dra_driver.controllers.cdi_files import SpecRefresher
from dra_driver.controllers.claim_status import ClaimStatusWriter
from dra_driver.controllers.damaged_records import DamagedRecords
from dra_driver.controllers.evictions import Evictions
from dra_driver.controllers.evictor import Evictor
from dra_driver.controllers.extended_claims import ExtendedClaims
from dra_driver.controllers.gpu_alerts import GpuAlerts
from dra_driver.controllers.mig import MigUpkeep
from dra_driver.controllers.monitors import ROUND_SECONDS, Monitors
from dra_driver.controllers.mps_conflicts import MpsConflicts
from dra_driver.controllers.node_events import NodeEvents
from dra_driver.controllers.node_problems import ClusterProblems
from dra_driver.controllers.orphans import Orphans
from dra_driver.controllers.pod_limits import PodLimiter
from dra_driver.controllers.pod_overrides import PodOverrides
from dra_driver.controllers.pool_exits import PoolExits
from dra_driver.controllers.rescans import Rescans
from dra_driver.controllers.slices import SlicePublisher
from dra_driver.controllers.supervisor import BUSY_DELAY, Supervisor
from dra_driver.controllers.used_memory import UsedMemory
from dra_driver.controllers.wanted_devices import WantedDevices
from dra_driver.host.notifier import Notifier
from dra_driver.kubelet.dra import DraPlugin
from dra_driver.kubelet.health import HealthStream
from dra_driver.kubelet.probes import Probes
from dra_driver.kubelet.registration import Registration
from dra_driver.kubelet.repeats import CHECKPOINT_NAME, RepeatFilter
from dra_driver.kubelet.sockets import Sockets
from dra_driver.metrics import server as metrics_server
from dra_driver.metrics.claims import ClaimMetrics
from dra_driver.metrics.problems import ProblemMetrics
from dra_driver.metrics.requests import RequestMetrics
from dra_driver.parts import Parts

log = structlog.get_logger()

# The kubelet looks at its registry once a second, and may call the plugin until then.
_DEREGISTRATION_SECONDS = 1.5
_DRAIN_SECONDS = 25.0
# What is not urgent waits this long, out of the way of a prepare that is under way.
_SOON = 0.25
_RESYNC = 600.0
_FOREVER = math.inf


class App:
    def __init__(self, parts: Parts, stop: Callable[[], None]) -> None:
        """`stop` asks for `shut_down` to be called."""
        settings = parts.settings
        self.has_failed = False
        self._parts, self._stop, self._queue = parts, stop, WorkQueue()
        self._is_leader, self._following = False, threading.Lock()
        registrar = settings.kubelet_registrar_directory_path
        self._sockets = Sockets.of_instance(registrar, settings.plugin_directory, settings.pod_uid)
        parts.set_up()
        parts.claims.import_nvidia_claims()

        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        if settings.http_endpoint:
            metrics_server.serve(self._registry, *settings.http_endpoint, settings.metrics_path)
        self._health_stream = HealthStream(parts.status)
        for changes in (parts.health, parts.inventory, parts.conditions):
            changes.on_change.append(self._health_stream.wake)
        checkpoint = parts.host.path(
            settings.kubelet_plugins_directory_path.parent / CHECKPOINT_NAME
        )
        version = parts.own_node.kubelet_version
        repeats = RepeatFilter(checkpoint, version, settings.omit_known_devices)
        dra = DraPlugin(parts.claims, repeats, RequestMetrics(self._registry).observe)
        self._server = dra.serve(self._sockets.dra, self._health_stream)
        registrar.mkdir(parents=True, exist_ok=True)
        self._registration = Registration(self._sockets, parts.problems)
        self._registration.start()
        if settings.healthcheck_port >= 0:
            probes = Probes(
                self._sockets, self._registration, dra.seconds_since_progress, self._queue.stuck
            )
            probes.serve(settings.healthcheck_port)
        self._queue.start(self._controllers_of_every_pod())

    def shut_down(self) -> None:
        log.info("Stopping. Prepared claims and their MPS daemons stay.")
        was_registered = self._registration.is_registered
        self._registration.stop()
        if was_registered:
            time.sleep(_DEREGISTRATION_SECONDS)
        self._health_stream.close()
        self._server.stop(_DRAIN_SECONDS).wait(_DRAIN_SECONDS + 1)

    def _controllers_of_every_pod(self) -> list[Controller]:
        parts, health, registration = self._parts, self._parts.health, self._registration
        rescans = Rescans(parts.inventory)
        specs = SpecRefresher(parts.cdi, parts.records, parts.locks, parts.problems, parts.events)
        limiter = PodLimiter(parts.memory_limit, self._queue)
        limit_changes = [parts.pods.on_change, parts.records.on_change]
        hardware_changes = [parts.inventory.on_change, health.on_xid]
        return [
            parts.pods.controller(),
            parts.own_node.controller(),
            Controller("send events", parts.events.send_next, [parts.events.on_waiting]),
            Controller("follow uevents", rescans.follow_uevents, timeout=_FOREVER),
            Controller("scan GPUs", rescans.reconcile, [rescans.on_uevent], interval=1),
            Controller(
                "follow MIG devices", rescans.follow_created, [parts.records.on_change], interval=1
            ),
            Controller("follow Xids", health.follow_xids, interval=0, timeout=_FOREVER),
            Controller("check GPU health", health.check, hardware_changes, interval=2),
            Controller("refresh CDI files", specs.reconcile, interval=1),
            Controller("find pods to limit", limiter.find_changes, limit_changes, interval=10),
            Controller(
                "limit a claim's pods",
                limiter.reconcile,
                [parts.pod_limits.on_change],
                keys=parts.pod_limits.claims,
                workers=4,
                retry=(0.05, 2),
            ),
            Controller("check the CDI volume", self._stop_if_volume_is_deleted, interval=2),
            Controller("register again", registration.retry, [registration.on_refused], delay=2),
            Controller("follow the leader", self._follow_leader),
            Controller("lead", self._lead_in_turn, timeout=_FOREVER),
        ]

    def _lead_in_turn(self) -> None:
        parts = self._parts
        try:
            parts.locks.become_leader()
            log.info("Acquired the leader lock")
            with self._following:
                self._is_leader = True
                parts.conditions.replace({})
            self._sockets.remove_abandoned()
            self._registry.register(ClaimMetrics(parts.status))
            self._registry.register(ProblemMetrics(parts.settings.node_name, parts.problems))
            controllers = leader_controllers(parts, self._queue, self._health_stream.wake)
            self._queue.start(controllers)
        except Exception:
            # A plugin that holds the lock without doing the work must let another have it.
            log.exception("Cannot start the leader's work")
            self.has_failed = True
            self._stop()

    def _follow_leader(self) -> None:
        """The kubelet may ask either pod for the devices' health."""
        with self._following:
            if not self._is_leader:
                self._parts.conditions.replace(self._parts.saved_conditions.load() or {})
                self._queue.add(self._follow_leader, delay=1)

    def _stop_if_volume_is_deleted(self) -> None:
        """The pod's mount keeps a deleted directory alive, and the runtime goes on watching it."""
        if (volume := self._parts.specs.directory).exists() and not volume.stat().st_nlink:
            log.error(
                "A directory was deleted on the node. The plugin must restart.", path=str(volume)
            )
            self._stop()


def leader_controllers(
    parts: Parts, queue: WorkQueue, on_reconciled: Callable[[str], None]
) -> list[Controller]:
    api, pods, events, name = parts.api, parts.pods, parts.events, parts.settings.node_name
    records, problems, status, claims = parts.records, parts.problems, parts.status, parts.claims

    notifier = Notifier()
    monitors = Monitors(parts.in_use, parts.conditions, parts.workloads, events, notifier, queue)
    supervisor = Supervisor(claims, monitors, problems, events, notifier, queue)
    damaged, orphans = DamagedRecords(claims, events), Orphans(claims, pods, queue)
    features = Features(api, name)
    wanted = WantedDevices(status, parts.layouts, features, problems, parts.own_node.cordons)
    slices = SlicePublisher(api, name, wanted.devices, problems)
    used = UsedMemory(status)
    writer = ClaimStatusWriter(parts.reader, status, used, parts.claim_problems.refusals)
    alerts = GpuAlerts(status, problems, events)
    budgets = Budgets(status, parts.workloads, problems, events)
    evictions = Evictions(
        parts.gpu_use, Evictor(parts.gpu_use, budgets), parts.settings.budgets_margin_percent, queue
    )
    exits = PoolExits(records, pods, parts.daemons, queue)
    groups, overrides = MpsConflicts(records, pods, events), PodOverrides(records, pods, events)
    extended = ExtendedClaims(records, pods, parts.reader, events, queue)
    node = ClusterProblems(
        parts.own_node, pods, events, problems, parts.layouts, parts.device_plugins
    )
    mig = MigUpkeep(parts.mig_instances, parts.dynamic_mig, parts.locks, problems)
    node_events = NodeEvents(problems, events)

    def save_pods() -> None:
        if pods.is_current:
            parts.saved_pods.save(pods.by_uid)
        if parts.own_node.is_current:
            parts.saved_node.save(parts.own_node.by_uid)

    def save_problems() -> None:
        parts.saved_problems.save(problems.by_source | parts.claim_problems.found.by_source)

    def save_conditions() -> None:
        parts.saved_conditions.save(parts.conditions.by_subject)

    def forget_refusals() -> None:
        parts.claim_problems.forget_abandoned(prepared=records.uids())

    supervisor.on_reconciled.append(on_reconciled)
    damaged.on_rebuilt.append(supervisor.apply_again)
    parts.inventory.on_change.append(supervisor.note_hardware)
    parts.health.on_change.append(lambda: supervisor.note_faults(parts.health.faults))
    supervisor.adopt()

    # The triggers, by what has changed.
    gpus, health = parts.inventory.on_change, parts.health.on_change
    labels, pod, api_back = parts.own_node.on_change, pods.on_change, pods.on_listed
    record, partial_record = records.on_change, supervisor.on_partial_record
    claim, condition = supervisor.on_reconciled, parts.conditions.on_change
    problem, refusal = problems.on_change, parts.claim_problems.found.on_change
    refused = parts.claim_problems.on_refusal
    enforcement = [labels, parts.pod_limits.on_change, budgets.on_obstacle, api_back]
    sweep = [gpus, supervisor.on_files_removed]
    # fmt: off
    return [
        # On the node.
        Controller("notify", notifier.run, timeout=_FOREVER),
        Controller("supervise a claim", supervisor.reconcile, [record], keys=supervisor.uids,
                   interval=_RESYNC, delay=BUSY_DELAY, workers=8, retry=(0.25, 30)),
        Controller("read an MPS log", monitors.read_log, keys=monitors.daemons, workers=2),
        Controller("start probes", monitors.start_probes, interval=ROUND_SECONDS),
        Controller("probe an MPS daemon", monitors.probe, keys=monitors.daemons, workers=4),
        Controller("remove empty pools", parts.pools.remove_empty, sweep, interval=_RESYNC),
        Controller("reset GPU settings", parts.resets.retry_all, sweep, interval=_RESYNC),
        Controller("tidy MIG devices", mig.reconcile, [gpus, record, labels], interval=10,
                   delay=_SOON),
        Controller("watch budgets", budgets.reconcile, interval=4),
        Controller("list enforced GPUs", evictions.refresh, [record, pod, gpus, labels], delay=0.1),
        Controller("watch for overuse", evictions.watch, interval=0.5, retry=(0.5, 2)),
        Controller("evict", evictions.relieve, keys=evictions.gpus, workers=4, retry=(0.5, 4)),
        Controller("notice deleted pods", exits.notice, [pod]),
        Controller("stop pool clients", exits.stop_clients, keys=exits.waiting, workers=4),
        Controller("inspect the node", parts.inspection.run, [gpus], interval=10),
        Controller("forget refusals", forget_refusals, interval=10),
        Controller("save problems", save_problems, [problem, refusal]),
        Controller("save conditions", save_conditions, [condition]),
        Controller("save pods", save_pods, [pod, labels], delay=_SOON),

        # With the API server.
        slices.informer.controller(),
        Controller("list devices", slices.check, [gpus, health, labels, record], delay=_SOON),
        Controller("publish slices", slices.reconcile, [slices.on_outdated]),
        Controller("compare used memory", used.reconcile, interval=2),
        Controller("write claim status", writer.reconcile,
                   [claim, refused, condition, gpus, health, used.on_change, *enforcement],
                   keys=writer.uids, delay=_SOON, retry=(0.5, 300)),
        Controller("rebuild a record", damaged.rebuild, [partial_record], keys=damaged.uids),
        Controller("name an inherited claim", claims.find_name, [partial_record],
                   keys=claims.unnamed),
        Controller("look for orphans", orphans.find_suspects, [record, pod], interval=_RESYNC,
                   delay=1),
        Controller("collect an orphan", orphans.collect, [api_back], keys=orphans.suspects,
                   retry=(2, _RESYNC)),
        Controller("check the Node", node.reconcile, [labels, pod], interval=10, delay=_SOON),

        # Events.
        Controller("report problems", node_events.reconcile, [problem], interval=60, delay=_SOON),
        Controller("report failed GPUs", alerts.reconcile, [gpus, health, record], delay=_SOON),
        Controller("check MPS groups", groups.reconcile, [record, pod], delay=_SOON),
        Controller("check pods' settings", overrides.reconcile, [claim, pod], delay=_SOON),
        Controller("check extended claims", extended.reconcile, [record, pod], delay=_SOON),
        Controller("check an ended pod", extended.check_ended, keys=extended.ended),
    ]
    # fmt: on
