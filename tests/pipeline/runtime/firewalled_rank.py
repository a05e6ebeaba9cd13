"""One of four ranks on two hosts, which are network namespaces of test_connections.py."""

import subprocess

import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import network, ranks
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.pipeline.runtime.group import PipelineGroup
from tests.pipeline import comparing, soak
from tests.pipeline.runtime import test_training

FIREWALL = """
add table ip firewall
add chain ip firewall input { type filter hook input priority 0; }
add rule ip firewall input tcp flags & (syn | ack) == syn tcp dport != 20000-20001 reject with tcp reset
"""

assert network.route_to_master().master == ("127.0.1.1" if ranks.rank() < 2 else soak.HOSTS[0])
comparing.start()
test_training.test_a_transformer_trains_with_any_number_of_micro_batches()

# Only now, since gloo's own sockets take any port.
if ranks.rank() % 2 == 0:
    subprocess.run(["nft", "-f", "-"], input=FIREWALL, text=True, check=True, timeout=30)
current_coordinator().barrier("firewall")
with pytest.raises(ucx.PipelineError, match=r"rank [123]: it cannot connect .* Behind a firewall"):
    PipelineGroup()

ucx.pipeline.prepare(ports=(20000, 20001))
group = PipelineGroup()
assert group.is_true_on_all(True)
if ranks.rank() < 3:  # only rank 1 has a caller on another host
    host = soak.HOSTS[0] if ranks.rank() == 1 else "127.0.0.1"
    assert group.control._connections[ranks.rank() + 1].getsockname() == (host, 20000 + ranks.rank() % 2)
current_coordinator().barrier("end")
