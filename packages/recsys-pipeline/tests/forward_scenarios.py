"""Run on every rank: ordinary forward code is captured, and trains as in a plain loop."""

import dataclasses

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedTensor

from testkit.training import WIDTH, Batch, Model, assert_same, make_batch, make_batches, rank

from .overlap_scenarios import train_both
from .sequence_scenarios import pooled_by, with_long_bags


def embedding(change):
    class Changed(Model):
        def embed(self, batch):
            return change(super().embed(batch), batch)

    return Changed


def assert_captured(report, replays=4):
    assert (report.why_no_graph, report.obstacles) == (None, ()), report
    assert report.graph_replays >= replays, report


def check_regrouping(setup):
    def regrouping(regroup):
        class Regrouping(Model):
            def embed(self, batch):
                return torch.cat(list(regroup([self.bags(batch.ids)]))[:2], 1)

        return Regrouping

    for regroup in (
        lambda pooled: KeyedTensor.regroup(pooled, [["c", "a"], ["b"]]),
        lambda pooled: KeyedTensor.regroup(pooled, [["c", "a"], ["a"]]),
        lambda pooled: KeyedTensor.regroup_as_dict(
            pooled, [["b"], ["a", "c"]], ["x", "y"]
        ).values(),
    ):
        assert_captured(train_both(setup, regrouping(regroup)))


def check_tensors_made_from_host_constants(setup):
    def written_to(rows, _):
        factors = torch.zeros(3 * WIDTH).to(rows.device)
        return rows * factors.add_(torch.tensor(2.0, device=rows.device))

    def assigned(rows, _):
        rows = rows.clone()
        rows[:, [0, 3]] = 0.5
        rows[0, :2] = torch.tensor([1.0, 2.0])
        return rows

    order = list(reversed(range(3 * WIDTH)))
    for change in (
        lambda rows, _: rows * torch.Tensor([1.5]).to(rows.device) + rows.new_tensor([0.25]),
        lambda rows, _: torch.max(rows, torch.tensor(1e-2)) * float(torch.arange(3.0).mean()),
        lambda rows, _: rows[:, order] + rows[:, torch.tensor(order)],
        lambda rows, _: rows + torch.linspace(0, 1, 3 * WIDTH).sqrt().type_as(rows),
        written_to,
        assigned,
    ):
        assert_captured(train_both(setup, embedding(change)))


def check_embeddings_that_are_changed_in_place(setup):
    class Rectifying(Model):
        def embed(self, batch):
            return super().embed(batch).relu_()

    assert_captured(train_both(setup, Rectifying))


def check_the_longest_length_chooses_the_graph(setup):
    def to_longest(rows):
        padded = rows.to_padded_dense(int(rows.lengths().max()))
        return padded.mean(1)  # So that a wrong length would change the result.

    def batches():
        for tag in range(16):
            with_long_bags(batch := make_batch(tag), 1)
            batch.ids.lengths()[12:15] = torch.tensor([[3, 0, 0], [2, 1, 0]][(tag + rank()) % 2])
            yield batch

    for pool in (to_longest, lambda rows: rows.to_padded_dense().mean(1)):
        report = train_both(setup, pooled_by(pool), batches)
        assert_captured(report, replays=11)
        assert report.graph_captures == 2


def check_host_reads_that_depend_on_each_other(setup):
    def branching(rows, batch):
        if batch.tag % 2 == 0:
            return rows
        (first,) = (batch.tag // 2 % 2).tolist()
        lengths = batch.ids.lengths().clone().add_(first)
        return rows * (1 + first) * (1 + lengths.min().cpu().ge(0).item())

    report = train_both(setup, embedding(branching), lambda: make_batches(20))
    assert_captured(report, replays=13)
    assert report.graph_captures == 3


@dataclasses.dataclass
class WithPrices(Batch):
    prices: JaggedTensor

    def to(self, device, non_blocking=False):
        return WithPrices(*(part.to(device) for part in vars(self).values()))


def check_jagged_floats_and_ids_beside_the_lookups(setup):
    def batches():
        for batch in make_batches(8):
            lengths = batch.ids.lengths()[:6].flip(0)
            values = torch.arange(int(lengths.sum()))[:, None].sin() + batch.labels[0]
            yield WithPrices(*vars(batch).values(), JaggedTensor(values, lengths=lengths))

    def pooled(jagged):
        values = jagged.values().float().view(-1, 1)
        return torch.segment_reduce(values, "sum", lengths=jagged.lengths()) / 50

    for change in (
        lambda rows, batch: rows * batch.prices.to_padded_dense(3).sum(1),
        lambda rows, batch: rows + pooled(batch.prices) + pooled(batch.ids["s"]),
    ):
        assert_captured(train_both(setup, embedding(change), batches))


def check_sequences_that_are_reduced_by_segment_or_given_positions(setup):
    def reduced(rows):
        means = torch.segment_reduce(rows.values(), "mean", lengths=rows.lengths())
        return (
            torch.segment_reduce(rows.values(), "sum", offsets=rows.offsets()) + means.nan_to_num()
        )

    def with_positions(rows):
        positions = torch.ops.fbgemm.offsets_range(rows.offsets().long(), len(rows.values()))
        scales = torch.arange(1.0, 4.0, device=positions.device)[positions]
        scaled = JaggedTensor(rows.values() * scales[:, None], lengths=rows.lengths())
        return scaled.to_padded_dense(3).sum(1)

    for pool in (reduced, with_positions):
        assert_captured(train_both(setup, pooled_by(pool)))


def check_a_sequence_of_fixed_length_is_not_padded_until_it_varies(setup):
    def batches():
        for tag in range(12):
            with_long_bags(batch := make_batch(tag), 2 if tag == 7 else 1)
            yield batch

    pipeline, _, plain = setup.pair(
        pooled_by(lambda rows: rows.values().view(6, -1, WIDTH).mean(1))
    )
    assert_same(pipeline.train(batches()), plain.train(batches()))
    report = pipeline.report()
    assert report.graph_replays == 4
    assert "the padding of jagged values changes" in report.why_no_graph


def check_an_encoder_that_drops_its_padding_evaluates_as_it_would(setup):
    class Encoding(Model):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def embed(self, batch):
            rows = super().embed(batch).view(-1, 3, WIDTH)
            is_padding = (torch.arange(3, device=rows.device) == 2).expand(len(rows), 3)
            return self.encoder(rows, src_key_padding_mask=is_padding).flatten(1)

    pipeline, _, plain = setup.pair(Encoding)
    assert_same(pipeline.evaluate(make_batches(5)), plain.evaluate(make_batches(5)))
    assert "enable_nested_tensor=False" in str(pipeline.report())
