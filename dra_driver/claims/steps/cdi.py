"""The claim's CDI file. It comes last, so that no container gets what has not been verified."""

from collections.abc import Mapping
from dataclasses import dataclass

from dra_driver.cdi import contents, marks
from dra_driver.cdi.common import CommonEdits
from dra_driver.cdi.edits import Edits
from dra_driver.cdi.files import SpecFiles
from dra_driver.claims.steps import Target
from dra_driver.mps.daemon import Daemons
from dra_driver.mps.namespaces import Namespace
from dra_driver.plan.limits import limits_of
from dra_driver.plan.model import Device, Record
from dra_driver.state.pod_limits import PodLimits


@dataclass(frozen=True)
class CdiSpec:
    files: SpecFiles
    common: CommonEdits
    daemons: Daemons
    pod_limits: PodLimits
    expose_pipe_directory: bool

    def apply(self, target: Target) -> None:
        if edits := {each.cdi_name: self._edits(target, each) for each in target.plan.devices}:
            self.write(target.plan.claim.uid, edits)

    def undo(self, record: Record) -> None:
        self.files.remove(record.plan.claim.uid)

    def write(self, uid: str, devices: Mapping[str, Edits]) -> None:
        edits = self.common.current() + marks.for_claim(uid)
        if self.pod_limits.has(uid):
            edits += Edits(hooks=self.common.hooks.usable.gate(self.pod_limits.directory / uid))
        self.files.ensure(uid, edits, devices)

    def _edits(self, target: Target, device: Device) -> Edits:
        plan, gpu = target.plan, target.gpu_of(device)
        edits = contents.for_gpu(target.hardware.driver, gpu)
        if (group := plan.group_of(device)) is None:
            return edits
        if group.pooled_request is not None:
            own = limits_of(plan, group, [gpu])
            edits += contents.for_pool_member(
                plan.claim.uid, own.memory_mib.get(0), own.thread_percentage
            )
        daemon = self.daemons.named(group.daemon)
        directories, exposed = daemon.directories, self.expose_pipe_directory
        pipe = directories.private if exposed else directories.clients
        if directories.has_namespaces():
            member = Namespace.of(daemon, plan.claim.uid, device.request)
            pipe, exposed = directories.member(member.name), False
        return edits + contents.for_mps(pipe, directories.shm, pipe_writable=exposed)
