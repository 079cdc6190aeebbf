"""The claims that the plugin refuses or partly ignores, for `status` and `doctor`.

Their users have events. They are not among the node's problems, or a tenant's typo would raise the
operator's alert.
"""

import contextlib
import math
import time
from collections.abc import Collection, Iterator

from dra_driver.claims.reserve import DeviceBusy
from dra_driver.cluster.events import EventRecorder
from dra_driver.concurrency.signals import Signal
from dra_driver.errors import PluginError, as_plugin_error
from dra_driver.plan.allocation import ClaimRef
from dra_driver.plan.claim import DeviceMissing
from dra_driver.problems import Problem, Problems

# The kubelet tries a refused claim again within 90 s, for as long as a pod waits for it.
_REFUSAL_SECONDS = 300.0
_KUBELETS_REASON = "FailedPrepareDynamicResources"
_REASONS: dict[type, str] = {DeviceBusy: "DeviceBusy", DeviceMissing: "DeviceMissing"}


class ClaimProblems:
    def __init__(self, events: EventRecorder) -> None:
        self._events = events
        self.found = Problems()
        self.refusals: dict[str, tuple[ClaimRef, Problem]] = {}
        """By UID, with the reason that goes into the claim's status."""
        self.on_refusal = Signal()
        self._noted_at: dict[str, float] = {}

    def note(self, claim: ClaimRef, mistakes: list[Problem]) -> None:
        self._report(claim.uid, claim, mistakes)
        for mistake in mistakes:
            self._events.warn(claim, mistake.reason, mistake.message)

    @contextlib.contextmanager
    def noting_refusal(self, claim: ClaimRef) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            known = as_plugin_error(error) or PluginError(repr(error))
            refusal = Problem.of(_KUBELETS_REASON, known)
            self._report(_refusal_of(claim.uid), claim, [refusal])
            reason = _REASONS.get(type(known), "PrepareFailed")
            self.refusals[claim.uid] = claim, Problem.of(reason, known)
            self.on_refusal.send(claim.uid)
            raise
        self.refusals.pop(claim.uid, None)
        self.found.clear(_refusal_of(claim.uid))

    def forget(self, uid: str) -> None:
        self._noted_at.pop(uid, None)
        self.refusals.pop(uid, None)
        for source in (uid, _refusal_of(uid)):
            self.found.clear(source)

    def forget_abandoned(self, prepared: Collection[str]) -> None:
        """The kubelet may never call again, or call the other plugin pod."""
        for uid in set(self._noted_at).difference(prepared):
            if time.monotonic() - self._noted_at.get(uid, math.inf) > _REFUSAL_SECONDS:
                self.forget(uid)

    def _report(self, source: str, claim: ClaimRef, problems: list[Problem]) -> None:
        self._noted_at[claim.uid] = time.monotonic()
        named = (
            Problem(each.reason, f"Claim {claim}: {each.cause}", each.fix) for each in problems
        )
        self.found.report(source, named)


def _refusal_of(uid: str) -> str:
    return f"refusal of {uid}"
