"""Run on every rank: each batch is used once, in its own iterator's pass, and no rank hangs."""

import itertools
import random
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from recsys_pipeline import DataLoadingThread, _agreement
from testkit.logs import logged
from testkit.training import Model, WithSequence, assert_same, make_batch, make_batches, rank, tags


def is_last_rank():
    return rank() == dist.get_world_size() - 1


class OnDemand:
    """A loader that rewinds itself, and so is not read ahead."""

    def __init__(self, batches):
        self.batches, self.at = batches, 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == len(self.batches):
            raise StopIteration
        self.at += 1
        return self.batches[self.at - 1]

    def state_dict(self):
        return {"at": self.at}


def check_training_after_an_evaluation_left_early(setup):
    pipeline, model, plain = setup.pair()
    held_out, batches = make_batches(9, 100), make_batches(4)
    evaluation, training = iter(held_out), iter(batches)
    model.eval()
    assert_same([pipeline.progress(evaluation) for _ in range(2)], plain.evaluate(held_out[:2]))
    model.train()
    assert_same([pipeline.progress(training) for _ in range(4)], plain.train(batches))
    with pytest.raises(StopIteration):
        pipeline.progress(training)
    assert_same(itertools.islice(pipeline.evaluate(held_out), 2), plain.evaluate(held_out[:2]))
    assert model.training
    assert_same(pipeline.train(batches), plain.train(batches))


def check_evaluation_in_the_middle_of_an_epoch(setup):
    pipeline, _, plain = setup.pair()
    batches, held_out = make_batches(9), make_batches(4, 100)
    outputs, expected = [], []
    for batch, output in zip(batches, pipeline.train(batches), strict=True):
        outputs.append(output)
        expected += plain.train([batch])
        if int(batch.tag) in (2, 7):
            outputs += pipeline.evaluate(held_out)
            expected += plain.evaluate(held_out)
    assert_same(outputs, expected)


def check_calling_the_model_in_the_middle_of_an_epoch(setup):
    pipeline, model, plain = setup.pair(WithSequence)
    batches, (other,) = make_batches(6), make_batches(1, 100)
    outputs, expected = [], []
    for batch, output in zip(batches, pipeline.train(batches), strict=True):
        with torch.no_grad():
            outputs += [output, model(other.to(setup.device))[1]]
        expected += plain.train([batch]) + plain.evaluate([other])
    assert_same(outputs, expected)


def check_any_interleaving_of_iterators_and_modes(setup):
    pipeline, model, plain = setup.pair()
    choose = random.Random(0)
    lists = [make_batches(count, 100 * count) for count in (5, 9, 12)]
    ours, theirs = [iter(each) for each in lists], [iter(each) for each in lists]
    outputs, expected = [], []
    for _ in range(16):
        which, training, steps = choose.randrange(3), choose.random() < 0.6, choose.randint(1, 4)
        model.train(training)
        outputs += itertools.islice(iter(lambda i=ours[which]: pipeline.progress(i), None), steps)
        taken = list(itertools.islice(theirs[which], steps))
        expected += plain.train(taken) if training else plain.evaluate(taken)
    assert len(expected) > 20
    assert_same(outputs, expected)


def check_uneven_training_ends_together(setup):
    pipeline, _, plain = setup.pair(WithSequence)
    ranks = dist.get_world_size()
    batches = make_batches(3 if rank() == 0 else 5)
    with logged() as records:
        outputs = list(pipeline.train(batches))
    assert_same(outputs, plain.train(batches[:3]))
    if ranks == 1:
        assert pipeline.leftover is None
        return
    assert (pipeline.leftover.counts, pipeline.leftover.exact) == ((0, *[2] * (ranks - 1)), True)
    assert [int(batch.tag) for batch in pipeline.leftover.batches] == ([3, 4] if rank() else [])
    assert any("2 on rank 1" in record.getMessage() for record in records)
    assert_same(pipeline.train(batches[:2]), plain.train(batches[:2]))
    assert pipeline.leftover is None


def check_training_beside_an_endless_rank_and_an_empty_one(setup):
    pipeline, _, _ = setup.pair()
    endless = (batch for batch in itertools.cycle(make_batches(2)))
    assert tags(pipeline.train(endless if rank() else make_batches(3))) == [
        0,
        1,
        0 if rank() else 2,
    ]
    if dist.get_world_size() > 1:
        assert not pipeline.leftover.exact
        assert str(pipeline.leftover).startswith("at least")
    assert list(pipeline.train(make_batches(3) if rank() else [])) == []


def check_uneven_evaluation_covers_every_sample_once(setup):
    pipeline, _, plain = setup.pair(WithSequence)
    batches = make_batches(6)
    expected = plain.evaluate(batches)
    for counts in ((3, 5), (6, 1), (0, 4), (2, 0), (0, 0)):
        count = counts[rank() % 2]
        assert_same(pipeline.evaluate(batches[:count]), expected[:count])
    assert_same(pipeline.train(batches), plain.train(batches))


def check_leaving_an_uneven_evaluation_early(setup):
    pipeline, _, plain = setup.pair()
    batches = make_batches(8)
    expected = plain.evaluate(batches)
    count = 8 if is_last_rank() else 2
    outputs = list(itertools.islice(pipeline.evaluate(batches[:count]), 4))
    assert_same(outputs, expected[: min(count, 4)])
    assert_same(pipeline.train(batches), plain.train(batches))


def check_one_ranks_loading_error_stops_all(setup):
    def failing():
        yield from make_batches(3)
        raise OSError("bad shard")

    pipeline, _, plain = setup.pair()
    outputs = []
    error, message = (OSError, "bad shard") if is_last_rank() else (RuntimeError, "failed to load")
    with pytest.raises(error, match=message):
        outputs.extend(pipeline.train(failing() if is_last_rank() else make_batches(6)))
    assert_same(outputs, plain.train(make_batches(3)))
    assert_same(pipeline.train(make_batches(3)), plain.train(make_batches(3)))


def check_going_on_after_the_model_raises(setup):
    class Picky(Model):
        def embed(self, batch):
            if int(batch.tag) == 2:
                raise ValueError("bad batch")
            return super().embed(batch)

    pipeline, _, plain = setup.pair(Picky)
    batches = make_batches(6)
    iterator = iter(batches)
    outputs = [pipeline.progress(iterator) for _ in range(2)]
    with pytest.raises(ValueError, match="bad batch"):
        pipeline.progress(iterator)
    outputs += [pipeline.progress(iterator) for _ in range(3)]
    assert_same(outputs, plain.train(batches[:2] + batches[3:]))


def check_a_limit_is_safe_for_any_counts(setup):
    pipeline, _, plain = setup.pair(WithSequence)
    batches = make_batches(7)
    expected = plain.evaluate(batches)
    for counts, limits in (((7, 2), (4, 4)), ((0, 7), (3, 3)), ((4, 3), (4, 4)), ((7, 7), (1, 5))):
        count, limit = counts[rank() % 2], limits[rank() % 2]
        outputs = pipeline.evaluate(batches[:count], limit=limit)
        # The generator is kept, and not asked for more than the limit.
        assert_same(itertools.islice(outputs, max(limits)), expected[: min(count, limit)])
        dist.all_reduce(torch.ones(1, device=setup.device))
    assert_same(pipeline.train(batches[: 7 - rank()], limit=3), plain.train(batches[:3]))
    assert pipeline.leftover is None


def check_a_rank_that_is_left_waiting_says_so(setup):
    pipeline, _, _ = setup.pair()
    is_short = rank() > 0
    outputs = pipeline.evaluate(make_batches(2 if is_short else 8))
    with mock.patch.object(_agreement, "_WARN_AFTER", timedelta(seconds=0.3)), logged() as records:
        assert len(list(itertools.islice(outputs, 4))) == (2 if is_short else 4)
        if not is_short and dist.get_world_size() > 1:
            time.sleep(1.5)
        outputs.close()
    assert not is_short or any("limit=n" in record.getMessage() for record in records)


def check_uneven_ranks_keep_their_position_and_start_afresh(setup):
    pipeline, loader = setup.pair()[0], OnDemand(make_batches(3 + 2 * rank()))
    for in_thread in (False, False, True, False):
        batches = DataLoadingThread(setup.device, loader) if in_thread else loader
        assert tags(pipeline.train(batches)) == [0, 1, 2]
        assert loader.state_dict() == {"at": 3}
        if in_thread and rank():
            assert [int(batch.tag) for batch in pipeline.leftover.batches] == [3, 4]
            assert loader.state_dict() == {"at": 5}


def check_one_rank_that_reads_on_demand(setup):
    pipeline, _, plain = setup.pair(WithSequence)
    batches, kind = make_batches(6), OnDemand if is_last_rank() else list
    assert_same(pipeline.train(kind(batches)), plain.train(batches))
    expected = plain.evaluate(batches)
    for counts in ((2, 5), (5, 2), (0, 4)):
        own = batches[: counts[rank() % 2]]
        assert_same(pipeline.evaluate(kind(own)), expected[: len(own)])
        left_early = list(itertools.islice(pipeline.evaluate(kind(own)), 3))
        assert_same(left_early, expected[: len(own)][:3])
        kept = pipeline.evaluate(kind(own), limit=3)
        assert_same(itertools.islice(kept, 3), expected[: len(own)][:3])
        dist.barrier()


def check_batches_of_no_samples(setup):
    class PerSample(WithSequence):
        def embed(self, batch):
            rows = self.sequence(batch.ids)["s"]
            padded = rows.to_padded_dense(4) if len(rows.lengths()) else rows.values()[:, None]
            assert len(rows.lengths()) == len(batch.labels)
            return Model.embed(self, batch) + padded.sum(1).repeat(1, 3)

    def logits(outputs):
        return [output["logits"] for output in outputs]

    sizes = ([0, 6, 0, 0, 6, 0, 6], [6, 6, 6, 0, 0])[rank() % 2]
    for kind in (PerSample, Model):
        pipeline, _, plain = setup.pair(kind)
        full = logits(plain.evaluate(make_batches(7)))
        batches = [make_batch(*each) for each in enumerate(sizes)]
        ids = batches[3].ids
        batches[3].ids = KeyedJaggedTensor(ids.keys(), ids.values(), offsets=ids.offsets())
        outputs = pipeline.evaluate(batches)
        expected = [each[:size] for each, size in zip(full, sizes, strict=False)]
        torch.testing.assert_close(logits(outputs), expected)
