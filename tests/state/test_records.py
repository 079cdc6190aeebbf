"""The record format. A file in records/ is what some release wrote, and is never edited."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from dra_driver.cdi.files import SpecFiles
from dra_driver.plan.allocation import ClaimRef
from dra_driver.plan.layout import Layout
from dra_driver.plan.model import ClaimPlan, Device, MpsGroup, Partition, Record, Share
from dra_driver.state.records import VERSION, Records

GOLDEN = Path(__file__).with_name("records")
UID = "7c0e4a52-1b9d-4f36-8a71-5d2c9e0b3f64"
PLAN = ClaimPlan(
    ClaimRef("tenants", "inference", UID),
    (
        Device("gpu-0", "shared", f"{UID}-gpu-0", daemon=f"{UID}.0"),
        Device("gpu-1", "sliced", f"{UID}-gpu-1", time_slice="Long"),
        Device("gpu-2", "watched", f"{UID}-gpu-2_admin", admin=True),
    ),
    (MpsGroup(f"{UID}.0", 50, 10240, {"0": 2048}, multi_user=True),),
)
RECORD = Record(VERSION, PLAN, {"gpu-0": 2})
SLICE = "gpu-0-slice-2048mi-3"
SHARES = ClaimPlan(
    PLAN.claim,
    (
        Device(SLICE, "pooled", f"{UID}-{SLICE}_share", daemon="pool_gpu-0", share=Share(2048, 10)),
        Device(
            "gpu-1",
            "any",
            f"{UID}-gpu-1_share",
            daemon=f"{UID}.1",
            share=Share(4096),
            share_id="0b6f1c1e-52a4-4d0c-9c57-3e8f7a2d4b19",
        ),
        Device(
            "gpu-2",
            "counted",
            f"{UID}-gpu-2_share",
            share=Share(),
            share_id="e3d9a7c0-6b14-4f82-a5d3-91c0f4e8b276",
        ),
    ),
    (
        MpsGroup("pool_gpu-0", multi_user=True, pooled_request="pooled"),
        MpsGroup(f"{UID}.1", max_memory_mib=3072, max_thread_percentage=50, shm_mib=256),
    ),
    {
        "gpu-0": Layout("slices", "Pooled", 2048, 19, 10, 8192, multi_user=True, profile="gpu-2gb"),
        "gpu-1": Layout("consumable", "Isolated", 39424, 48, max_share_mib=39424),
        "gpu-2": Layout("consumable", "Counted", 40960),
    },
)
MIG = "gpu-0-mig-1g10gb-19-5"
ON_DEMAND = ClaimPlan(
    PLAN.claim,
    (Device(MIG, "gpu", f"{UID}-{MIG}", partition=Partition("gpu-0", "1g.10gb", 19, 5, 1)),),
)


@pytest.fixture
def records(tmp_path):
    for name in ("claims", "damaged"):
        (tmp_path / name).mkdir()
    return Records(tmp_path / "claims", tmp_path / "damaged", SpecFiles(tmp_path / "cdi"))


@pytest.fixture
def file(records):
    return records.directory / f"{UID}.json"


def golden(version=VERSION):
    return (GOLDEN / f"v{version}.json").read_text()


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_is_read(records, file, version):
    file.write_text(golden(version))

    assert records.read(UID) == RECORD


def test_the_present_version_is_written(records, file):
    records.write(RECORD)

    assert file.read_text() == golden()


def test_shares_and_pools_are_read_and_written(records, file):
    record = Record(VERSION, SHARES, {"gpu-0": 0, "gpu-1": 3})

    records.write(record)

    assert file.read_text() == golden("1-shares")
    assert records.read(UID) == record


def test_a_mig_device_on_demand_is_read_and_written(records, file):
    records.write(Record(VERSION, ON_DEMAND))

    assert file.read_text() == golden("1-mig")
    assert records.read(UID) == Record(VERSION, ON_DEMAND)


def test_unknown_fields_are_ignored_and_optional_ones_may_be_missing(records, file):
    content = json.loads(golden())
    plan = content["plan"]
    for part in (content, plan, plan["claim"], plan["devices"][0], plan["mpsGroups"][0]):
        part["fromALaterRelease"] = {"any": ["thing"]}
    del content["earlierComputeModes"]
    file.write_text(json.dumps(content))

    assert records.read(UID) == replace(RECORD, earlier_compute_modes={})


@pytest.mark.parametrize(
    "content",
    [
        golden().replace('"gpu-1"', '"../gpu-1"'),
        golden().replace('"Long"', '"Longer"'),
        golden().replace("mpsGroups", "mpsGrOups"),
        '{"deep":' + "[" * 100_000,
        "null",
    ],
    ids=["path", "interval", "daemon without group", "nesting", "null"],
)
def test_a_record_that_makes_no_sense_is_damaged(records, file, content):
    file.write_text(content)

    assert records.read(UID).is_damaged


def test_copies_of_damaged_records_are_bounded(records):
    for number in range(30):
        (records.directory / f"claim{number}.json").write_text(f"damage {number}")
        records.remove(f"claim{number}")

    kept = {copy.read_text() for copy in records.damaged_directory.iterdir()}
    assert kept == {f"damage {number}" for number in range(10, 30)}
