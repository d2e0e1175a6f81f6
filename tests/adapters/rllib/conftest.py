import pytest


@pytest.fixture(scope="module")
def rllib_ray():
    from support.rllib import local_ray

    with local_ray():
        yield
