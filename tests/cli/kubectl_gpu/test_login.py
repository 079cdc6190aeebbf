"""`kubectl gpu` must end up in the same cluster as kubectl, as the same user."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from dra_driver.cli.kubectl_gpu import login
from dra_driver.cli.kubectl_gpu.login import log_in
from hack import downloads
from tests.harness.kubectl_gpu import run

SOCKS = {"server": "https://cluster.invalid", "proxy-url": "socks5://127.0.0.1:1"}


@pytest.fixture
def config(api):
    return json.loads(api.server.kubeconfig.read_text())


def written(path, content):
    path.write_text(json.dumps(content))
    return str(path)


def test_a_list_of_files_is_merged_as_kubectl_does_it(config, tmp_path, monkeypatch):
    def choosing(name):
        context = {"cluster": "local", "user": "local", "namespace": name}
        chosen = {"contexts": [{"name": name, "context": context}], "current-context": name}
        return written(tmp_path / name, {"apiVersion": "v1", "kind": "Config"} | chosen)

    (tmp_path / "empty").touch()
    whole = written(tmp_path / "whole", config)
    files = [f"{tmp_path}/absent", f"{tmp_path}/empty", choosing("a"), choosing("b"), whole]
    monkeypatch.setenv("KUBECONFIG", ":".join(files))
    view = [downloads.program("kubectl"), "config", "view", "--minify", "-o=jsonpath={..namespace}"]

    api, namespace = log_in(None, None)

    assert namespace == subprocess.check_output(view, text=True, timeout=60) == "a"
    assert api.request("GET", "/api/v1/namespaces")["items"]
    assert log_in(None, "b")[1] == "b"
    assert log_in(whole, None)[1] == "default"


def test_a_user_who_acts_as_another_is_that_one(config, tmp_path):
    groups, extra = ["a", "b, c"], {"example.com/scope": ["x", "y"]}
    fields = {"as": "zoë", "as-uid": "7", "as-groups": groups, "as-user-extra": extra}
    config["users"][0]["user"] |= fields
    api, _ = log_in(written(tmp_path / "config", config), None)

    review = api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})

    assert review["status"]["userInfo"] == {
        "username": "zoë",
        "uid": "7",
        "groups": [*groups, "system:authenticated"],
        "extra": extra,
    }


def test_skipped_verification_is_quiet_and_a_full_disk_is_one_line(api, config, tmp_path):
    config["clusters"][0]["cluster"] = {"server": api.server.url, "insecure-skip-tls-verify": True}
    program = os.path.join(os.path.dirname(sys.executable), "kubectl-gpu")
    command = [program, "top", api.new_node(), "--kubeconfig", written(tmp_path / "config", config)]

    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, timeout=60, check=False)

    said = b"kubectl gpu: Cannot write the output: No space left on device.\n"
    assert (done.returncode, done.stderr) == (2, said)


def test_a_credential_plugin_is_run_and_its_failure_is_no_login(api, config, tmp_path, caplog):
    version = "client.authentication.k8s.io/v1"

    def with_plugin(*command):
        plugin = {"apiVersion": version, "command": command[0], "args": command[1:]}
        users = [{"name": "local", "user": {"exec": plugin}}]
        return run("top", "--kubeconfig", written(tmp_path / "config", config | {"users": users}))

    answer = {"apiVersion": version, "kind": "ExecCredential"}
    good = with_plugin("echo", json.dumps(answer | {"status": {"token": api.server.token}}))
    bad = with_plugin("sh", "-c", "echo session expired >&2; exit 1")

    assert (good.code, "may not" in good.out) == (0, False)
    assert (bad.code, bad.out) == (2, "")
    assert 'The credential plugin of the user "local" failed.' in bad.err
    assert "session expired" in caplog.text


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({}, ["--context=other"], "name other"),
        ({}, ["--kubeconfig=/absent"], 'There is no kubeconfig at "/absent"'),
        ({"current-context": ""}, [], "no current context"),
        ({"users": [{"name": "local", "user": {"token": "wrong"}}]}, [], "Unauthorized"),
        ({"users": [{"name": "local", "user": {"as": "a\nb"}}]}, [], "cannot act as"),
        ({"users": [{"name": "local", "user": {"as-groups": "a"}}]}, [], "as-groups"),
        ({"clusters": [{"name": "local", "cluster": SOCKS}]}, [], "SOCKS proxy is not supported"),
    ],
)
def test_a_bad_login_is_one_line_that_says_why(config, tmp_path, change, flags, message):
    outcome = run("--kubeconfig", written(tmp_path / "config", config | change), "top", *flags)

    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


def test_in_a_pod_the_service_account_is_used(api, monkeypatch, tmp_path, request):
    mounted = login._POD_NAMESPACE.parent
    mounted.mkdir(parents=True)  # The tests have a /run of their own.
    request.addfinalizer(lambda: shutil.rmtree(mounted))
    files = {"token": api.server.token, "ca.crt": api.server.ca_file.read_text(), "namespace": "a"}
    for name, text in files.items():
        (mounted / name).write_text(text)
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", api.server.url.rpartition(":")[2])

    client, namespace = log_in(None, None)

    assert (namespace, client.request("GET", "/api/v1/nodes")["kind"]) == ("a", "NodeList")


def test_kubectl_finds_the_plugin_and_it_runs_with_no_privilege(api):
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
    path = f"{os.path.dirname(sys.executable)}:{os.defpath}"

    output = subprocess.check_output(
        [*powerless, downloads.program("kubectl"), "gpu", "top", api.new_node()],
        env={"PATH": path, "KUBECONFIG": api.server.kubeconfig},
        text=True,
        timeout=60,
    )

    assert output == "No GPU was found.\n"
