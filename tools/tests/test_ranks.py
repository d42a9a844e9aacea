import os
import time

import pytest
import torch
import torch.distributed as dist

from recsys_tools.errors import UserError
from recsys_tools.ranks import RankFailure, passing_on_user_errors, run_ranks


def sum_of_ranks(scale):
    total = torch.tensor(dist.get_rank() * scale)
    dist.all_reduce(total)
    return dist.get_rank(), total


def misbehave(how):
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("planted")
        if how == "refuse":
            raise UserError("mend the file")
        if how == "die":
            os._exit(3)
    time.sleep(60)


def test_results_come_back_in_rank_order():
    assert run_ranks(sum_of_ranks, 3, 10) == [(0, 30), (1, 30), (2, 30)]


@pytest.mark.parametrize(("how", "message"), [("raise", "planted"), ("die", "rank 1 died")])
def test_one_failure_ends_every_rank(how, message):
    with pytest.raises(RankFailure, match=message):
        run_ranks(misbehave, 2, how)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [("refuse", UserError, "^mend the file$"), ("raise", RankFailure, "Traceback")],
)
def test_only_a_users_error_loses_its_traceback(how, kind, message):
    with pytest.raises(kind, match=message), passing_on_user_errors():
        run_ranks(misbehave, 2, how)


def test_stuck_ranks_end_at_the_timeout():
    with pytest.raises(RankFailure, match=r"did not finish|timeout|[Tt]imed out"):
        run_ranks(misbehave, 2, "sleep", timeout=2)
