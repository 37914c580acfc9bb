"""Starts learners on this machine, which talk over its loopback interface."""

import os
import socket
import sys

from processes import ROOT, python

PATH = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
LOCAL = {"PYTHONPATH": PATH} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(count, *arguments):
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={count}", *address
    return python(*launcher, *arguments, **LOCAL)
