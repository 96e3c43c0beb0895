import compileall
from pathlib import Path

from hypothesis import HealthCheck, settings

import chunkfs

pytest_plugins = ["support.levels", "support.mounts", "support.servers"]

# The same examples on every run, and no deadline: a busy machine must not fail a test.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, as in many containers, each process that a test starts would compile it again."""
    compileall.compile_dir(Path(chunkfs.__file__).parent, quiet=2)
