"""Two simulated hosts connected only by TCP: network namespaces with distinct host names, joined by a veth pair."""

import contextlib
import json
import os
import subprocess

import pytest

from tests.cluster.jobs import HYDRA, MPIEXEC, Job, build_rank_command, needs_mpi
from tests.survival.processes import wait_until
from tests.training import tiny

pytestmark = [*needs_mpi, pytest.mark.skipif(not HYDRA, reason="needs MPICH's launcher")]

ADDRESSES = "10.0.0.1", "10.0.0.2"
PREFIX = f"partrain-{os.getpid()}-"

# The launcher calls it as it would call ssh.
REMOTE_SHELL = f"""#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {PREFIX}$host unshare --uts sh -c "hostname host${{host##*.}}; $*"
"""


def run_ip(line):
    return subprocess.run(["ip", *line.split()], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    names = [PREFIX + address for address in ADDRESSES]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                run_ip(f"netns add {name}")
                cleanup.callback(run_ip, f"netns delete {name}")
            run_ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        except OSError, subprocess.CalledProcessError:
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for name, address in zip(names, ADDRESSES, strict=True):
            for setting in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                run_ip(f"-n {name} {setting}")
        # A link takes up to a second to come up, and MPI skips one that is down.
        wait_until(lambda: all("state UP" in run_ip(f"-n {name} link show wire") for name in names))
        yield names


def test_two_hosts_over_tcp_match_a_single_process(hosts, data, run_directory, single_process_run, tmp_path):
    shell = tmp_path / "remote"
    shell.write_text(REMOTE_SHELL)
    shell.chmod(0o755)
    options = f"-launcher ssh -launcher-exec {shell} -iface wire -hosts {','.join(ADDRESSES)}"
    # The second host does not access the run directory.
    run_directories = run_directory, tmp_path / "unused"
    commands = [build_rank_command(data, directory, json=True) for directory in run_directories]
    launcher = ["ip", "netns", "exec", hosts[0], MPIEXEC, *options.split()]
    with Job(commands, launcher=launcher, UCX_TLS="tcp,self", UCX_NET_DEVICES="wire", FI_PROVIDER="tcp") as job:
        results = job.read_results()
    assert tiny.read_outcome(run_directory) == tiny.read_outcome(single_process_run.path)
    assert not run_directories[1].exists()
    (link,) = json.loads(run_ip(f"-n {hosts[0]} -json -statistics link show wire"))
    assert link["stats64"]["tx"]["bytes"] > results["exchange_bytes"] > 0
