"""Run on every rank: sequence models are padded only where that changes nothing."""

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor

from testkit.logs import logged
from testkit.training import KEYS, ROWS, WIDTH, WithSequence, assert_same, make_batches, rank

from .graph_scenarios import run_both_from_one_seed
from .overlap_scenarios import train_both

LONGEST = 5


def pooled_by(pool):
    class Pooling(WithSequence):
        def embed(self, batch):
            extra = pool(self.sequence(batch.ids)["s"])
            return self.bags(batch.ids).values() + extra.repeat(1, 3)

    return Pooling


def attend(rows):
    padded = rows.to_padded_dense(LONGEST)
    is_real = torch.arange(LONGEST, device=padded.device) < rows.lengths()[:, None]
    scores = padded.sum(2).masked_fill(~is_real, -1e4)
    return (scores.softmax(1)[..., None] * padded).sum(1)


def with_long_bags(batch, length):
    lengths = torch.full((len(KEYS) * len(batch.dense),), length, dtype=torch.int32)
    values = torch.arange(int(lengths.sum())) * 7 % ROWS
    batch.ids = KeyedJaggedTensor(KEYS, values, lengths=lengths)


def check_padded_rows_train_and_evaluate_like_a_plain_loop(setup):
    pipeline, _, plain = setup.pair(pooled_by(attend), pad_sequences=True)
    batches = make_batches(12)
    with_long_bags(batches[6], 0)
    if rank() == 0:
        with_long_bags(batches[8], 40)
    assert_same(pipeline.train(batches), plain.train(batches))
    report = pipeline.report()
    assert (report.graph_replays, report.graph_captures) == (9, 2), report
    assert_same(pipeline.evaluate(batches), plain.evaluate(batches))
    assert pipeline.report().why_no_graph is None


def check_a_model_that_sees_the_added_rows_is_not_captured(setup):
    def by_sample(rows):
        values = rows.values()
        sample = torch.repeat_interleave(rows.lengths(), output_size=len(values))
        return values.new_zeros(len(rows.lengths()), values.shape[1]).index_add(0, sample, values)

    for pool in (
        lambda rows: attend(rows) + 1e-4 * rows.values().square().mean(),
        lambda rows: attend(rows) + rows.values().detach().abs().max(),
        lambda rows: attend(rows) * len(rows.values()) / 10,
        lambda rows: attend(rows) + 1e-9 * len(rows.values()),
        by_sample,
    ):
        with logged() as records:
            report = train_both(setup, pooled_by(pool), pad_sequences=True)
        assert report.graph_replays == 0
        assert "the padding of jagged values changes" in report.why_no_graph
        assert report.obstacles[0].where.startswith(__file__), report
        assert sum("padding" in record.getMessage() for record in records) == 1


def check_a_kernel_that_leaves_the_padding_unwritten_is_not_captured(setup):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(_, values, count):
            is_real = torch.arange(len(values), device=values.device)[:, None] < count
            return torch.where(is_real, 2 * values, torch.empty_like(values))

        @staticmethod
        def backward(_, grad):
            return 2 * grad, None

    class Projecting(WithSequence):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(WIDTH, WIDTH)

        def embed(self, batch):
            rows = self.sequence(batch.ids)["s"]
            values = self.project(Doubling.apply(rows.values(), rows.lengths().sum()))
            extra = attend(JaggedTensor(values, lengths=rows.lengths()))
            return self.bags(batch.ids).values() + extra.repeat(1, 3)

    report = train_both(setup, Projecting)
    assert report.graph_replays == 0
    assert "changes the dense gradients" in report.why_no_graph


def check_the_trial_of_added_rows_leaves_buffers_and_random_numbers_alone(setup):
    class Noisy(pooled_by(attend)):
        def __init__(self):
            super().__init__()
            self.top.insert(1, torch.nn.BatchNorm1d(16))
            self.top.insert(2, torch.nn.Dropout(0.3))

    report = run_both_from_one_seed(setup, Noisy, make_batches(6), pad_sequences=True)
    assert report.graph_replays == 6
