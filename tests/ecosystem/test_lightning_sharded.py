"""Lightning with FSDP1, FSDP2 and DeepSpeed. The scenarios are in `lightning_ranks.py`."""

import pytest
import sharded_support as support

pytestmark = pytest.mark.ecosystem


def check(ranks, directory, *scenarios):
    output = support.launch("lightning_ranks.py", ranks, directory, *scenarios)
    for scenario in scenarios:
        support.assert_passed(scenario, ranks, directory, output)


def test_fsdp_resumes_exactly_and_only_fsdp2_on_other_ranks(tmp_path):
    check(2, tmp_path, "fsdp2", "fsdp1", "tensor_parallel", "saving_gathers_nothing")
    check(3, tmp_path, "other_ranks")


def test_deepspeed_resumes_exactly(tmp_path):
    check(2, tmp_path, "zero1", "zero2", "zero3")
