import errno

import pytest

from rollstore import system


class Refusing:
    def __init__(self, number):
        self.number, self.calls = number, 0

    def setsockopt(self, *arguments):
        self.calls += 1
        raise OSError(self.number, "refused")


def test_macos_may_refuse_a_time_limit_once_a_worker_has_closed_its_end():
    end = Refusing(errno.EINVAL)
    system.limit_waits(end, 1)
    assert end.calls == 1
    with pytest.raises(OSError, match="refused"):
        system.limit_waits(Refusing(errno.EBADF), 1)
