"""A share of a GPU: what an allocated device amounts to, and the rules for one. Pure."""

from dra_driver.config import quantity
from dra_driver.config.strict import InvalidConfig
from dra_driver.errors import PluginError, quoted
from dra_driver.plan import device_names
from dra_driver.plan.allocation import Result
from dra_driver.plan.layout import Layout
from dra_driver.plan.model import ClaimPlan, MpsGroup, Record, Share, pooled_gpu


def share_of(result: Result, layout: Layout) -> Share | None:
    """None if the result is the whole GPU."""
    if layout.kind == "whole":
        return None
    if layout.mode == "Counted":
        return Share()
    if layout.kind == "slices":
        cut = layout.slices(device_names.parse(result.device).gpu)[result.device]
        return Share(cut.memory_mib, cut.compute)
    consumed = _consumed(result)
    mib = max(consumed.get("memory", layout.memory_mib * quantity.MIB) // quantity.MIB, 1)
    compute = consumed.get("compute") or None
    # A request for no amount consumes all, and so does not need MPS to keep anybody safe.
    return None if mib >= layout.memory_mib and compute is None else Share(mib, compute)


def could_come_from(result: Result, layout: Layout) -> bool:
    """Whether the scheduler can have made the result from a GPU that was published like this."""
    if result.device not in layout.device_names(device_names.parse(result.device).gpu):
        return False
    if layout.kind != "consumable" or result.share_id is None:
        return layout.kind != "consumable" and result.share_id is None
    # All consumable modes use one name. Only a limited one has compute, and needs some memory.
    consumed = _consumed(result)
    return "compute" not in consumed if layout.mode == "Counted" else consumed.get("memory") != 0


def is_laid_out_as(record: Record, gpu: str, layout: Layout) -> bool:
    """A partial record lacks its layout, but its devices' names and daemons tell enough."""
    if known := record.layout_of(gpu):
        return known == layout
    return layout.kind != "whole" and all(
        device.name in layout.device_names(gpu)
        and bool(pooled_gpu(device.daemon or "")) == (layout.mode == "Pooled")
        for device in record.plan.devices_on(gpu)
    )


def check_size(plan: ClaimPlan, group: MpsGroup) -> None:
    for gpu in plan.gpus_of(group):
        devices = [device for device in plan.devices_of(group) if device.gpu == gpu]
        total = sum(device.share.memory_mib or 0 for device in devices if device.share)
        if total and total > (most := plan.layouts[gpu].max_share_mib):
            raise PluginError(
                f"Request {quoted(devices[0].request)} has {total}Mi of {gpu}, where the operator "
                f"allows a share of at most {most}Mi.",
                "Ask for less.",
            )


def check_pooled(group: MpsGroup, gpus: set[str], layout: Layout) -> None:
    if len(gpus) > 1:
        raise InvalidConfig(
            f"it got shares of {' and '.join(sorted(gpus))}, but a container can reach only one "
            "GPU's pool. Ask for one share, or add the constraint "
            "matchAttribute: gpu.nvidia.com/parentUUID. For a resource limit, ask the operator to "
            "set keepTogether in the GPUs' profile."
        )
    if group.shm_mib:
        raise InvalidConfig(
            f"shmSize is set in MpsOptions, but {min(gpus)} is pooled and its tenants have one "
            "/dev/shm. Remove shmSize, or ask for an isolated share."
        )
    if group.multi_user and not layout.multi_user:
        raise InvalidConfig(
            f"sharing.mpsConfig.multiUser is set, but the pool on {min(gpus)} does not run in that "
            "mode. Remove it, or ask the operator to set multiUser in the GPU's profile."
        )


def _consumed(result: Result) -> dict[str, int]:
    """Capacities may come back with our domain before their name."""
    return {
        name.rpartition("/")[2]: quantity.parse(amount)
        for name, amount in result.consumed_capacity.items()
    }
