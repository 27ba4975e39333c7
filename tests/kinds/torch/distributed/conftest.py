import pytest

from tests.kinds.torch.distributed.ranks import RankPool


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = RankPool(tmp_path_factory.mktemp)
    yield pool
    pool.stop_processes()
