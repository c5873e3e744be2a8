import os

import pytest

os.environ["WANDB_MODE"] = "disabled"


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    """OmniSafe and DI-engine write logs into the working directory."""
    monkeypatch.chdir(tmp_path)
