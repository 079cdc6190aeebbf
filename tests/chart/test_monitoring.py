"""The scrape, the alert rules and the dashboard."""

import json
import re
import socket
from pathlib import Path

import urllib3
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.chart import CHART, container, environment, only, render, succeed
from tests.harness.sharing import configure, mps_options
from tests.harness.waiting import eventually

RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
ALERTS = [rule for group in RULES["groups"] for rule in group["rules"]]
ALERT_TESTS = Path(__file__).with_name("alert-tests.yaml")
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


def test_a_scrape_finds_its_way_to_the_plugins_port_and_path():
    args = (
        "--set=monitoring.serviceMonitor.enabled=true,kubeletPlugin.networkPolicy.enabled=true",
        "--set=kubeletPlugin.metrics.gpuHttpEndpoint=[::]:9400,kubeletPlugin.metrics.metricsPath=/m",
        "--set=selectorLabelsOverride.app=old",
    )
    objects, env = render(*args), environment(*args)
    monitor, service = only("ServiceMonitor", objects)["spec"], only("Service", objects)
    pod_labels = only("DaemonSet", objects)["spec"]["template"]["metadata"]["labels"]
    (endpoint,), (service_port,) = monitor["endpoints"], service["spec"]["ports"]

    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod_labels.items()
    assert endpoint["port"] == service_port["name"]
    assert container(*args)["ports"] == [
        {"name": service_port["targetPort"], "containerPort": 9400}
    ]
    assert (env["HTTP_ENDPOINT"], env["METRICS_PATH"]) == ("[::]:9400", endpoint["path"])
    assert only("NetworkPolicy", objects)["spec"]["ingress"] == [
        {"ports": [{"protocol": "TCP", "port": 9400}]}
    ]


def test_with_metrics_off_no_port_is_open():
    off = "--set=kubeletPlugin.metrics.enabled=false,kubeletPlugin.networkPolicy.enabled=true"
    assert "HTTP_ENDPOINT" not in environment(off)
    assert "ports" not in container(off)
    assert "ingress" not in only("NetworkPolicy", render(off))["spec"]


def test_rules_and_dashboard_are_installed_as_they_are_with_the_users_labels():
    objects = render(
        "--set=monitoring.alerts.enabled=true,monitoring.alerts.labels.release=prometheus",
        "--set=monitoring.dashboard.enabled=true",
    )
    rule, config_map = only("PrometheusRule", objects), only("ConfigMap", objects)
    assert rule["spec"] == RULES
    assert rule["metadata"]["labels"]["release"] == "prometheus"
    assert json.loads(config_map["data"]["dra-driver.json"]) == DASHBOARD
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_every_alert_fires_on_lasting_trouble_and_not_on_a_blip():
    succeed("promtool", "test", "rules", ALERT_TESTS)
    assert {each["alert"] for each in ALERTS} == set(
        re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text())
    )


def test_dashboard_queries_are_valid_promql(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    succeed("promtool", "check", "rules", tmp_path / "rules.json")


def test_alerts_and_dashboard_use_only_metrics_and_labels_that_the_plugin_serves(make_rig):
    variables = [
        each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"
    ]
    queries = " ".join([each["expr"] for each in (*ALERTS, *TARGETS)] + variables)
    # Without strings and durations, every word but a function's or a keyword is a name.
    words = re.findall(r"\b[a-z_]+\b(?! ?\()", re.sub(r'"[^"]*"|\[[^]]*]', "", queries))
    shown = re.findall(r"{{ ?(?:\$labels\.)?(\w+)", json.dumps([ALERTS, TARGETS]))
    used = {*words, *shown} - {"sum", "min", "max"} - {"up", "job"}  # Prometheus adds the last two.
    assert "nvidia_dra_gpu_healthy" in used

    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    rig = make_rig()
    configure(rig, {"flags": {"failOnInitError": True}})  # Ignored: the node has a problem.
    rig.start(f"--http-endpoint={address}", "--budgets-mode=Enforce")
    rig.prepared("gpu-0", mps_options(maxMemory="4Gi"))

    def all_are_served():
        text = urllib3.request("GET", f"http://{address}/metrics", timeout=10).data.decode()
        served = set()
        for family in text_string_to_metric_families(text):
            served |= {family.name} if family.type == "gauge" else set()
            served |= {name for each in family.samples for name in (each.name, *each.labels)}
        assert used - served == set()
        return True

    eventually(all_are_served)
