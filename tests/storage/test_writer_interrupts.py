"""Ctrl-C, an error, the garbage collector, a fork or a full disk, at any moment of a writer, with each codec."""

import errno
import gc
import itertools
import signal
import sys
import threading
import time
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from helpers.pictures import ACTIONS, numbers_in, picture
from helpers.systems import PROCESSES, interrupt_at, linux_only, unix_only

need("av")
from rollstore.storage import video  # noqa: E402

SPACE = spaces.Box(0, 255, picture(0).shape, np.uint8)
VIDEO = rs.Video("h264")
CODECS = [False, True, rs.Jpeg(), VIDEO]
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def add(writer, numbers, ends=()):
    for number in numbers:
        writer.add(picture(number), number, 1.0, picture(number + 1), number in ends, False)


def stored(path):
    """The number of each step, whose pictures are checked."""
    data = rs.Dataset(path)
    data.verify()
    assert np.array_equal(numbers_in(data["obs"]), data["action"] % 25)
    assert np.array_equal(numbers_in(data["next_obs"]), (data["action"] + 1) % 25)
    return data["action"].tolist()


def recording(path, compress, overwrite=False):
    """A writer with an ended episode and an open one."""
    if overwrite:
        rs.DatasetWriter(path, SPACE, ACTIONS).close()
    writer = rs.DatasetWriter(path, SPACE, ACTIONS, compress=compress, overwrite=overwrite)
    add(writer, range(4), ends=[1])
    return writer


def in_child(function, *arguments):
    """Run what would hang or change the process, if it went wrong."""
    child = PROCESSES.Process(target=function, args=arguments)
    child.start()
    child.join(60)
    child.kill()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("compress", "method"), [*itertools.product(CODECS, ["cut", "flush"]), (True, "close"), (VIDEO, "close")], ids=str
)
def test_ctrl_c_at_every_point_of_a_call(tmp_path, compress, method):
    for point in itertools.count():
        writer = recording(tmp_path / str(point), compress)
        was_interrupted = interrupt_at(point, getattr(writer, method))
        steps = 4 if writer.closed else 6
        add(writer, range(4, steps))
        writer.close()
        assert stored(writer.path) == list(range(steps))
        if not was_interrupted:
            break
    assert point > 1


def test_ctrl_c_at_every_point_of_the_encoders_thread(tmp_path, monkeypatch):
    """The caller is in `flush` meanwhile. Each point is a function's start."""
    encode, arrived = video.encode, []

    def interrupting(*arguments):
        points = itertools.count()

        def profile(frame, event, _):
            if event == "call" and frame.f_globals is vars(video) and next(points) == point:
                arrived.append(point)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(profile)
        try:
            return encode(*arguments)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(video, "encode", interrupting)
    with rs.DatasetWriter(tmp_path / "data", SPACE, ACTIONS, compress=VIDEO) as writer:
        for point in itertools.count():
            add(writer, [point])
            try:
                writer.flush()
                time.sleep(0.001)
            except KeyboardInterrupt:
                continue
            break
    assert arrived == list(range(point)) and point > 10
    assert stored(writer.path) == list(range(point + 1))


def test_ctrl_c_while_a_dataset_is_replaced_loses_no_step(tmp_path):
    for point in itertools.count(0, 7):
        writer = recording(tmp_path / str(point), True, overwrite=True)
        was_interrupted = interrupt_at(point, writer.close)
        writer.close()
        assert stored(writer.path) == list(range(4))
        if not was_interrupted:
            break


def _drop_with_ctrl_c(folder):
    sys.unraisablehook = lambda _: None  # Python reports an exception in a finalizer, and goes on.
    for point in range(12):  # From there on it is `close`.
        writers = [recording(folder / str(point), VIDEO)]
        assert interrupt_at(point, writers.clear)
        assert stored(folder / str(point)) == list(range(4))


@linux_only
def test_ctrl_c_as_the_finalizer_starts(tmp_path):
    in_child(_drop_with_ctrl_c, tmp_path)


class Owner:
    """It is in a cycle, so the garbage collector frees it."""

    def __init__(self, path, overwrite):
        self.writer, self.me = recording(path, VIDEO, overwrite), self


class FinishingOwner(Owner):
    def __del__(self):
        add(self.writer, range(4, 300))  # More than may wait for the encoder.
        self.writer.cut()
        self.writer.flush()
        self.writer.close()


def _collect_on_the_encoders_thread(path, make_owner, overwrite):
    encode, dropped, collected = video.encode, threading.Event(), threading.Event()

    def collecting(*arguments):
        dropped.wait()
        gc.collect()
        collected.set()
        return encode(*arguments)

    warnings.filterwarnings("ignore", ".* is unchanged")
    gc.disable()
    gc.freeze()  # The other tests' objects would take long to look through.
    video.encode = collecting
    make_owner(path, overwrite)
    dropped.set()
    collected.wait()


@linux_only
@pytest.mark.parametrize(
    ("owner", "overwrite", "name", "steps"),
    [(Owner, False, "data", 4), (Owner, True, "data.draft-*", 4), (FinishingOwner, False, "data", 300)],
)
def test_garbage_collection_on_the_encoders_thread(tmp_path, owner, overwrite, name, steps):
    in_child(_collect_on_the_encoders_thread, tmp_path / "data", owner, overwrite)
    (path,) = tmp_path.glob(name)
    assert stored(path) == list(range(steps))


def _add_on_the_encoders_thread_during_a_flush(path):
    encode = video.encode

    def adding(*arguments):
        video.encode = encode
        with pytest.raises(RuntimeError, match="a finalizer cannot wait"):
            add(writer, [9])
        return encode(*arguments)

    with rs.DatasetWriter(path, SPACE, ACTIONS, compress=VIDEO) as writer:
        add(writer, range(3))
        video.encode = adding
        writer.flush()
        assert video.encode is encode


@linux_only
def test_a_finalizer_does_not_wait_for_the_flush_that_waits_for_it(tmp_path):
    in_child(_add_on_the_encoders_thread_during_a_flush, tmp_path / "data")
    assert stored(tmp_path / "data") == [0, 1, 2]


def _record(path):
    recording(path, VIDEO).close()


@linux_only
def test_a_fork_waits_for_the_encoder_and_the_child_can_encode(tmp_path, monkeypatch):
    library, inside, encode = threading.Lock(), threading.Event(), video.encode

    def holding_a_lock(*arguments):
        with library:  # As FFmpeg does while it opens an encoder.
            inside.set()
            time.sleep(0.1)
            return encode(*arguments)

    monkeypatch.setattr(video, "encode", holding_a_lock)
    with recording(tmp_path / "parent", VIDEO) as writer:
        inside.wait()
        in_child(_record, tmp_path / "child")
        add(writer, [4])
    assert (stored(tmp_path / "parent"), stored(tmp_path / "child")) == (list(range(5)), list(range(4)))


def _use_the_parents(writer):
    for call in (lambda: add(writer, [9]), writer.flush):
        with pytest.raises(RuntimeError, match="belongs to the process"):
            call()
    writer.close()


@linux_only
@pytest.mark.parametrize("compress", CODECS, ids=repr)
def test_a_forked_child_leaves_its_parents_writer_alone(tmp_path, compress):
    with recording(tmp_path / "data", compress) as writer:
        in_child(_use_the_parents, writer)
        add(writer, [4])
    assert stored(writer.path) == list(range(5))


@pytest.mark.parametrize("ends", [[], [5], [4, 5, 6]])
def test_an_encoders_error_is_raised_while_it_lasts_and_loses_no_step(tmp_path, monkeypatch, ends):
    with recording(tmp_path / "data", VIDEO) as writer:
        writer.flush()
        with monkeypatch.context() as patch:
            may_fail = threading.Event()
            patch.setattr(video, "encode", lambda *arguments: may_fail.wait(60) / 0)
            add(writer, range(4, 8), ends)
            writer.cut()
            may_fail.set()
            for call in (writer.flush, lambda: add(writer, [99]), writer.flush):
                with pytest.raises(ZeroDivisionError):
                    call()
            assert stored(writer.path) == list(range(4))
        add(writer, range(8, 10))
    assert stored(writer.path) == list(range(10))
    assert len(rs.Dataset(writer.path).episodes["id"]) == 3 + len(ends)


def _fill_the_disk(path, compress):
    import resource

    writer = recording(path, compress)
    writer.flush()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    largest = max(file.stat().st_size for file in path.iterdir())
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest, resource.RLIM_INFINITY))
    noise = np.random.default_rng(0).integers(0, 255, (20, *SPACE.shape), np.uint8)
    for obs, next_obs in itertools.pairwise(noise):
        writer.add(obs, 0, 1.0, next_obs, False, False)

    def add_on():
        for number in range(100_000):
            add(writer, [number % 1000], ends=[number % 1000])

    for call in (writer.flush, add_on, writer.flush, lambda: add(writer, [0]), writer.close):
        with pytest.raises(OSError) as raised:
            call()
        assert raised.value.errno == errno.EFBIG


@unix_only
@pytest.mark.parametrize("compress", CODECS, ids=repr)
def test_every_call_after_a_full_disk_raises_its_error(tmp_path, compress):
    in_child(_fill_the_disk, tmp_path / "data", compress)
    assert stored(tmp_path / "data") == list(range(4))
