"""The answers that `why` can give. Scripts rely on their names."""

from enum import auto
from typing import NamedTuple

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
