"""Hosts on a rate-limited switch, made of network namespaces that reach nothing outside."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

INTERFACE = "eth0"


class Host(NamedTuple):
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Put this before a command to run it on the host."""
        return ["ip", "netns", "exec", self.namespace]


@contextlib.contextmanager
def switched_hosts(count: int, megabits: int) -> Iterator[list[Host]]:
    """Each host has a link of its own to the switch, limited in both directions, with no delay."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise SystemExit("Making the slow link needs root, and iproute2's ip and tc.")
    switch = f"sparktrain-bench-{os.getpid()}"
    hosts = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with contextlib.ExitStack() as cleanup:
        for namespace in [switch, *(host.namespace for host in hosts)]:
            _run(f"ip netns add {namespace}")
            cleanup.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add name hub up type bridge")
        for index, host in enumerate(hosts):
            _plug(host, switch, f"port{index}", megabits)
        yield hosts


def _plug(host: Host, switch: str, port: str, megabits: int) -> None:
    inside = host.namespace
    _run(f"ip -n {switch} link add name {port} type veth peer name {INTERFACE} netns {inside}")
    _run(f"ip -n {switch} link set {port} master hub up")
    _run(f"ip -n {inside} address add {host.address}/24 dev {INTERFACE}")
    _run(f"ip -n {inside} link set {INTERFACE} up")
    _run(f"ip -n {inside} link set lo up")
    # The bucket holds a few of the kernel's 64 KB segments, and the queue enough to drop none.
    bucket = f"tbf rate {megabits}mbit burst 512kb latency 100ms"
    _run(f"tc -n {switch} qdisc add dev {port} root {bucket}")
    _run(f"tc -n {inside} qdisc add dev {INTERFACE} root {bucket}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
