import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, so more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the token stores of tests out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKPLAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def same_weights():
    """A model that a test or a page of the manual makes does not depend on which tests ran before."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
