import pytest

from e2e.harness.clusters import running_cluster
from hack.localcluster import Options

OPTIONS = Options(
    gpu_model="h100", gpus=1, helm_values=("featureGates.DynamicMIG=true", "migStrategy=mixed")
)


@pytest.fixture(scope="package")
def cluster():
    with running_cluster(OPTIONS) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _nothing_is_leaked(driver):
    """It is set up before the namespace, and so looks after its pods have gone."""
    yield
    assert (driver.gpu_instances(0), driver.gpus[0].mig_enabled) == ([], False)
