import gc
import os
import signal

import pytest

# Tests run side by side, where torch's threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _collect_garbage():
    """An EnvPool that is left for a forked child to collect aborts it, by joining threads that it does not have."""
    yield
    gc.collect()
