import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real recordings, which their licences keep out of the repository."""
    directory = os.environ.get("CPCORE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("real recordings are absent: set CPCORE_DATA to their directory")
    return Path(directory)
