"""The project as pip installs it, far from the checkout and with only what it declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from hack.distribution import build, versions
from hack.distribution.files import Release
from hack.downloads.wheels import wheelhouse
from tests.harness import plugin
from tests.harness.configs import mps
from tests.harness.tools import report

PROJECT = Path(__file__).parents[2]


def run(*argv, cwd="/"):
    isolated = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}
    return subprocess.check_output(argv, cwd=cwd, env=isolated, text=True, timeout=200)


def commit_working_tree(repository):
    git = ["git", "-c", "safe.directory=*", "-c", "user.name=test", "-c", "user.email=test@test"]
    for name in run(*git, "ls-files", "-zco", "--exclude-standard", cwd=PROJECT).split("\0"):
        if (PROJECT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, repository / name)
    for command in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Test"]):
        run(*git, *command, cwd=repository)


def test_the_git_url_and_the_wheel_each_give_a_working_plugin(make_rig, tmp_path, monkeypatch):
    source, venv = tmp_path / "source", tmp_path / "venv"
    commit_working_tree(source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv, "--quiet"]
    offline = ["--no-index", f"--find-links={wheelhouse()}"]
    run(*pip, "install", *offline, "--no-compile", f"git+file://{source}")
    if built := os.environ.get("DRA_DIST"):  # `make dist-test`
        release = Release.read(PROJECT / built)
    else:
        release = Release(tmp_path, versions.version(source), ())
        build.wheel(source, release)
    shutil.rmtree(source)
    monkeypatch.setattr(plugin, "PROGRAM", venv / "bin/dra-driver")
    rig = make_rig(gpus=2, plugin=plugin.Plugin)

    def serves_a_claim_and_runs_the_commands():
        assert str(plugin.PROGRAM) in psutil.Process(rig.start().process.pid).cmdline()
        claim = rig.prepared("gpu-0", mps(50, "10Gi"))
        assert rig.container(claim).limits() == ["50.0", "10G"]
        code, diagnosis = report(rig, "doctor", program=plugin.PROGRAM)
        assert (code, diagnosis["checks"][-1]["result"]) == (0, "ok")
        assert run(plugin.PROGRAM, "--version").strip() == release.version
        run(plugin.PROGRAM, "validate", PROJECT / "deployments/examples/mps.yaml")
        top = run(venv / "bin/kubectl-gpu", "top", "--kubeconfig", rig.api.server.kubeconfig)
        assert rig.name in top.split()
        _, status = report(rig, "status", program=plugin.PROGRAM)
        assert [each["uid"] for each in status["claims"]] == [claim.uid]
        rig.plugin.unprepare(claim)
        for command in ("pause", "resume"):
            assert report(rig, command, program=plugin.PROGRAM)[0] == 0
        rig.plugin.kill()
        assert report(rig, "cleanup", "--dry-run", program=plugin.PROGRAM)[0] == 0

    serves_a_claim_and_runs_the_commands()
    run(*pip, "install", *offline, "--no-deps", "--force-reinstall", release.wheel)
    serves_a_claim_and_runs_the_commands()
