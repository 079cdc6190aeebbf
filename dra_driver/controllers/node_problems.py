"""The node's problems that only the API server knows of."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dra_driver.cluster.events import EventRecorder
from dra_driver.cluster.own_node import NodeFacts, OwnNode, kubelet_problem, parse_version
from dra_driver.cluster.pods import Pods
from dra_driver.errors import quoted
from dra_driver.plan.layout import WHOLE
from dra_driver.plan.profile_problems import profile_name
from dra_driver.problems import Problem, Problems
from dra_driver.state.published_layouts import PublishedLayouts
from dra_driver.status import device_plugin

# An API server that is starting refuses everybody for a while.
_GRACE_SECONDS = 20.0
# https://github.com/kubernetes/kubernetes/pull/133784
_FIRST_TO_IGNORE_ZERO = (1, 35)
_LABEL_SEARCH_SECONDS = 600.0


@dataclass
class ClusterProblems:
    _own_node: OwnNode
    _pods: Pods
    _events: EventRecorder
    _problems: Problems
    _layouts: PublishedLayouts
    _device_plugins: device_plugin.DevicePlugins
    _tolerated: set[str] = field(default_factory=set)
    _watched_at: float = field(default_factory=time.monotonic)
    _label_searches: dict[str, tuple[float, bool]] = field(default_factory=dict)

    def reconcile(self) -> None:
        problems = self._problems
        problems.report("watches", self._watches())
        problems.report("events", self._refused_events())
        for facts in self._own_node.by_uid.values():
            too_old = kubelet_problem(facts.kubelet_version)
            problems.report("Node object", filter(None, [too_old, *self._resources(facts)]))
            if self._pods.is_current:
                problems.report("taints", self._taints(facts))
            problems.report("node labels", self._labels(facts.labels))

    def _watches(self) -> Iterator[Problem]:
        if self._pods.is_current and self._own_node.is_current and self._own_node.by_uid:
            self._watched_at = time.monotonic()
        elif time.monotonic() - self._watched_at > _GRACE_SECONDS:
            yield Problem(
                "WatchFailed",
                f"The plugin cannot watch the Node {self._own_node.name} and its pods, so labels "
                "and pods go unnoticed.",
                "Check the API server, the plugin's RBAC and --node-name.",
            )

    def _refused_events(self) -> Iterator[Problem]:
        if (since := self._events.forbidden_since) and time.monotonic() - since > _GRACE_SECONDS:
            yield Problem(
                "EventsForbidden",
                "The plugin may not create events, so its warnings reach only its log.",
                "Give its ClusterRole the verb create on events.",
            )

    def _resources(self, facts: NodeFacts) -> Iterator[Problem]:
        profiles = self._layouts.config.profiles
        ours = {each.resource for p in profiles for each in p.by_size.values() if each.resource}
        amounts = {
            name: amount
            for name, amount in facts.extended_resources.items()
            if name in ours or name.startswith(device_plugin.GPU_RESOURCES)
        }
        advertised = [name for name, amount in amounts.items() if amount != "0"]
        if advertised and not self._are_excluded(advertised):
            yield device_plugin.conflict(advertised)
        # Only a name that a DeviceClass of ours has keeps a pod from anything.
        ours |= {"nvidia.com/gpu", *self._mig_resources()}
        stale = [name for name in amounts if name not in advertised and name in ours]
        if stale and parse_version(facts.kubelet_version) < _FIRST_TO_IGNORE_ZERO:
            gone = dict.fromkeys(stale)
            patch = json.dumps({"status": {"capacity": gone, "allocatable": gone}})
            yield Problem(
                "StaleExtendedResource",
                f"A device plugin left {', '.join(stale)} in the Node's status with the amount 0, "
                "so no pod that has it in its limits is scheduled here, even if a DeviceClass has "
                "that name.",
                "Once that plugin has been gone for 5 minutes, run: kubectl patch node "
                f"{self._own_node.name} --subresource=status --type=merge --patch='{patch}'",
            )

    def _mig_resources(self) -> Iterator[str]:
        """Those that migStrategy: mixed would serve here."""
        hardware = self._device_plugins.inventory.known()
        for gpu in hardware.mig.values() if hardware else ():
            for each in gpu.existing + gpu.possible if gpu.is_on or gpu.can_switch else ():
                yield f"nvidia.com/mig-{each.profile.replace('+', '.')}"

    def _are_excluded(self, resources: list[str]) -> bool:
        try:
            theirs = self._device_plugins.gpus_by_resource()
        except (OSError, ValueError):
            return False
        gpus = [gpu for name in resources for gpu in theirs.get(name, [None])]
        layouts = self._layouts.last_published(list(filter(None, gpus)))
        return all(gpu and layouts.get(gpu.name, WHOLE).kind == "excluded" for gpu in gpus)

    def _taints(self, facts: NodeFacts) -> Iterator[Problem]:
        """Admission can add the toleration for a limit of nvidia.com/gpu, but not for a claim."""
        for pod in self._pods.by_uid.values():
            self._tolerated.update(facts.gpu_taints.keys() & pod.tolerations)
            self._tolerated.update(facts.gpu_taints if "" in pod.tolerations else ())
        for key in sorted(facts.gpu_taints.keys() - self._tolerated):
            yield Problem(
                "NodeTainted",
                f"The node has the taint {key}:{facts.gpu_taints[key]}, and no pod with a claim "
                "has been seen to tolerate it.",
                f"Give such pods the toleration, or run: kubectl taint node {self._own_node.name} "
                f"{key}-",
            )

    def _labels(self, labels: Mapping[str, str]) -> Iterator[Problem]:
        """A profile for other nodes is no problem, unless there are none."""
        for number, profile in enumerate(self._layouts.config.profiles):
            wanted = profile.select.node_labels
            selector = ",".join(f"{key}={value}" for key, value in wanted.items())
            if not wanted.items() <= labels.items() and not self._some_node_has(selector):
                yield Problem(
                    "ProfileMatchesNoGPU",
                    f"The config's {profile_name(number, profile)} matches no GPU: no node has "
                    f"the labels {quoted(selector)}.",
                    "Correct its nodeLabels, or label a node.",
                )

    def _some_node_has(self, selector: str) -> bool:
        """Every node asks, so a yes is kept for good, and a no for some minutes."""
        next_search, is_found = self._label_searches.get(selector, (0.0, False))
        if not is_found and time.monotonic() >= next_search:
            is_found = self._own_node.cluster_has_node(selector)
            self._label_searches[selector] = time.monotonic() + _LABEL_SEARCH_SECONDS, is_found
        return is_found
