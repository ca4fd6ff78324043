"""A Ray cluster of two nodes with one core each, which listens and talks on loopback only. For tests and benchmarks."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from unittest import mock

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, on any system this keeps Ray to 127.0.0.1.
}


@contextlib.contextmanager
def loopback_cluster() -> Iterator[str]:
    """Yields its address."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex()}
        stack.enter_context(mock.patch.dict(os.environ, _SETTINGS | own))
        import ray
        from ray.cluster_utils import Cluster

        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage statistics off, this server would ask the clouds' metadata addresses.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        for _ in range(2):
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True)
        yield cluster.address
