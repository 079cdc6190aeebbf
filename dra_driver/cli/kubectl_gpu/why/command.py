"""`kubectl gpu why POD`: one paragraph on what holds a pod up, and what to change."""

import argparse

import msgspec

from dra_driver.cli import output
from dra_driver.cli.kubectl_gpu.why import workloads
from dra_driver.cli.kubectl_gpu.why.causes import NOTHING_WRONG, Cause, Why
from dra_driver.cli.kubectl_gpu.why.explain import explain
from dra_driver.cli.kubectl_gpu.why.facts import Source
from dra_driver.cli.kubectl_gpu.why.reading import Reader
from dra_driver.cluster.api import CORE, Api
from dra_driver.errors import PluginError, listed, quoted
from dra_driver.scheduling.objects import Pod

_APPS = "/apis/apps/v1"
# Each kind's API group and kubectl's short name for it.
_KINDS = {
    "pod": (CORE, "po"),
    "deployment": (_APPS, "deploy"),
    "statefulset": (_APPS, "sts"),
    "daemonset": (_APPS, "ds"),
    "replicaset": (_APPS, "rs"),
    "job": ("/apis/batch/v1", "job"),
}


class Answer(output.Report, frozen=True):
    namespace: str
    pod: str | None
    """None if the workload lacks a pod."""
    node: str | None
    reason: Why
    message: str
    unread: list[Source]


def main(api: Api, namespace: str, arguments: argparse.Namespace) -> int:
    reader = Reader(api, namespace)
    kind, name = _parse(arguments.pod)
    if (found := reader.get(_KINDS[kind][0], f"{kind}s", name)) is None:
        raise PluginError(
            f"There is no {kind} {quoted(name)} in the namespace {quoted(namespace)}.",
            "Check the name and --namespace. For a workload, write deployment/NAME or job/NAME.",
        )
    subject: Pod | Cause
    if kind == "pod":
        subject = msgspec.convert(found, Pod)
    else:
        workload = msgspec.convert(found, workloads.Workload)
        pods = reader.pods(workload.label_selector)
        subject = workloads.most_telling(workload, pods, reader.events(workload))
    pod, cause = (
        (subject, explain(reader.facts(subject))) if isinstance(subject, Pod) else (None, subject)
    )
    unread = [each for each in Source if each in reader.unread]
    lacking = f"You may not read {listed(unread, 2)}, so there may be more to it." if unread else ""
    answer = Answer(
        namespace,
        pod.metadata.name if pod else None,
        (pod.spec.node_name or None) if pod else None,
        cause.reason,
        " ".join(filter(None, (cause.what, cause.fix, lacking))),
        unread,
    )
    title = f"pod/{answer.pod}" if pod else f"{kind}/{name}"
    # On one line, so that a command in it can be copied.
    output.show(answer, arguments.output, lambda it: [f"{title}: {it.reason}. {it.message}"])
    return output.FINE if cause.reason in NOTHING_WRONG else output.PROBLEM_FOUND


def _parse(argument: str) -> tuple[str, str]:
    given, _, name = argument.rpartition("/")
    spelling = given.lower().partition(".")[0] or "pod"  # `kubectl get` prints job.batch/NAME.
    for kind, (_, short) in _KINDS.items():
        if spelling in (kind, f"{kind}s", short) and name.strip("."):
            return kind, name
    raise PluginError(
        f"{quoted(argument)} names no pod or workload.",
        f"Write NAME for a pod, or KIND/NAME with one of: {', '.join(_KINDS)}.",
    )
