"""From the facts to the cause, by how far the pod has come."""

from dra_driver.cli.kubectl_gpu.why import gates, on_node, unscheduled
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import Facts

# A claim that has lost a field asks for more than was meant.
_FROM_ASKING_MORE = Why.Running, Why.AllTaken, Why.Fragmented


def explain(facts: Facts) -> Cause:
    pod = facts.pod
    if pod.is_deleted or pod.has_finished:
        return on_node.ending(facts)
    cause = on_node.explain(facts) if pod.spec.node_name else unscheduled.explain(facts)
    if (dropped := gates.dropped_field(facts.manifests)) is None:
        return cause.noting("Nothing holds it up.") if cause.reason == Why.Running else cause
    if cause.reason in _FROM_ASKING_MORE:
        return dropped.noting(cause.what)
    return cause.noting(dropped.what)
