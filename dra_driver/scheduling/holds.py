"""A node that is held for one pod while others make room for it.

Without a hold, a victim's replacement could take the freed device first: the scheduler keeps no
device for a pod. The hold is a taint, which only that pod is made to tolerate, and an annotation
that names the victims. One write sets both before any eviction, so whichever controller comes next
goes on with the same victims. Tenants can write neither.
"""

from datetime import datetime

import msgspec

from dra_driver.scheduling.objects import Fields, Node, Pod, Taint, untolerated

KEY = "dra-driver/preemption"
"""Of the taint, whose value is the pod's UID, and of the annotation."""


class Hold(Fields):
    pod: str
    victims: list[str]
    """UIDs, as `pod` is."""
    until: datetime


def is_marked(node: Node) -> bool:
    return KEY in node.metadata.annotations or any(each.key == KEY for each in node.spec.taints)


def read(node: Node) -> Hold | None:
    """None unless the taint confirms it: a kubelet can annotate its node, but not taint it."""
    try:
        hold = msgspec.json.decode(node.metadata.annotations.get(KEY, ""), type=Hold)
    except msgspec.DecodeError:
        return None
    is_confirmed = any((each.key, each.value) == (KEY, hold.pod) for each in node.spec.taints)
    return hold if is_confirmed and hold.until.tzinfo else None


def gets_past(pod: Pod) -> bool:
    return not untolerated([Taint(KEY, "NoSchedule", "any pod")], pod.spec.tolerations)


def has_had_turn(pod: Pod) -> bool:
    """Its toleration stays, so nobody is evicted for the same pod again."""
    return any((each.key, each.value) == (KEY, pod.uid) for each in pod.spec.tolerations)
