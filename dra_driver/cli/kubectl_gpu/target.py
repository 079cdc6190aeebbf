"""The one GPU that a command names, and its cordon."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dra_driver.cli.kubectl_gpu import gpus, lists
from dra_driver.cli.kubectl_gpu.gpus import Gpu, Holding, Note
from dra_driver.cli.output import Report
from dra_driver.cluster.api import CORE, Api, path
from dra_driver.concurrency.waiting import attempts
from dra_driver.errors import PluginError, listed, quoted
from dra_driver.plan import device_names
from dra_driver.scheduling import cordons, placements, pools
from dra_driver.scheduling.resources import ResourceClaim

_MAX_REASON = 200


class Cordon(Report, frozen=True):
    node: str
    gpu: str | None
    uuid: str
    cordoned: bool
    changed: bool
    dry_run: bool
    problems: list[str]


@dataclass(frozen=True)
class Target:
    api: Api
    node: str
    uuid: str
    note: Note
    """With the reason of the cordon that it has."""
    is_cordoned: bool
    parts: list[Gpu]
    """Itself, its MIG devices, or the withdrawn GPU that it is on."""

    def __str__(self) -> str:
        return f"{self.note.name or self.uuid} of {self.node}"

    def cordon(self, reason: str | None, timeout: float, dry_run: bool) -> Cordon:
        if len(reason or "") > _MAX_REASON:
            raise PluginError(f"--reason has more than {_MAX_REASON} characters.", "Shorten it.")
        note = self.note if reason is None else self.note._replace(reason=reason)
        self._annotate(str(note), dry_run)
        problems = []
        if not (dry_run or self._slices_show(_is_out_of_service, timeout)):
            problems.append(
                f"{self} is still on offer after {timeout:.0f} s, so new pods may get it. Check "
                "that the node's plugin runs, and upgrade it if it is from before cordons. The "
                "cordon stays, and takes effect then."
            )
        return self._report(True, dry_run, problems)

    def uncordon(self, timeout: float, dry_run: bool) -> Cordon:
        if self.is_cordoned:
            self._annotate(None, dry_run)
        others = {u: n for gpu in self.parts for u, n in gpu.cordons.items() if u != self.uuid}
        problems = [
            f"{note.name or uuid} has a cordon of its own, which still holds. Uncordon it too."
            for uuid, note in others.items()
        ]
        if not (dry_run or problems or self._slices_show(_is_in_service, timeout)):
            problems.append(
                f"{self} is not on offer after {timeout:.0f} s. It may be unhealthy or gone, or "
                'the plugin may be down. Run "dra-driver status" on the node.'
            )
        return self._report(False, dry_run, problems)

    def holdings(self, claims: Iterable[ResourceClaim]) -> list[Holding]:
        """Those of the claims' devices that are on it."""
        annotations = {cordons.annotation(self.uuid): str(self.note)}
        holdings = gpus.holdings_by_node(claims).get(self.node, [])
        found = gpus.of_node(_pool(self.api, self.node), annotations, holdings)
        unsure = [gpu.name for gpu in found if gpu.is_unidentified and gpu.holdings]
        if unsure and not self.note.name:
            raise PluginError(
                f"{self} may be the same as {listed(unsure)}, which is withdrawn and has claims.",
                f"Set the Node's annotation {cordons.annotation(self.uuid)} to the GPU's name, "
                'which "dra-driver status" shows on the node.',
            )
        return [holding for gpu in found if gpu.cordons for holding in gpu.holdings]

    def _annotate(self, value: str | None, dry_run: bool) -> None:
        patch = {"metadata": {"annotations": {cordons.annotation(self.uuid): value}}}
        query = {"dryRun": "All"} if dry_run else None
        self.api.request("PATCH", path(CORE, "nodes", self.node), patch, query)

    def _slices_show(self, condition: Callable[[list[Gpu]], bool], timeout: float) -> bool:
        for _ in attempts(timeout, first_pause=0.05):
            pool = _pool(self.api, self.node)
            published = [gpu for gpu in gpus.of_node(pool, {}) if gpu.is_or_is_on(self.uuid)]
            if (pool is None or pool.is_complete) and condition(published):
                return True
        return False

    def _report(self, cordoned: bool, dry_run: bool, problems: list[str]) -> Cordon:
        name, changed = self.note.name or None, cordoned != self.is_cordoned
        return Cordon(self.node, name, self.uuid, cordoned, changed, dry_run, problems)


def find(api: Api, node: str, wanted: str, *, prefer_cordoned: bool = False) -> Target:
    """`wanted` is a name, an index or a UUID."""
    annotations, pool = lists.node(api, node).metadata.annotations, _pool(api, node)
    found = gpus.of_node(pool, annotations)
    if not _matches(found, wanted):  # It may be withdrawn as unhealthy.
        holdings = gpus.holdings_by_node(lists.if_allowed(lambda: lists.claims(api)) or [])
        events = lists.if_allowed(lambda: lists.node_events(api, node, "GPUUnhealthy")) or []
        found = gpus.of_node(pool, annotations, holdings.get(node, []), [e.message for e in events])
    cordoned = cordons.read(annotations)
    matches = _matches(found, wanted)
    if gpus.UUID.fullmatch(wanted) and any(gpu.is_unidentified for gpu in found):
        matches = matches or {wanted: Note()}
    if prefer_cordoned and matches.keys() & cordoned:
        matches = {uuid: note for uuid, note in matches.items() if uuid in cordoned}
    elif pool:
        _refuse_if_on_demand(wanted, pool, found)
    if len(matches) != 1:
        raise _not_one(node, wanted, found, sorted(matches))
    ((uuid, note),) = matches.items()
    if note.name != (name := f"gpu-{wanted}") and any(gpu.physical_name == name for gpu in found):
        cause = f"On {node}, {note.name or uuid} has the index {wanted}, and {name} is another GPU."
        raise PluginError(cause, "Pass the name of the one that you mean.")
    parts = [gpu for gpu in found if gpu.is_or_is_on(uuid) or _is_kin(gpu, note.name)]
    own = [gpu for gpu in parts if uuid == gpu.uuid or note.name == gpu.physical_name]
    offered = tuple(dict.fromkeys(kind for gpu in own for kind in gpu.kinds))
    note = note._replace(reason=Note.parse(cordoned.get(uuid, "")).reason, offered=offered)
    return Target(api, node, uuid, note, uuid in cordoned, parts)


def _refuse_if_on_demand(wanted: str, pool: pools.Pool, found: list[Gpu]) -> None:
    """By its name, or by the UUID that its claim's status has for now."""
    holdings = (each for gpu in found for each in gpu.holdings if wanted)
    name = next((h.result.device for h in holdings if h.reported("uuid") == wanted), wanted)
    if placements.is_offered_on_demand(name, pool):
        raise PluginError(
            f"{wanted} is a MIG device that is made on demand. It has no lasting UUID and overlaps "
            "other devices, so it has no cordon of its own.",
            f"Pass its GPU, {device_names.parse(name).parent}, which covers all its devices.",
        )


def _is_kin(gpu: Gpu, name: str) -> bool:
    """Only its name says which GPU a withdrawn MIG device is on."""
    is_part = gpu.physical_name == name and not gpu.physical_uuid
    return bool(name) and (is_part or gpu.name == device_names.parse(name).parent != name)


def _matches(found: list[Gpu], wanted: str) -> dict[str, Note]:
    """By UUID. A MIG device has the index of its GPU, so an index means the whole GPU."""
    matches = {}
    for gpu in found if wanted else ():
        index = "" if gpu.index is None else str(gpu.index)
        if gpu.physical_uuid and wanted in (gpu.physical_name, gpu.physical_uuid, index):
            matches[gpu.physical_uuid] = Note(gpu.physical_name, gpu.index)
        elif gpu.uuid and wanted in (gpu.name, gpu.uuid):
            matches[gpu.uuid] = Note(gpu.name, gpu.index)
    return matches


def _not_one(node: str, wanted: str, found: list[Gpu], uuids: list[str]) -> PluginError:
    if uuids:
        cause = f"On {node}, {quoted(wanted)} is or was the name or index of {listed(uuids)}."
        return PluginError(cause, "Pass the UUID.")
    if any(wanted in (gpu.name, gpu.physical_name) for gpu in found if gpu.name):
        cause = f"{wanted} of {node} is withdrawn, so the cluster does not know its UUID."
        return PluginError(cause, 'Pass the UUID that "dra-driver status" shows on the node.')
    names = list(dict.fromkeys(gpu.physical_name or gpu.uuid for gpu in found))
    fix = f"It has {listed(names, 16)}." if names else "Check that the plugin runs there."
    return PluginError(f"{node} has no GPU {quoted(wanted)}.", fix)


def _pool(api: Api, node: str) -> pools.Pool | None:
    return pools.by_node(lists.slices(api, node)).get(node)


def _has_cordon_taint(gpu: Gpu) -> bool:
    return any(taint.key == cordons.TAINT_KEY for taint in gpu.taints)


def _is_out_of_service(published: list[Gpu]) -> bool:
    return all(map(_has_cordon_taint, published))


def _is_in_service(published: list[Gpu]) -> bool:
    return bool(published) and not any(map(_has_cordon_taint, published))


def as_text(report: Cordon) -> list[str]:
    state = "cordoned" if report.cordoned else "uncordoned"
    verb = "was already" if not report.changed else "would be" if report.dry_run else "is"
    return report.problems or [f"{report.gpu or report.uuid} of {report.node} {verb} {state}."]
