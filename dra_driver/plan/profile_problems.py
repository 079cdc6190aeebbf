"""Where the operator's config does not do on this node what it says. Pure."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from dra_driver.config.node_config import NodeConfig, Profile, Selector
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan.layout import DISABLED, MEMORY, layout_for, unused_memory_warning
from dra_driver.problems import Problem


def profile_problems(
    config: NodeConfig, gpus: Collection[Gpu], labels: Mapping[str, str], consumable_shares: str
) -> Iterator[Problem]:
    chosen = {gpu.name: config.profile_for(gpu, labels) for gpu in gpus}
    for number, profile in enumerate(config.profiles):
        name = profile_name(number, profile)
        if its_gpus := [gpu for gpu in gpus if chosen[gpu.name] is profile]:
            yield from _misfits(name, profile, its_gpus, config, consumable_shares)
            yield from _without_effect(name, profile, consumable_shares)
        elif gpus and profile.select.node_labels.items() <= labels.items():
            yield from _unused(name, profile, gpus, chosen, labels)
    unsized = [
        gpu.name
        for gpu in gpus
        if gpu.memory_bytes is None
        and not (chosen[gpu.name].is_sliced or chosen[gpu.name].mode == "Excluded")
    ]
    if unsized and consumable_shares != DISABLED:
        yield Problem(
            "ConsumableSharesRefused",
            f"consumableShares={consumable_shares} is refused for {', '.join(unsized)}, for which "
            "NVML reports no memory size.",
            "Use a profile with mode TimeSliced and a count.",
        )


def without_counters(config: NodeConfig, profile: Profile) -> Problem:
    """For a profile that needs partitionable devices, on a cluster that has none."""
    outcomes = {
        "its GPUs are cut into a fixed mix of its sizes": profile.sizes,
        "pods whose limit is 2 or more slices stay Pending": profile.keep_together,
    }
    name = profile_name(config.profiles.index(profile), profile)
    return Problem(
        "PartitionableDevicesOff",
        f"The config's {name} needs partitionable devices, which the cluster lacks, so "
        f"{', and '.join(outcome for outcome, applies in outcomes.items() if applies)}.",
        "Switch on the feature gate DRAPartitionableDevices and restart the plugin, or use a "
        "count or a size, without keepTogether.",
    )


def profile_name(number: int, profile: Profile) -> str:
    return f"profiles[{number}]" + (f" ({profile.name})" if profile.name else "")


def _misfits(
    name: str, profile: Profile, gpus: list[Gpu], config: NodeConfig, consumable_shares: str
) -> Iterator[Problem]:
    """One problem for all GPUs of a model."""
    errors: dict[tuple[str, int | None], dict[str, PluginError]] = defaultdict(dict)
    warnings: dict[tuple[str, int | None], str | None] = {}
    for gpu in gpus:
        model = gpu.product_name, gpu.memory_bytes
        try:
            layout_for(gpu, profile, config, consumable_shares)
        except PluginError as error:
            errors[model][gpu.name] = error
        else:
            warnings.setdefault(model, unused_memory_warning(gpu, profile, config))
    for warning in filter(None, warnings.values()):
        yield Problem("ConfigWarning", f"With the config's {name}, {warning}")
    for by_gpu in errors.values():
        yield Problem(
            "ProfileDoesNotFit",
            f"The config's {name} does not fit, which leaves {', '.join(by_gpu)} unpublished "
            f"unless in use: {next(iter(by_gpu.values()))}",
        )


def _without_effect(name: str, profile: Profile, consumable_shares: str) -> Iterator[Problem]:
    given = {"mode: Pooled": profile.mode == "Pooled", "maxShare": profile.max_share}
    fields = [field for field, is_given in given.items() if is_given]
    if fields and not profile.is_sliced and consumable_shares != MEMORY:
        yield Problem(
            "ConfigIgnored",
            f"In the config's {name}, {' and '.join(fields)} can have no effect, as its GPUs are "
            "not divided.",
            "Add a count or a size, or set consumableShares=memory.",
        )


def _unused(
    name: str,
    profile: Profile,
    gpus: Collection[Gpu],
    chosen: Mapping[str, Profile],
    labels: Mapping[str, str],
) -> Iterator[Problem]:
    matching = [gpu for gpu in gpus if profile.select.matches(gpu, labels)]
    if not matching:
        indexes = defaultdict(set)
        for gpu in gpus:
            indexes[gpu.product_name].add(gpu.index)
        has = "; ".join(f"{product} at indexes {sorted(at)}" for product, at in indexes.items())
        cause = (
            f"the node has {has}. Correct its select, or add nodeLabels if it is for other nodes"
        )
    elif profile.is_sliced and all(gpu.mig for gpu in matching):
        cause = "it selects only MIG devices, which are not cut again. Select other GPUs"
    elif all(_is_exception(chosen[gpu.name].select, profile.select) for gpu in matching):
        return
    else:
        cause = "an earlier profile takes all that it selects. Move it up, or remove it"
    yield Problem("ProfileMatchesNoGPU", f"The config's {name} matches no GPU: {cause}.")


def _is_exception(earlier: Selector, later: Selector) -> bool:
    """Whether the earlier profile is plainly meant to win here, and the later one elsewhere."""
    has_more_labels = not earlier.node_labels.items() <= later.node_labels.items()
    is_fallback = later == Selector(node_labels=later.node_labels) and earlier != later
    return has_more_labels or is_fallback
