"""A GPU's time slice. NVML has no call for it, so nvidia-smi sets it."""

from dra_driver.errors import PluginError, quoted
from dra_driver.gpus import programs
from dra_driver.gpus.driver import Driver
from dra_driver.gpus.gpu import Gpu
from dra_driver.gpus.intervals import DEFAULT, INTERVALS

_EXIT_UNSUPPORTED = 3


def ensure(driver: Driver, gpu: Gpu, interval: str) -> None:
    number = str(INTERVALS.index(interval))
    command = programs.command(
        "nvidia-smi", "compute-policy", "-i", gpu.uuid, "--set-timeslice", number
    )
    result = programs.run(driver, command)
    # nvidia-smi may say "Not Supported" and still exit 0.
    if result.status == _EXIT_UNSUPPORTED or "not supported" in result.output.lower():
        if interval == DEFAULT:
            return  # A GPU that cannot change its time slice has the default one.
        raise PluginError(
            f"Time slice {interval} was asked for, but on {gpu.name} ({gpu.product_name}) "
            f"nvidia-smi says {quoted(result.output)}.",
            f"Set sharing.timeSlicingConfig.interval to {DEFAULT}, or remove it.",
        )
    if result.status != 0:
        raise PluginError(
            f'Cannot set the time slice of {gpu.name}: "{command}" {result.ending} with output '
            f"{quoted(result.output)}.",
            "Check that nvidia-smi works on the node.",
        )
