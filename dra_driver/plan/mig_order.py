"""The order of a GPU's MIG devices. The scheduler takes the first that fits. Pure."""

from collections.abc import Collection

from dra_driver.gpus.gpu import MigInstance


def in_order(partitions: Collection[MigInstance]) -> list[MigInstance]:
    """Small profiles first, so that a request for any MIG device gets the least.

    Each profile fills the GPU from its end, as the largest ones fit only at its start. But on a GPU
    of eight memory slices, a single one at 6 leaves slice 7 of no use, so that place comes last.
    """
    singles = {each.placement.start for each in partitions if each.placement.size == 1}
    slices = {number for each in partitions for number in each.placement.slices}

    def rank(each: MigInstance) -> tuple[object, ...]:
        _, start, size = each.placement
        strands_next = size == 1 and start + 1 in slices - singles
        is_variant = not each.profile.endswith("gb")  # Such as +me.
        threads = each.capacities["multiprocessors"]
        return size, is_variant, threads, each.profile, strands_next, -start

    return sorted(partitions, key=rank)
