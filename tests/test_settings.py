"""Flags and their environment variables."""

from pathlib import Path

import pytest

from dra_driver import settings
from dra_driver.cli.main import parser
from dra_driver.errors import PluginError


def read(*flags, **environment):
    return settings.read(parser().parse_args(["run", *flags]), environment)


@pytest.mark.parametrize(
    ("flag", "variable", "field", "value"),
    [
        ("--node-name", "NODE_NAME", "node_name", "node1.example"),
        ("--cdi-root", "CDI_ROOT", "cdi_root", Path("/var/run/cdi")),
        ("--nvidia-driver-root", "NVIDIA_DRIVER_ROOT", "nvidia_driver_root", Path("/opt/nvidia")),
        ("--host_driver-root", "HOST_DRIVER_ROOT", "nvidia_driver_root", Path("/opt/nvidia")),
        ("--container-driver-root", "DRIVER_ROOT_CTR_PATH", "container_driver_root", Path("/d")),
        ("--host-root", "HOST_ROOT", "host_root", Path("/host-root")),
        ("--nvidia-cdi-hook-path", "NVIDIA_CDI_HOOK_PATH", "nvidia_cdi_hook_path", Path("/h")),
        (
            "--kubelet-registrar-directory-path",
            "KUBELET_REGISTRAR_DIRECTORY_PATH",
            "kubelet_registrar_directory_path",
            Path("/k/registry"),
        ),
        (
            "--kubelet-plugins-directory-path",
            "KUBELET_PLUGINS_DIRECTORY_PATH",
            "kubelet_plugins_directory_path",
            Path("/k/plugins"),
        ),
        ("--healthcheck-port", "HEALTHCHECK_PORT", "healthcheck_port", 51516),
        ("--kubeconfig", "KUBECONFIG", "kubeconfig", "admin.conf"),
        ("--kube-api-qps", "KUBE_API_QPS", "kube_api_qps", 2.5),
        ("--kube-api-burst", "KUBE_API_BURST", "kube_api_burst", 20),
        ("-v", "LOG_VERBOSITY", "log_verbosity", 4),
        ("--logging-format", "LOGGING_FORMAT", "logging_format", "json"),
    ],
)
def test_nvidias_flags_and_variables_keep_their_meaning(flag, variable, field, value):
    assert getattr(read(flag, str(value)), field) == value
    assert getattr(read(**{variable: str(value)}), field) == value


def test_a_flag_beats_its_variable_and_empty_means_unset():
    assert read("--cdi-root=/flag", CDI_ROOT="/variable").cdi_root == Path("/flag")
    assert read("--cdi-root=", CDI_ROOT="/variable").cdi_root == Path("/variable")
    assert read(CDI_ROOT="", MPS_PREFLIGHT="") == read()


def test_switches_take_a_value_or_none():
    assert read().mps_preflight
    assert not read("--mps-preflight=false").mps_preflight
    assert read("--mps-preflight", MPS_PREFLIGHT="False").mps_preflight


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("NODE_NAME", "Node_1", "the name of a Kubernetes node"),
        ("CDI_ROOT", "cdi", "an absolute path"),
        ("HEALTHCHECK_PORT", "65536", "a port number"),
        ("KUBE_API_QPS", "-1", "a number"),
        ("MPS_PREFLIGHT", "yes", "true or false"),
        ("MPS_CGROUP_PARENT", "mps/../..", "a cgroup such as dra-mps"),
        ("DRIVER_SEARCH_PATH", "/lib:lib", "absolute paths separated by colons"),
        ("LOGGING_FORMAT", "yaml", "text or json"),
    ],
)
def test_a_bad_value_names_its_source_and_what_is_expected(variable, text, expected):
    with pytest.raises(PluginError) as refusal:
        read(**{variable: text})

    assert str(refusal.value).startswith(f'{variable} is "{text}", but must be {expected}')


def test_only_the_ignored_settings_that_were_given_are_reported():
    arguments = parser().parse_args(["run"])
    environment = {"IMAGE_NAME": "driver:1", "NAMESPACE": "", "NODE_NAME": "node1"}

    assert set(settings.ignored(arguments, environment)) == {"--image-name"}


@pytest.mark.parametrize(
    ("gates", "is_on", "ignored"),
    [
        ("", False, []),
        ("MPSSupport=true, DynamicMIG = True,", True, ["MPSSupport"]),
        ("DynamicMIG=false,Other=maybe", False, ["Other"]),
        ("DynamicMig=true", False, ["DynamicMig"]),
    ],
)
def test_one_feature_gate_has_an_effect_and_the_others_are_named(gates, is_on, ignored):
    chosen = read(FEATURE_GATES=gates)

    assert (chosen.dynamic_mig, chosen.ignored_gates) == (is_on, ignored)
    with pytest.raises(PluginError, match="DynamicMIG is =true or =false"):
        read(FEATURE_GATES=f"{gates},DynamicMIG=on")
