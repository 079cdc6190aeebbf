"""The fields of pods, nodes and disruption budgets that decide where a pod can run."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec


class Fields(msgspec.Struct, rename="camel", gc=False):
    """A large cluster has a million of these, none in a cycle. Unknown fields are dropped."""


class Owner(Fields):
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(Fields):
    name: str
    namespace: str = ""
    uid: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Owner] = []

    def __post_init__(self) -> None:
        # Others' annotations are most of an object's size.
        self.annotations = {
            key: value
            for key, value in self.annotations.items()
            if key.startswith(("dra-driver/", "resource.kubernetes.io/"))
        }


class Object(Fields):
    metadata: Metadata

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}".lstrip("/")

    @property
    def uid(self) -> str:
        return self.metadata.uid


class Condition(Fields):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Requirement(Fields):
    key: str
    operator: str
    values: list[str] = []

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In" | "NotIn":
                return (value in self.values) == (self.operator == "In")
            case "Exists" | "DoesNotExist":
                return (value is not None) == (self.operator == "Exists")
        try:
            difference = int(value or "") - int(self.values[0])
        except ValueError:
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0


class LabelSelector(Fields):
    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            each.matches(labels) for each in self.match_expressions
        )


class Taint(Fields):
    """Of a node or of a device."""

    key: str
    effect: str
    value: str = ""


class Toleration(Fields):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.effect in ("", taint.effect)
            and (self.operator == "Exists" or self.value == taint.value)
        )


def untolerated(taints: list[Taint], tolerations: list[Toleration]) -> list[Taint]:
    return [
        taint
        for taint in taints
        if taint.effect in ("NoSchedule", "NoExecute")
        and not any(each.tolerates(taint) for each in tolerations)
    ]


class NodeSpec(Fields):
    unschedulable: bool = False
    taints: list[Taint] = []


class NodeInfo(Fields):
    kubelet_version: str = ""


class NodeStatus(Fields):
    allocatable: dict[str, str] = {}
    node_info: NodeInfo = msgspec.field(default_factory=NodeInfo)


class Node(Object):
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)


class NodeSelectorTerm(Fields):
    match_expressions: list[Requirement] = []
    match_fields: list[Requirement] = []


class NodeSelector(Fields):
    node_selector_terms: list[NodeSelectorTerm] = []

    def matches(self, node: Node) -> bool:
        fields = {"metadata.name": node.metadata.name}
        return any(
            (term.match_expressions or term.match_fields)
            and all(each.matches(node.metadata.labels) for each in term.match_expressions)
            and all(each.matches(fields) for each in term.match_fields)
            for term in self.node_selector_terms
        )


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(Fields):
    required: NodeSelector | None = msgspec.field(default=None, name=_REQUIRED)


class PodAffinityTerm(Fields):
    label_selector: LabelSelector | None = None


class PodAffinity(Fields):
    required: list[PodAffinityTerm] = msgspec.field(default=[], name=_REQUIRED)


class Affinity(Fields):
    node_affinity: NodeAffinity = msgspec.field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = msgspec.field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = msgspec.field(default_factory=PodAffinity)


class SpreadConstraint(Fields):
    when_unsatisfiable: str


class Resources(Fields):
    requests: dict[str, str] = {}
    """The API server fills these in from the limits."""


class Port(Fields):
    host_port: int = 0


class Container(Fields):
    name: str
    resources: Resources = msgspec.field(default_factory=Resources)
    ports: list[Port] = []
    restart_policy: str = ""
    """Always for a sidecar."""


class Volume(Fields):
    persistent_volume_claim: dict[str, Any] | None = None
    ephemeral: dict[str, Any] | None = None
    empty_dir: dict[str, Any] | None = None


class PodClaim(Fields):
    name: str
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class PodSpec(Fields):
    containers: list[Container]
    init_containers: list[Container] = []
    resources: Resources = msgspec.field(default_factory=Resources)
    overhead: dict[str, str] = {}
    resource_claims: list[PodClaim] = []
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: list[Toleration] = []
    topology_spread_constraints: list[SpreadConstraint] = []
    volumes: list[Volume] = []
    restart_policy: str = "Always"
    scheduler_name: str = "default-scheduler"
    scheduling_gates: list[dict[str, str]] = []
    priority: int = 0
    preemption_policy: str = "PreemptLowerPriority"
    termination_grace_period_seconds: int = 30


class Waiting(Fields):
    reason: str = ""
    message: str = ""


class Terminated(Fields):
    exit_code: int = 0
    reason: str = ""


class ContainerState(Fields):
    running: dict[str, Any] | None = None
    waiting: Waiting | None = None
    terminated: Terminated | None = None


class ContainerStatus(Fields):
    state: ContainerState = msgspec.field(default_factory=ContainerState)
    name: str = ""
    restart_count: int = 0


class RequestMapping(Fields):
    container_name: str
    resource_name: str
    request_name: str


class ExtendedClaimStatus(Fields):
    resource_claim_name: str
    request_mappings: list[RequestMapping] = []


class PodStatus(Fields):
    phase: str = "Pending"
    nominated_node_name: str = ""
    conditions: list[Condition] = []
    start_time: datetime | None = None
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []
    resource_claim_statuses: list[PodClaim] = []
    extended_resource_claim_status: ExtendedClaimStatus | None = None
    message: str = ""


class Pod(Object):
    spec: PodSpec
    status: PodStatus = msgspec.field(default_factory=PodStatus)

    @property
    def claim_keys(self) -> list[str]:
        """Of its own claims and those that were made for it, as far as they have a name yet."""
        entries = self.spec.resource_claims + self.status.resource_claim_statuses
        names = [each.resource_claim_name for each in entries if each.resource_claim_name]
        if extended := self.status.extended_resource_claim_status:
            names.append(extended.resource_claim_name)
        return [f"{self.metadata.namespace}/{name}" for name in dict.fromkeys(names)]

    @property
    def has_finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_deleted(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def has_running_container(self) -> bool:
        statuses = self.status.init_container_statuses + self.status.container_statuses
        return any(each.state.running is not None for each in statuses)

    @property
    def is_recreated(self) -> bool:
        """Whether something makes another pod in its place. A static pod's owner is its node."""
        owners = self.metadata.owner_references
        return any(each.controller and each.kind != "Node" for each in owners)

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.status.conditions if each.type == kind), None)


class BudgetSpec(Fields):
    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class BudgetStatus(Fields):
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class DisruptionBudget(Object):
    spec: BudgetSpec
    status: BudgetStatus = msgspec.field(default_factory=BudgetStatus)

    def covers(self, pod: Pod) -> bool:
        return (
            self.metadata.namespace == pod.metadata.namespace
            and self.spec.selector is not None
            and self.spec.selector.matches(pod.metadata.labels)
        )
