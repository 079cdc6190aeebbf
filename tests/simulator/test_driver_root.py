"""Driver roots, and the many views that programs get of them."""

import os
import re
import shlex
import shutil

import pytest

from hack.simulator import LAYOUTS, SimulatedDriver, build_driver_root


def uuids(output):
    return re.findall(r"GPU-[-0-9a-f]{36}", output)


def in_private_mounts(node, script):
    variables = node.environment | {"PATH": f"{node.environment['PATH']}:{os.environ['PATH']}"}
    return node.run(shutil.which("unshare"), "--mount", "sh", "-ec", script, **variables)


def in_container(node, minors, command, *, share_shm=True, capabilities=()):
    """With what CDI gives: read-only library files, some device nodes and perhaps /dev/shm."""
    libraries, devices = node.directory / "lib", node.directory / "dev"
    steps = [f"mkdir -p {libraries} {devices}", f"mount -t tmpfs tmpfs {devices}"]
    for library in node.driver.library_dir.glob(f"lib*.so.{node.driver.version}"):
        target = libraries / library.name.replace(node.driver.version, "1")
        steps += [f"touch {target}", f"mount --bind -o ro {library} {target}"]
    for name in ["ctl", *minors]:
        steps.append(f"cp -a {node.driver.root}/dev/nvidia{name} {devices}")
    for minor in capabilities:
        steps.append(f"install -D /dev/null {devices}/nvidia-caps/nvidia-cap{minor}")
    if share_shm:
        steps += [f"mkdir {devices}/shm", f"mount --bind /dev/shm {devices}/shm"]
    steps += [f"mount --rbind {devices} /dev", f"LD_LIBRARY_PATH={libraries} {shlex.join(command)}"]
    return in_private_mounts(node, "\n".join(steps))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_programs_find_the_state_through_a_directory_of_links(make_node, layout):
    node = make_node(layout=layout, gpus=2)
    driver = SimulatedDriver(node.driver.root)
    link = node.directory / "libnvidia-ml.so.1"
    link.symlink_to(driver.library_dir / f"libnvidia-ml.so.{driver.version}")
    result = node.run("nvidia-smi", "-L", LD_LIBRARY_PATH=node.directory)
    assert uuids(result.stdout) == [gpu.uuid for gpu in driver.gpus]


@pytest.mark.parametrize(("mps", "version"), [("535", "535."), ("550", "550.")])
def test_libraries_carry_the_version_of_nvidias_files(make_node, mps, version):
    node = make_node(mps=mps)
    files = [path for path in node.driver.library_dir.glob("lib*") if not path.is_symlink()]
    assert {path.name.partition(".so.")[2] for path in files} == {node.driver.version}
    assert f"Driver Version: {version}" in node.run("nvidia-smi").stdout


@pytest.mark.parametrize(
    "option", [{"profile": "a1"}, {"mps": "470"}, {"layout": "x"}, {"gpus": 33}]
)
def test_bad_option_is_refused_with_the_choices(tmp_path, option):
    with pytest.raises(ValueError, match="choose"):
        build_driver_root(tmp_path, **option)


@pytest.mark.root
class TestViews:
    def test_driver_container_is_a_system_of_its_own(self, make_node):
        node = make_node(layout="container", gpus=2)
        result = node.run(shutil.which("chroot"), node.driver.root, "/bin/nvidia-smi", "-L")
        assert uuids(result.stdout) == [gpu.uuid for gpu in node.driver.gpus]

    def test_state_is_found_below_another_mount_namespaces_root(self, node):
        hidden = node.directory / "hidden"
        hidden.mkdir()
        script = f"mount --bind {node.driver.root} {hidden}; echo mounted; read _"
        owner = node.start(
            shutil.which("unshare"), "--mount", "sh", "-ec", script, PATH=os.environ["PATH"]
        )
        assert owner.stdout.readline() == "mounted\n"
        libraries = hidden / node.driver.library_dir.relative_to(node.driver.root)
        result = node.run("nvidia-smi", "-L", LD_LIBRARY_PATH=f"/proc/{owner.pid}/root{libraries}")
        assert len(uuids(result.stdout)) == 3

    def test_read_only_root_needs_only_the_state_file_writable(self, node):
        root, state = node.driver.root, node.driver.state_file
        script = f"mount --bind {state} {state}; mount --rbind {root} {root}\n"
        script += f"mount -o remount,bind,ro {root}; test ! -w {root}; nvidia-smi -i 0 -c 3"
        assert in_private_mounts(node, script).returncode == 0
        assert node.driver.gpus[0].compute_mode == 3

    def test_container_sees_only_the_gpus_whose_nodes_it_has(self, node):
        for command in [["nvidia-smi", "-L"], [node.client_program, "info"]]:
            result = in_container(node, [2], command)
            assert uuids(result.stdout) == [node.driver.gpu_by_minor(2).uuid]
        assert "NO_DEVICE" in in_container(node, [], [node.client_program, "info"]).stderr

    def test_container_sees_the_created_mig_device_whose_capabilities_it_has(self, make_node):
        node = make_node(gpus=2, profile="h100")
        _, device = (node.driver.create_mig_device(1, "1g.10gb", start) for start in (0, 6))
        table = (node.driver.root / "proc/driver/nvidia-caps/mig-minors").read_text()
        minors = re.findall(rf"gpu1/gi{device.gpu_instance_id}/(?:ci0/)?access (\d+)", table)
        command = [node.client_program, "info"]
        assert device.uuid[4:] in in_container(node, [1], command, capabilities=minors).stdout
        assert "NO_DEVICE" in in_container(node, [1], command, capabilities=minors[:1]).stderr

    def test_container_uses_mps_only_with_the_servers_shm(self, node):
        node.start_daemon()
        node.control("set_default_device_pinned_mem_limit 1 1G")
        minors, command = [node.driver.gpus[1].minor], [node.client_program, "info"]
        assert "free_mib=1024\n" in in_container(node, minors, command).stdout
        assert "(805)" in in_container(node, minors, command, share_shm=False).stderr
