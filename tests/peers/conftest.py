import pytest

from tests.allocator.site import Site
from tests.allocator.test_stand_ins import install_template


@pytest.fixture
def site(make_cluster, nats, gpubus, tmp_path):
    """On a control plane of its own, since these programs install kinds and webhooks."""
    with make_cluster() as cluster:
        install_template(cluster)
        yield Site(cluster, gpubus, tmp_path)
