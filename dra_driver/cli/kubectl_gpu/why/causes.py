"""The answers that `why` can give. Scripts rely on their names."""

from collections.abc import Sequence
from enum import auto
from typing import NamedTuple

from dra_driver.config.strict import nearest
from dra_driver.errors import listed
from dra_driver.reasons import Word


class Why(Word):
    """docs/troubleshooting.md describes each."""

    Running = auto()
    Starting = auto()
    Finished = auto()
    Terminating = auto()

    PodNotCreated = auto()
    QuotaExceeded = auto()
    ClaimMissing = auto()
    TemplateMissing = auto()
    ClaimNotCreated = auto()

    NoSuchClass = auto()
    NoSuchResource = auto()
    FeatureGateOff = auto()
    NoGPUsPublished = auto()
    ClassHasNoDevices = auto()
    SelectorMatchesNothing = auto()
    SelectorFails = auto()
    NoSuchCapacity = auto()
    NoSuchAttribute = auto()
    TooLarge = auto()

    AllTaken = auto()
    Fragmented = auto()
    GPUCordoned = auto()
    GPUUnhealthy = auto()
    GPUTainted = auto()
    NodeRuledOut = auto()
    StaleExtendedResource = auto()
    Preempting = auto()
    NodeHeld = auto()
    FinishedPodHoldsGPU = auto()
    InitContainerHoldsGPU = auto()
    ClaimStuckDeleting = auto()

    SchedulerBypassed = auto()
    PluginNotRunning = auto()
    NodeAuthorizerLags = auto()
    DeviceBusy = auto()
    DeviceMissing = auto()
    PrepareFailed = auto()
    ContainerWaiting = auto()
    DeviceNotReady = auto()

    NotAboutGPUs = auto()
    Unknown = auto()


NOTHING_WRONG = Why.Running, Why.Starting, Why.Finished, Why.Terminating


class Cause(NamedTuple):
    """Both texts are whole sentences."""

    reason: Why
    what: str
    fix: str = ""

    def noting(self, *sentences: str) -> "Cause":
        return self._replace(what=" ".join(filter(None, (self.what, *sentences))))


def meant(name: str, known: Sequence[str]) -> str | None:
    """A resource's domain and name must each be near, or one would make up for the other."""

    def is_near(other: str) -> bool:
        parts = zip(name.split("/")[::-1], other.split("/")[::-1], strict=False)
        return all(nearest(given, [part]) for given, part in parts)

    return nearest(name, filter(is_near, known))


def instead(name: str, known: Sequence[str], if_none: str = "They have none.") -> str:
    if found := meant(name, known):
        return f"Did you mean {found}?"
    return f"Use one of {listed(known, 20)}." if known else if_none
