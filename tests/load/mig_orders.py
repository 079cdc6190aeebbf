"""In how many arrival orders MIG claims all find a place on one GPU, by its published devices."""

from collections import Counter

from dra_driver.config import quantity
from tests.harness.waiting import eventually

# By NVML's ID: 1g, 1g with twice the memory, 2g, 3g and 4g. 7g shares with none, and +me is a 1g.
PROFILE_IDS = ("19", "15", "14", "9", "5")
TARGET = 390


class Offer:
    """One GPU's ResourceSlice. An order is a tuple of profile names."""

    def __init__(self, spec):
        self.spec = spec
        (counter_set,) = spec["sharedCounters"]
        self._total = amounts(counter_set)
        self._places = {}
        for device in spec["devices"]:
            if "-mig-" in device["name"] and device["name"].split("-")[-2] in PROFILE_IDS:
                places = self._places.setdefault(device["attributes"]["profile"]["string"], {})
                places[device["name"]] = amounts(*device["consumesCounters"])

    @classmethod
    def of(cls, rig):
        (resource_slice,) = eventually(lambda: rig.api.slices(rig.name))
        return cls(resource_slice["spec"])

    def by_name(self):
        """As NVIDIA's driver lists the same devices."""
        return Offer(self.spec | {"devices": sorted(self.spec["devices"], key=lambda d: d["name"])})

    def orders(self):
        """Every order of claims for which some placement exists, whatever first fit makes of it."""
        mixes = set(self._mixes(sorted(self._places), self._total))
        found, longest = [], [()]
        while longest:
            longer = ((*order, profile) for order in longest for profile in sorted(self._places))
            longest = [order for order in longer if tuple(sorted(order)) in mixes]
            found += longest
        return found

    def first_fit(self, order):
        """The devices that the claims get, up to the first claim that gets none."""
        left, names = self._total, []
        for profile in order:
            if not (fitting := self._fitting(profile, left)):
                break
            names.append(fitting[0])
            left = left - self._places[profile][fitting[0]]
        return names

    def places(self, order):
        return len(self.first_fit(order)) == len(order)

    def _fitting(self, profile, left):
        return [name for name, consumed in self._places[profile].items() if consumed <= left]

    def _mixes(self, profiles, left, last=""):
        """Each sorted tuple of profiles that fits, once for each set of devices."""
        yield ()
        for number, profile in enumerate(profiles):
            for name in self._fitting(profile, left):
                if number or name > last:
                    rest = left - self._places[profile][name]
                    yield from ((profile, *m) for m in self._mixes(profiles[number:], rest, name))


def amounts(holder):
    counters = holder["counters"].items()
    return Counter({name: int(quantity.parse(each["value"])) for name, each in counters})
