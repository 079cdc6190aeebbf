"""Throwaway MPS claims, made by the same plan and steps as real ones."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from dra_driver.claims.steps.mps import MpsSettings
from dra_driver.cli.doctor.findings import Finding, failed, ok, skipped, warning
from dra_driver.config import opaque
from dra_driver.errors import PluginError
from dra_driver.gpus import compute_mode, programs, usage
from dra_driver.gpus.gpu import Gpu
from dra_driver.host.sandbox import run_beside
from dra_driver.mps import control, directories
from dra_driver.mps.daemon import CONTROL, Daemon, MultiUserUnsupported
from dra_driver.parts import Parts
from dra_driver.plan.allocation import (
    DRIVER_NAME,
    Allocation,
    ClaimRef,
    ConfigEntry,
    Opaque,
    Result,
)
from dra_driver.plan.claim import NodeInfo, plan_claim
from dra_driver.plan.layout import WHOLE
from dra_driver.plan.model import ClaimPlan
from dra_driver.settings import Settings

_THREADS = 50
_LIMITS = {"defaultActiveThreadPercentage": _THREADS, "defaultPinnedDeviceMemoryLimit": "512Mi"}
_TIMEOUT = 5.0


@dataclass(frozen=True)
class Trial:
    real: Parts
    scratch: Settings

    def whole_claim(self) -> Finding:
        """Only a server touches a GPU, so only that needs a free one."""
        if not self.real.inventory.current().gpus:
            return skipped("Until a claim has made a MIG device.")
        with self._free_gpu() as free:
            with_server = free is not None and self.real.settings.mps_preflight
            gpu = free or self._any_gpu()
            with self._claim(gpu, _LIMITS, with_server=with_server) as (parts, _):
                warnings = parts.events.waiting
        done = "daemon started, limits read back"
        if not self.real.settings.mps_preflight:
            return ok(f"{done}; no server was tried, as --mps-preflight is off")
        if not with_server:
            return warning(
                "The daemon works, but no server was tried: no GPU is known to be free.",
                "Run this again when this driver has a healthy GPU with no claim and no process.",
            )
        if warnings:
            return warning(warnings[0].message, "Look for Xid errors in dmesg.")
        return ok(f"{gpu.name}: {done}, server ready, all released")

    def multi_user(self) -> Finding:
        gpu = self._any_gpu()
        with contextlib.suppress(MultiUserUnsupported), self._claim(gpu, {"multiUser": True}):
            return ok("available")
        absent = "not available, so a daemon serves one uid at a time"
        if any(profile.multi_user for profile in self.real.settings.config.node.profiles):
            return failed(
                f"The config sets multiUser, which is {absent}.",
                "Upgrade the driver, or remove multiUser from the profile.",
            )
        return ok(absent)

    def tenant_limits(self) -> Finding:
        """Does what root in a container could do, and sees whether the daemon obeys."""
        if self.real.settings.mps_expose_pipe_directory:
            return warning(
                "Containers get the daemon's whole pipe directory, so their root can lift limits.",
                "Switch off --mps-expose-pipe-directory (Helm: mps.exposePipeDirectory).",
            )
        with self._claim(self._any_gpu(), _LIMITS) as (_, daemon):
            _send_as_tenant(daemon, "set_default_active_thread_percentage 100")
            if float(control.ask(daemon, [], _TIMEOUT)[-1]) == _THREADS:
                return ok("a tenant cannot raise its daemon's limits")
        return warning(
            "With this driver a tenant can raise its own limits, so they only prevent accidents.",
            "Upgrade the driver: 535 allows this, and 550 does not.",
        )

    @contextlib.contextmanager
    def _claim(
        self, gpu: Gpu, mps_config: object, *, with_server: bool = False
    ) -> Iterator[tuple[Parts, Daemon]]:
        settings = replace(self.scratch, mps_preflight=with_server)
        parts = Parts(settings, self.real.api, self.real.inventory.root)
        # To these parts every MIG device is somebody else's, so they destroy none.
        seen = (each for each in parts.inventory.current().gpus.values() if each.uuid == gpu.uuid)
        plan = _plan(parts.mps, next(seen, gpu), mps_config)
        try:
            parts.claims.apply(parts.claims.reserve(plan))
            yield parts, parts.daemons.named(plan.mps_groups[0].daemon)
        finally:
            parts.claims.release(plan.claim.uid)

    def _any_gpu(self) -> Gpu:
        gpus = self.real.inventory.current().gpus.values()
        return min(gpus, key=lambda gpu: gpu.name in self.real.health.faults)

    @contextlib.contextmanager
    def _free_gpu(self) -> Iterator[Gpu | None]:
        """Under the GPU's lock, so that a claim that arrives meanwhile waits for the trial."""
        has_state = self.real.records.directory.exists()
        # Until our plugin has taken over, NVIDIA's DRA driver may have given away any GPU.
        is_nvidias = (
            not has_state and (self.real.settings.plugin_directory / "checkpoint.json").exists()
        )
        for gpu in () if is_nvidias else self.real.inventory.current().gpus.values():
            with self.real.locks.gpu(gpu.name) if has_state else contextlib.nullcontext():
                records = self.real.records.all() if has_state else []
                if not any(gpu.name in each.plan.gpus for each in records) and self._is_spare(gpu):
                    yield gpu
                    return
        yield None

    def _is_spare(self, gpu: Gpu) -> bool:
        driver = self.real.inventory.current().driver
        usable_modes = (None, compute_mode.DEFAULT, compute_mode.EXCLUSIVE_PROCESS)
        return (
            gpu.name not in self.real.health.faults
            and "Excluded" not in possible_modes(self.real, gpu)
            and not usage.pids_on(driver, gpu)
            and (gpu.mig is not None or compute_mode.read(driver, gpu) in usable_modes)
        )


def possible_modes(parts: Parts, gpu: Gpu) -> set[str]:
    """Several, if the GPU's profile depends on the node's labels and no plugin is watching them."""
    config = parts.settings.config.node
    label_sets = [facts.labels for facts in parts.own_node.by_uid.values()]
    if not (label_sets and parts.locks.has_leader()):
        label_sets = [{}, *(profile.select.node_labels for profile in config.profiles)]
    return {config.profile_for(gpu, labels).mode for labels in label_sets}


def _plan(mps: MpsSettings, gpu: Gpu, mps_config: object) -> ClaimPlan:
    sharing = {"strategy": opaque.MPS, "mpsConfig": mps_config}
    kind = "MigDeviceConfig" if gpu.mig else "GpuConfig"
    parameters = {"apiVersion": opaque.API_VERSION, "kind": kind, "sharing": sharing}
    allocation = Allocation(
        [Result("gpu", DRIVER_NAME, mps.node_name, gpu.name)],
        [ConfigEntry("FromClaim", [], Opaque(DRIVER_NAME, parameters))],
    )
    node = NodeInfo(mps.node_name, {gpu.name: gpu}, {gpu.name: WHOLE}, mps.max_shm_bytes)
    plan = plan_claim(ClaimRef("dra-driver", "doctor", str(uuid.uuid4())), allocation, node)
    # With admin access a claim holds no GPU, and so changes none of its settings.
    devices = tuple(msgspec.structs.replace(device, admin=True) for device in plan.devices)
    return msgspec.structs.replace(plan, devices=devices)


def _send_as_tenant(daemon: Daemon, command: str) -> None:
    if (process := daemon.process()) is None:
        raise PluginError("The MPS control daemon has exited.")
    client = programs.command(CONTROL, env=directories.TENANT_ENVIRONMENT)
    result = run_beside(process, client, f"{command}\n{control.PING}\n", _TIMEOUT)
    if not result.stdout.strip():
        raise PluginError("The MPS control daemon does not answer where containers reach it.")
