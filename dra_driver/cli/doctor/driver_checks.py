"""The NVIDIA driver and its GPUs."""

from dra_driver.cli.doctor.findings import Finding, failed, ok, warning
from dra_driver.cli.output import counted
from dra_driver.gpus.driver import find_driver
from dra_driver.gpus.health import Health
from dra_driver.gpus.inventory import Inventory
from dra_driver.gpus.mig import pending_change
from dra_driver.mps.daemon import CONTROL, SERVER
from dra_driver.state.dynamic_mig import DynamicMig


def driver_root(inventory: Inventory) -> Finding:
    driver = find_driver(inventory.root)
    where = f"driver {driver.version} in {driver.root.configured_path}"
    if "libcuda.so.1" not in driver.libraries:
        return failed(f"The {where} has no libcuda.", "Install the driver's compute libraries.")
    driver.require("nvidia-smi")
    return ok(where)


def nvml(inventory: Inventory, health: Health, dynamic_mig: DynamicMig) -> Finding:
    hardware = inventory.current()
    gpus = list(hardware.gpus.values()) or [g.whole for g in dynamic_mig.gpus(hardware).values()]
    if not gpus:
        return failed(
            "NVML lists no GPU.",
            "Look for NVRM lines in dmesg. A GPU in MIG mode needs at least one MIG device.",
        )
    health.look()
    for fault in health.faults.values():
        return warning(fault.cause, fault.fix)
    products = sorted({gpu.product_name for gpu in gpus})
    return ok(f"{counted(len(gpus), 'GPU')}: {', '.join(products)}")


def mig(inventory: Inventory, dynamic_mig: DynamicMig) -> Finding:
    hardware = inventory.current()
    wanted = dynamic_mig.wanted(hardware)
    for gpu in (each for each in wanted if each.is_pending):
        pending = pending_change(hardware.driver, gpu)
        return failed(pending.cause, pending.fix)
    if off := [gpu for gpu in wanted if not (gpu.is_on or gpu.can_switch)]:
        return warning(
            f"MIG mode is off for {', '.join(gpu.name for gpu in off)}, and on this model the "
            "plugin does not change it. No MIG devices are offered there.",
            'For MIG devices in place of whole GPUs, drain the node and run "dra-driver pause", '
            f'"nvidia-smi -mig 1 --id {",".join(gpu.uuid for gpu in off)}" and "dra-driver resume" '
            "there. Reboot if the change stays pending. Or give them mig: Static in a profile.",
        )
    if wanted:
        return ok(f"dynamic MIG is switched on for {', '.join(gpu.name for gpu in wanted)}")
    return ok("dynamic MIG is off" if hardware.mig else "no GPU has MIG")


def mps_programs(inventory: Inventory) -> Finding:
    driver = find_driver(inventory.root)
    for program in (CONTROL, SERVER):
        driver.require(program)
    return ok(f"{driver.programs[CONTROL]}, {driver.programs[SERVER]}")
