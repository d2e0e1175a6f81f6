import json

import pytest


@pytest.fixture
def imported(rlbus, tmp_path):
    """Import into a new folder, and return it with the summaries of its runs."""

    def imported(*args):
        folder = tmp_path / f"imported{len(list(tmp_path.glob('imported*')))}"
        rlbus("import", *args, "-o", folder)
        return folder, json.loads(rlbus("summary", folder, "--json").out)

    return imported
