"""Runs a command in a network namespace that has only loopback: `python isolation.py COMMAND...`.

Ray listens on every interface and looks for cloud services, so the tests never start it anywhere else.
"""

import os
import shutil
import socket
import struct
import subprocess
import sys

if sys.platform == "linux":
    import fcntl

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1


def isolated(*command):
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    return [*unshare, sys.executable, os.path.abspath(__file__), "--inside", *command]


def obstacle():
    """Why no such namespace can be made here, or None."""
    if shutil.which("unshare") is None:
        return "there is no unshare command"
    trial = subprocess.run(isolated("true"), capture_output=True, text=True)
    return f"unshare failed: {trial.stderr.strip()}" if trial.returncode else None


def require_isolation():
    """A new namespace may list tunnel devices, but none that is up."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            flags = struct.unpack_from("16xH", fcntl.ioctl(probe, SIOCGIFFLAGS, struct.pack("40s", name.encode())))
            if name != "lo" and flags[0] & IFF_UP:
                sys.exit(f"expected only loopback, got {name}")
    if os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        sys.exit("expected Ray's usage statistics to be off")


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp("unshare", isolated(*sys.argv[1:]))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.pop("RAY_ADDRESS", None)
    require_isolation()
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[2], sys.argv[2:])
