"""Runs the checks in order, each only if those that it builds on have passed."""

import argparse
import contextlib
import signal
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import psutil

from dra_driver.cli import offline
from dra_driver.cli.doctor import (
    budget_checks,
    driver_checks,
    findings,
    host_checks,
    neighbour_checks,
)
from dra_driver.cli.doctor.findings import Finding
from dra_driver.cli.doctor.scratch import scratch_parts
from dra_driver.cli.doctor.trial import Trial
from dra_driver.cli.output import FINE, PROBLEM_FOUND, Report, show
from dra_driver.errors import PluginError, as_plugin_error
from dra_driver.host.view import Host
from dra_driver.problems import Problem
from dra_driver.settings import Settings

_WIDTH = 100
_FIX_DRIVER = "Make nvidia-smi work on the node: look for NVRM and Xid lines in dmesg."
_FIX_PROBLEM = "Look the name up in docs/reference/events.md."
_FIX_POD = "Run it as root in a privileged pod, with hostPID and the chart's volumes."
_FIX_MPS = 'Run "dra-driver doctor -v 5" for the daemon\'s log, and reinstall the NVIDIA driver.'


class Check(Report, frozen=True):
    name: str
    result: str
    detail: str
    fix: str | None


class Diagnosis(Report, frozen=True):
    node: str
    checks: list[Check]


def main(arguments: argparse.Namespace) -> int:
    settings, config_error = offline.read_settings(arguments)
    # As when `kubectl exec` is cut off. The throwaway claim has to go even then.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        checks = _examine(settings, config_error, stack)
    show(Diagnosis(settings.node_name, checks), arguments.output, _as_text)
    return PROBLEM_FOUND if any(check.result == "failed" for check in checks) else FINE


def _examine(
    settings: Settings, config_error: str | None, stack: contextlib.ExitStack
) -> list[Check]:
    done: dict[str, Check] = {}

    def check(name: str, look: Callable[[], Finding], fix: str, *needs: str) -> None:
        unmet = [need for need in needs if done[need].result in ("failed", "skipped")]
        try:
            found = findings.skipped(f'Until "{unmet[0]}" passes.') if unmet else look()
        except (PluginError, OSError, ValueError, psutil.Error) as error:
            known = as_plugin_error(error) or PluginError(str(error))
            found = findings.failed(known.cause, known.fix or fix)
        done[name] = Check(name, found.result, found.detail, found.fix)

    parts = cache(lambda: offline.open_parts(settings))
    scratch = cache(lambda: stack.enter_context(scratch_parts(settings)))
    trial = cache(lambda: Trial(parts(), scratch().settings))
    pids = "host PID namespace"
    on_host = ("privileges", pids)

    check("config", lambda: _config(settings, config_error), "")
    check("privileges", host_checks.privileges, _FIX_POD)
    check(pids, host_checks.pid_namespace, _FIX_POD)
    check(
        "mount propagation",
        lambda: host_checks.propagation(settings, scratch()),
        _FIX_POD,
        *on_host,
    )
    check(
        "cgroups",
        lambda: host_checks.cgroups(settings),
        "Mount the host's /sys/fs/cgroup writable, or choose another --mps-cgroup-parent.",
        *on_host,
    )
    check("driver root", lambda: driver_checks.driver_root(parts().inventory), _FIX_DRIVER, pids)
    check(
        "NVML",
        lambda: driver_checks.nvml(parts().inventory, parts().health, parts().dynamic_mig),
        _FIX_DRIVER,
        "driver root",
    )
    check(
        "MIG",
        lambda: driver_checks.mig(parts().inventory, parts().dynamic_mig),
        _FIX_DRIVER,
        "NVML",
    )
    check(
        "MPS programs",
        lambda: driver_checks.mps_programs(parts().inventory),
        _FIX_MPS,
        "driver root",
    )
    check(
        "CDI",
        lambda: neighbour_checks.container_runtime(settings, Host.detect()),
        'Correct containerd\'s config, until "containerd config dump" works.',
        *on_host,
    )
    check(
        "kubelet",
        lambda: neighbour_checks.kubelet(Host.detect()),
        'See that "kubectl get nodes" shows 1.34.2 or later.',
        *on_host,
    )
    check(
        "device plugin",
        lambda: neighbour_checks.device_plugins(parts()),
        'See that "kubectl describe node" shows no allocatable nvidia.com resource.',
        *on_host,
    )
    for_mps = ("mount propagation", "cgroups", "NVML", "MPS programs")
    check("MPS claim", lambda: trial().whole_claim(), _FIX_MPS, *for_mps)
    check("MPS multi-user", lambda: trial().multi_user(), _FIX_MPS, "MPS claim")
    check("MPS tenant limits", lambda: trial().tenant_limits(), _FIX_MPS, "MPS claim")
    check("budgets", lambda: budget_checks.enforcement(parts()), _FIX_DRIVER, "NVML", *on_host)
    checks = list(done.values())
    if all(done[name].result == "ok" for name in on_host):
        checks += _unmentioned(offline.node_problems(parts()), checks)
    return checks


def _unmentioned(problems: list[Problem], checks: list[Check]) -> list[Check]:
    """A row for each of the node's problems, named by its reason, unless a check has said it."""
    said = {check.detail for check in checks}
    rows = (Check(p.reason, "warning", p.cause, p.fix or _FIX_PROBLEM) for p in problems)
    return [row for row in rows if row.detail not in said]


def _config(settings: Settings, error: str | None) -> Finding:
    if error:
        return findings.failed(error, 'Correct it. "dra-driver validate" lists all its errors.')
    return findings.ok(str(settings.config_file or "no config file"))


def _as_text(diagnosis: Diagnosis) -> Iterator[str]:
    width = max(len(check.name) for check in diagnosis.checks)
    yield f"{'CHECK':{width}}  RESULT   DETAIL"
    for check in diagnosis.checks:
        result = check.result.upper() if check.fix else check.result
        start = f"{check.name:{width}}  {result:7}  "
        indent = " " * len(start)
        yield from _wrap(check.detail, start, indent)
        if check.fix:
            advice, lead, command = check.fix.partition("run: ")
            yield from _wrap(f"Fix: {advice}{lead}", indent, indent)
            if command:  # On one line, to be pasted.
                yield f"{indent}{command}"
    counts = Counter(check.result for check in diagnosis.checks)
    yield ""
    yield f"Node {diagnosis.node}: {', '.join(f'{n} {result}' for result, n in counts.items())}."


def _wrap(text: str, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
