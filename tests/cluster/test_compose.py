"""The services of docker/compose.yaml, each in a container of the image on a host of its own."""

import contextlib
import json
import re
import subprocess

import pytest
from safetensors.torch import load_file

from benchmarks import ROOT, network, processes

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextlib.contextmanager
def container(host, master):
    """What to put before a service's command, and the container's files."""
    name = run("buildah", "from", "--add-host", f"master:{master.address}", "localhost/sparktrain")
    try:
        entrypoint = json.loads(run("buildah", "inspect", name))["OCIv1"]["config"]["Entrypoint"]
        # Docker gives a container's name its address, as this does.
        place = [f"--network=/run/netns/{host.namespace}", f"--hostname={host.address}"]
        yield ["buildah", "run", *place, name, "--", *entrypoint], run("buildah", "mount", name)
    finally:
        run("buildah", "rm", name)


def test_the_demo_trains_on_the_master_and_the_workers():
    file = ROOT / "docker" / "compose.yaml"
    listed = run("docker-compose", "--file", file, "--profile=demo", "config", "--format=json")
    services = json.loads(listed)["services"]
    daemons = ["master", *["worker"] * services["worker"]["deploy"]["replicas"]]

    with contextlib.ExitStack() as stack:
        *hosts, client = stack.enter_context(network.switched_hosts(len(daemons) + 1, 1000))
        for service, host in zip(daemons, hosts, strict=True):
            prefix, _ = stack.enter_context(container(host, hosts[0]))
            stack.enter_context(processes.running([*prefix, *services[service]["command"]]))
        prefix, files = stack.enter_context(container(client, hosts[0]))
        demo = [*prefix, *services["demo"]["command"]]
        ended = subprocess.run(demo, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(printed := ended.stdout)
        assert ended.returncode == 0
        weights = load_file(f"{files}/output/model.safetensors")

    # The demo would also learn on a slower engine, if the containers could not reach each other.
    assert "rows on 2 resident workers" in printed
    ours, baseline = map(float, re.findall(r"0\.\d{4}$", printed, re.MULTILINE)[-2:])
    assert ours > baseline > 0.65
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_a_job_in_the_working_directory_imports_the_installed_package():
    name = run("buildah", "from", "localhost/sparktrain")
    try:
        program = "import sparktrain; print(sparktrain.__file__)"
        file = run("buildah", "run", "--network=none", name, "--", "python3", "-c", program)
    finally:
        run("buildah", "rm", name)
    assert file.endswith("/site-packages/sparktrain/__init__.py")
