from tests.support import collectives, ranks
from tests.support.checkpoints import write_checkpoint
from trunkline.worker.layout import ParallelLayout


def test_every_group_waits_as_long_as_dist_timeout(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    assert ranks.on_ranks(ParallelLayout(tp=2), collectives.group_timeouts, folder, 4321) == [4321, 4321]


def test_a_reducer_that_raises_on_one_rank_is_passed_over_on_all():
    choices = ranks.on_ranks(ParallelLayout(tp=2), collectives.choices_among_faulty_reducers)
    assert choices == [(["gloo", "late"], ["gloo"])] * 2
