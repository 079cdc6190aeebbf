"""A cluster as plain values, for what decides without an API server."""

from datetime import UTC, datetime, timedelta

import msgspec

from dra_driver.cluster.resource_slices import arrange
from dra_driver.scheduling import pools, preemption
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import DisruptionBudget, Node, Pod
from dra_driver.scheduling.resources import DeviceClass, ResourceClaim, ResourceSlice

DRIVER = "gpu.nvidia.com"
NOW = datetime(2030, 1, 1, tzinfo=UTC)
ON_ONE_GPU = [{"matchAttribute": f"{DRIVER}/parentUUID"}]


def metadata(name, **fields):
    return {"name": name, "namespace": "team", "uid": name, "labels": {"app": name}, **fields}


class World:
    """Its dicts may be edited. A device is called `gpu-<GPU>-slice-1mi-<number>`."""

    def __init__(self):
        self.nodes, self.pods, self.claims, self.slices, self.budgets = {}, {}, {}, {}, []

    def node(self, name, gpus=1, slices=2, cpu="8", **spec):
        self.nodes[name] = {
            "metadata": {"name": name, "labels": {"name": name}},
            "spec": spec,
            "status": {"allocatable": {"cpu": cpu, "pods": "500"}},
        }
        devices = [
            {"name": device(gpu, n), "attributes": {"parentUUID": {"string": f"GPU-{gpu}"}}}
            for gpu in range(gpus)
            for n in range(slices)
        ]
        pool = {"driver": DRIVER, "pool": {"name": name}, "devices": devices}
        self.slices[name] = {"metadata": {"name": name}, "spec": pool}

    def offering(self, name, *offers, counters_apart=True):
        """A node with the devices of these offers."""
        self.node(name)
        spec, contents = self.slices.pop(name)["spec"], arrange(offers, counters_apart)
        pool = {"pool": {"name": name, "resourceSliceCount": len(contents)}, "devices": []}
        for number, content in enumerate(contents):
            key = f"{name}-{number}"
            self.slices[key] = {"metadata": {"name": key}, "spec": spec | pool | content}

    def running(self, name, node, *devices, priority=0, age=0, cpu="0", **spec):
        """`devices` are names, or pairs of a GPU and a slice. With none, the pod has no claim."""
        pod = self._pod(name, priority, cpu, len(devices), [], {"nodeName": node, **spec})
        pod["status"] |= {"phase": "Running", "startTime": NOW - timedelta(seconds=age)}
        if names := [each if isinstance(each, str) else device(*each) for each in devices]:
            results = [
                {"request": "gpu", "driver": DRIVER, "pool": node, "device": each} for each in names
            ]
            self.claims[name]["status"] = {
                "allocation": {"devices": {"results": results}},
                "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
            }
        return pod

    def pending(self, count=1, constraints=(), cpu="0", verdict="", **spec):
        pod = self._pod("urgent", 100, cpu, count, list(constraints), spec)
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        pod["status"]["conditions"] = [condition | {"message": verdict}]
        return pod

    def budget(self, allowed, *apps):
        selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": apps}]}
        budget = {
            "metadata": metadata(f"budget{len(self.budgets)}"),
            "spec": {"selector": selector},
            "status": {"disruptionsAllowed": allowed},
        }
        self.budgets.append(msgspec.convert(budget, DisruptionBudget))

    def cluster(self, rules=()):
        def by_key(objects, kind):
            return {each.key: each for each in msgspec.convert(list(objects), list[kind])}

        spec = {"extendedResourceName": "nvidia.com/slice"}
        return Cluster(
            by_key(self.nodes.values(), Node),
            list(by_key(self.pods.values(), Pod).values()),
            by_key(self.claims.values(), ResourceClaim),
            by_key([{"metadata": {"name": "slice"}, "spec": spec}], DeviceClass),
            pools.by_node(by_key(self.slices.values(), ResourceSlice).values(), rules),
        )

    def _pod(self, name, priority, cpu, count, constraints, spec):
        container = {"name": "main", "resources": {"requests": {"cpu": cpu}}}
        owner = {"kind": "ReplicaSet", "name": name, "uid": "owner", "controller": True}
        self.pods[name] = pod = {
            "metadata": metadata(name, ownerReferences=[owner]),
            "spec": {"containers": [container], "priority": priority, **spec},
            "status": {},
        }
        if count:
            pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
            request = {"name": "gpu", "exactly": {"deviceClassName": "slice", "count": count}}
            owners = [{"kind": "Pod", "name": name, "uid": name}]
            self.claims[name] = {
                "metadata": metadata(name, ownerReferences=owners),
                "spec": {"devices": {"requests": [request], "constraints": constraints}},
            }
        return pod


def victims(world, rules=(), spared=()):
    cluster = world.cluster(rules)
    urgent = cluster.pod_with("urgent")
    chosen = preemption.choose(urgent, cluster, world.budgets, NOW, lambda p: p.uid in spared)
    return chosen and {each.uid for each in chosen.victims}


def device(gpu, number):
    return f"gpu-{gpu}-slice-1mi-{number}"
