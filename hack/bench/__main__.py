"""Runs the benchmarks and prints their results. It needs root and a quiet machine."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from hack import downloads
from hack.bench import report
from hack.localcluster import Cluster, ClusterError, Options
from hack.localcluster.cluster import step
from hack.localcluster.processes import REPOSITORY

_PAGE = REPOSITORY / "docs/performance.md"
_ON_CLUSTER = {"real": "off", "simulated": "on"}  # NVIDIA's server cannot pass a preflight here.
_IN_PYTEST = {
    "scale": "tests/load/bench_node.py::test_384_claims",
    "budgets": "tests/load/bench_budgets.py",
    "mig": "tests/load/bench_mig.py",
    "soak": "tests/load/bench_node.py::test_5000_cycles",
    "top": "tests/load/bench_top.py",
    "burst": "e2e/bench_burst.py",
}
_PARTS = [*_ON_CLUSTER, *_IN_PYTEST]
_ROUNDS = 10


def on_cluster(mps: str, directory: Path) -> None:
    cluster = Cluster(f"bench-{os.getpid()}")
    try:
        cluster.up(Options(mps=mps))
        with step(f"Timing pods with {mps} MPS"):
            argv = ("-m", "hack.bench.on_node", cluster.log_dir / "audit.log", _ON_CLUSTER[mps])
            output = cluster.exec(sys.executable, *argv, timeout=1800).stdout
            (directory / f"{mps}.json").write_text(output)
    finally:
        cluster.down()


def in_pytest(part: str, directory: Path, rounds: int) -> None:
    environment = {
        "BENCH_RESULTS": str(directory),
        "BENCH_ROUNDS": str(rounds),
        "DRA_CLUSTER": f"bench-{os.getpid()}",
        "E2E_KEEP_CLUSTER": "0",
    }
    with step(f"Running the {part} benchmark"):
        pytest = [sys.executable, "-m", "pytest", "-q", _IN_PYTEST[part]]
        if subprocess.run(pytest, env=os.environ | environment, check=False).returncode != 0:
            sys.exit(f"bench: {part} failed, for the reason above")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="*",
        choices=_PARTS,
        default=_PARTS,
        help="run these, and take the rest from the last run",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        metavar="N",
        help="of the burst; the plugin is restarted in one and upgraded in another "
        f"(default: {_ROUNDS})",
    )
    parser.add_argument("--write-docs", action="store_true", help=f"update docs/{_PAGE.name}")
    arguments = parser.parse_args(argv)
    if arguments.rounds is None:
        arguments.rounds = _ROUNDS
    elif "burst" not in arguments.only:
        parser.error("--rounds is for the burst: add burst to --only")
    elif arguments.rounds < 2:
        parser.error("--rounds must be 2 or more: one has a restart, and another an upgrade")
    return arguments


def rewritten(page: str, sections: dict[str, str]) -> str:
    """Sections without new results stay as they are."""
    for name, text in sections.items():
        start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->"
        page = page[: page.index(start)] + start + text + page[page.index(end) :]
    return page


def main(arguments: argparse.Namespace) -> None:
    if arguments.only and os.geteuid() != 0:
        sys.exit("bench: the benchmarks need root, for namespaces, mounts and cgroups")
    os.chdir(REPOSITORY)
    directory = downloads.cache_dir() / "bench"
    directory.mkdir(exist_ok=True)
    for part in arguments.only:
        (directory / f"{part}.json").unlink(missing_ok=True)  # A failure leaves no earlier success.
        if part in _ON_CLUSTER:
            on_cluster(part, directory)
        else:
            in_pytest(part, directory, arguments.rounds)
    results = {file.stem: json.loads(file.read_text()) for file in directory.glob("*.json")}
    sections = report.sections(results)
    print(*sections.values(), sep="\n")
    if missing := [part for part in _PARTS if part not in results]:
        print(f"No results yet of: {', '.join(missing)}", file=sys.stderr)
    if arguments.write_docs:
        _PAGE.write_text(rewritten(_PAGE.read_text(), sections))
        if "calls" in sections:
            _PAGE.with_suffix(".svg").write_text(report.chart(results))


if __name__ == "__main__":
    try:
        main(parse(sys.argv[1:]))
    except ClusterError as error:
        sys.exit(f"bench: {error}")
