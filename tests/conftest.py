import gc
import os
import signal
from pathlib import Path

import pytest

# Tests run side by side, where torch's threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The interpreters that tests start import `helpers` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _collect_garbage():
    """An EnvPool that is left for a forked child to collect aborts it, by joining threads that it does not have."""
    yield
    gc.collect()
