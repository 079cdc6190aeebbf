"""`doctor` on a healthy node, and on nodes with each kind of fault."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from dra_driver.cli.doctor import command, neighbour_checks
from dra_driver.host.view import Host
from dra_driver.problems import Problem
from hack.downloads import program
from hack.downloads.programs import default_containerd
from tests.harness.configs import mps
from tests.harness.plugin import PROGRAM
from tests.harness.sharing import configure, node_config, register_with_device_plugin
from tests.harness.tools import environment, files_of, report, tool
from tests.harness.waiting import eventually

MANUAL = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()
DOCUMENTED_CHECKS = re.findall(r"^\| `(.*?)`", MANUAL.split("## doctor")[1].split("##")[0], re.M)


def doctor(rig, *flags, **options):
    """What is not ok or skipped, as "result: detail fix" by check, and then all checks."""
    code, diagnosis = report(rig, "doctor", *flags, **options)
    checks = {check["name"]: check for check in diagnosis["checks"]}
    notable = {n: c for n, c in checks.items() if c["result"] in ("failed", "warning")}
    assert all(check["fix"] and 'doctor" on' not in check["fix"] for check in notable.values())
    assert list(checks) == DOCUMENTED_CHECKS
    assert code == any(check["result"] == "failed" for check in checks.values())
    return {n: f"{c['result']}: {c['detail']} {c['fix']}" for n, c in notable.items()}, checks


@contextmanager
def running(*argv):
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
            assert process.poll() is None
        finally:
            process.kill()


def containerd(rig, cri_settings):
    config = rig.directory / "containerd.toml"
    config.write_text(
        f"""version = 2
        root = "{rig.directory}/containerd/root"
        state = "{rig.directory}/containerd/state"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        grpc.address = "{rig.directory}/containerd/socket"
        [plugins."io.containerd.grpc.v1.cri"]
        cni.conf_dir = "{rig.directory}/containerd/cni"
        {cri_settings}"""
    )
    return running(program("containerd"), "--config", config)


def test_a_healthy_node_passes_and_its_claims_and_gpus_are_left_alone(make_rig):
    rig = make_rig(gpus=3)
    configure(rig, node_config({"mode": "Excluded", "select": {"uuids": [rig.gpu("gpu-1").uuid]}}))
    register_with_device_plugin(rig, "gpu-1")
    rig.start()
    rig.prepared("gpu-0", mps(50))
    os.mkfifo(waiting := rig.directory / "kubelet.yaml")  # The kubelet gets no further than this.
    driver_state = rig.driver.state_file.stat().st_mtime_ns
    before = rig.leftovers()

    with (
        containerd(rig, f'enable_cdi = true\ncdi_spec_dirs = ["{rig.cdi}"]'),
        running(program("kubelet"), "--config", waiting),
    ):
        shown = tool(rig, "doctor")

    assert (shown.returncode, shown.stderr) == (0, "")
    assert shown.stdout.endswith(": 16 ok.\n")
    assert re.search(r"kubelet +ok +v1\.34\.3", shown.stdout)
    assert re.search(r"MPS claim +ok +gpu-2: .* server ready", shown.stdout)
    assert rig.driver.state_file.stat().st_mtime_ns == driver_state  # Any setting would write it.
    assert sorted(rig.leftovers()) == sorted(before)
    assert not list(rig.state.glob("doctor*"))

    rig.prepared("gpu-2")
    rig.set_faults(server_exit_reason="a server was started")
    problems, _ = doctor(rig)
    assert problems.keys() == {"MPS claim"}
    assert problems["MPS claim"].startswith("warning: The daemon works, but no server was tried")


def test_each_fault_of_the_node_is_named_with_its_fix(make_rig):
    rig = make_rig(gpus=1)
    configure(rig, node_config({"cont": 2}))
    register_with_device_plugin(rig, "gpu-0")
    rig.set_faults(server_exit_reason="no CUDA-capable device is detected")

    with containerd(rig, "enable_cdi = false"):
        problems, _ = doctor(rig)

    assert problems.keys() == {"config", "CDI", "device plugin", "MPS claim"}
    assert "Did you mean count?" in problems["config"]
    fix = "Set enable_cdi = true" if default_containerd() == "1" else "Remove enable_cdi = false"
    assert re.match(f"failed: CDI is off.*{fix}.*containerd.toml", problems["CDI"])
    assert re.match(r"failed: .*\(nvidia.com/gpu.shared\).*Excluded", problems["device plugin"])
    assert re.match("failed: .*no CUDA-capable device.*nvidia-smi", problems["MPS claim"])
    assert not rig.state.exists()


def test_a_containerd_without_a_config_file_is_judged_by_its_defaults(make_rig):
    rig = make_rig(gpus=1)

    with containerd(rig, ""):
        eventually((rig.directory / "containerd/socket").exists)
        (rig.directory / "containerd.toml").unlink()
        problems, _ = doctor(rig)

    by_default = "CDI is off" if default_containerd() == "1" else "from /etc/cdi, /var/run/cdi, not"
    assert by_default in problems["CDI"]


CRI_2 = "[plugins.'io.containerd.cri.v1.runtime']\ncdi_spec_dirs = ['/etc/cdi', '/var/run/cdi']\n"


@pytest.mark.root
@pytest.mark.parametrize(
    ("dump", "expected"),
    [
        (CRI_2 + "enable_cdi = true", "ok"),
        (CRI_2 + "enable_cdi = false", "failed: CDI is off.*Remove enable_cdi = false"),
        ("disabled_plugins = ['io.containerd.grpc.v1.cri']\n" + CRI_2, "skipped"),
        ("disabled_plugins = ['io.containerd.cri.v1.runtime']", "skipped"),
    ],
)
def test_what_containerd_2_dumps_is_understood(tmp_path, monkeypatch, dump, expected):
    """Excerpts of 2.1.9's output. DRA_CONTAINERD=2 gives the tests above a real one."""
    monkeypatch.setattr(neighbour_checks, "_run_again", lambda *_: f"version = 3\n{dump}")
    settings = SimpleNamespace(cdi_root=Path("/var/run/cdi"))
    stand_in = shutil.copy("/bin/sleep", tmp_path / "containerd")

    with running(stand_in, "60"):
        found = neighbour_checks.container_runtime(settings, Host(Path("/proc/self")))

    assert re.match(expected, f"{found.result}: {found.detail} {found.fix}")


def test_missing_parts_of_the_driver_fail_and_skip_what_builds_on_them(make_rig):
    rig = make_rig(gpus=1)
    rig.driver.program("nvidia-cuda-mps-server").unlink()
    rig.set_faults(driver_not_loaded=True)

    problems, checks = doctor(rig)
    assert problems.keys() == {"NVML", "MPS programs"}
    assert "--driver-search-path" in problems["MPS programs"]
    assert checks["MPS claim"]["result"] == "skipped"

    problems, _ = doctor(rig, f"--nvidia-driver-root={rig.directory}/elsewhere")
    assert problems.keys() == {"driver root"}
    assert "nvidiaDriverRoot" in problems["driver root"]


def test_an_unhealthy_gpu_is_a_warning_with_the_fix_for_its_fault(rig):
    rig.edit_gpu("gpu-1", recovery_action=1)

    check = doctor(rig)[1]["NVML"]

    assert (check["result"], check["detail"]) == ("warning", "The driver says gpu-1 needs a reset.")
    assert "dra-driver pause" in check["fix"]


# Another root than process 1's is what makes a container, to the plugin.
CONTAINER = """
    mkdir $0/root; mount -t tmpfs none $0/root; mount --make-unbindable $0/root
    for name in /*; do
        if [ -L $name ]; then cp -P $name $0/root
        elif [ -d $name ]; then mkdir $0/root$name; mount --rbind $name $0/root$name
        fi
    done
    exec chroot $0/root "$@"
"""
NO_CGROUPS = 'umount -R /sys/fs/cgroup; exec "$@"'


@pytest.mark.parametrize(
    ("wrapper", "check", "fix"),
    [
        (["setpriv", "--bounding-set=-sys_admin"], "privileges", "privileged: true"),
        (["unshare", "--pid", "--fork", "--mount-proc"], "host PID namespace", "hostPID: true"),
        (
            ["unshare", "--mount", "sh", "-ec", CONTAINER, "{}"],
            "mount propagation",
            "Bidirectional",
        ),
        (["unshare", "--mount", "sh", "-ec", NO_CGROUPS, "-"], "cgroups", "/sys/fs/cgroup"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pod_that_lacks_something_is_told_what(make_rig, wrapper, check, fix):
    rig = make_rig(gpus=1)
    rig.state.parent.mkdir()
    arguments = [str(rig.directory) if word == "{}" else word for word in wrapper[1:]]

    problems, _ = doctor(
        rig, wrapper=[shutil.which(wrapper[0]), *arguments], PATH=os.defpath + ":/usr/sbin"
    )

    assert problems.keys() == {check}
    assert fix in problems[check]


@pytest.mark.parametrize(("branch", "can_raise"), [("535", True), ("550", False)])
def test_nvidias_own_daemon_is_probed_for_what_tenants_can_do(make_rig, branch, can_raise):
    rig = make_rig(gpus=1, mps=branch)

    problems, checks = doctor(rig)

    assert list(problems) == (["MPS tenant limits"] if can_raise else [])
    assert checks["MPS tenant limits"]["result"] == ("warning" if can_raise else "ok")
    assert checks["MPS multi-user"]["detail"].startswith("not available")


def test_an_interrupted_doctor_leaves_nothing_and_a_killed_one_is_cleaned_up_after(make_rig):
    rig = make_rig(gpus=1)
    (rig.state / "claims").mkdir(parents=True)
    (rig.state / "lock").touch()
    before = files_of(rig.state)
    rig.set_faults(server_never_ready=True)

    for ending in ("kill", "terminate"):
        earlier = rig.cgroup_names()
        with subprocess.Popen([PROGRAM, "doctor"], env=environment(rig)) as process:
            eventually(
                lambda earlier=earlier: any(
                    len(rig.cgroup.child(name).pids()) > 1 for name in rig.cgroup_names() - earlier
                )
            )
            getattr(process, ending)()
            process.wait(30)
        assert bool(rig.leftovers()) == (ending == "kill")

    assert files_of(rig.state) == before


@pytest.mark.root
def test_a_kubelet_that_can_deadlock_fails_and_a_pods_namesake_is_never_run(tmp_path, monkeypatch):
    host, asked = Host.detect(), []
    kubelet = Path(shutil.copy("/bin/sleep", tmp_path / "kubelet"))
    monkeypatch.setattr(
        neighbour_checks, "_run_again", lambda p, *_: asked.append(p.pid) or "Kubernetes v1.34.1"
    )

    with running(kubelet, "60") as process:
        assert neighbour_checks.kubelet(Host(Path("/proc/self"))).result == "failed"
        # Seen from a host with another root, the process is in a container.
        monkeypatch.setattr(Host, "root", tmp_path)
        assert neighbour_checks.kubelet(host).result == "skipped"

    assert asked == [process.pid]


def test_a_command_in_a_fix_can_be_pasted():
    patch = f"kubectl patch node {'n' * 90} --patch='{{}}'"
    problem = Problem("StaleExtendedResource", "It is stale.", f"Once it is gone, run: {patch}")

    lines = command._as_text(command.Diagnosis("node", command._unmentioned([problem], [])))

    assert patch in map(str.strip, lines)
