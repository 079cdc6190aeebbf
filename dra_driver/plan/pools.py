"""A pool has one MPS server, which takes only so many clients. Pure."""

from msgspec.structs import replace

from dra_driver.config.node_config import BudgetMode
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan.cuts import fixed_mix
from dra_driver.plan.layout import Layout
from dra_driver.problems import Problem


def max_clients(gpu: Gpu) -> int:
    """As NVIDIA's MPS guides say. Nothing on the node tells."""
    if gpu.compute_capability < (7, 0):
        return 16
    return 60 if gpu.cuda_version >= (13, 1) else 48


def is_too_large(layout: Layout, gpu: Gpu) -> bool:
    return layout.mode == "Pooled" and layout.max_shares > max_clients(gpu)


def within_client_limit(layout: Layout, gpu: Gpu, mode: BudgetMode) -> Layout:
    """Report mode publishes what earlier releases did."""
    if mode == "Report" or not is_too_large(layout, gpu):
        return layout
    most = max_clients(gpu)
    if not layout.cuts:
        return replace(layout, count=most)
    cuts = layout.cuts if layout.needs_counters else fixed_mix(layout.cuts, layout.memory_mib, most)
    return replace(layout, cuts=tuple(cuts), max_cuts=most)


def too_large(layout: Layout, gpu: Gpu, mode: BudgetMode) -> Problem:
    """It names the model, so that all GPUs of one have the same problem."""
    most = max_clients(gpu)
    outcome = "CUDA fails in the rest" if mode == "Report" else f"only {most} are published"
    return Problem(
        "PoolTooLarge",
        f"The config gives a pool on {gpu.product_name} {layout.max_shares} shares, but its MPS "
        f"server takes {most} processes, so {outcome}.",
        "Lower count or maxSharesPerGpu, raise size, or use mode Isolated.",
    )
