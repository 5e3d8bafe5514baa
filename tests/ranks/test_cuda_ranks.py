import pytest
from launching import Launch

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_whose_default_group_is_nccl(tmp_path, ranks):
    from cuda_ranks import SCENARIOS

    launch = Launch("cuda_ranks", ranks, tmp_path)
    for scenario in SCENARIOS[ranks]:
        launch.assert_passed(scenario)
