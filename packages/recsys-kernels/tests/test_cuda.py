"""What only a GPU can show: graphs, streams, host synchronisation, memory and huge tables."""

import pytest
import torch

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_kernels._triton import tiles

from .kit import Pair, as_array, assert_near, make_module

pytestmark = pytest.mark.gpu

SPECS = [(9, 12), (300, 8)]
ADAGRAD = {"optimizer": "exact_row_wise_adagrad", "learning_rate": 0.1}
FORMS = {
    "sorted": {"samples": 50, "lengths": (3, 3)},
    "histogram": {"samples": 50, "lengths": (20, 20)},
    "weighted": {"samples": 50, "lengths": (3, 3), "weighted": True},
    "variable": {"samples": [[3, 20], [11, 0]], "lengths": (3, 3)},
    "sequence": {"samples": 50, "lengths": (3, 3)},
}


def pair_for(form, monkeypatch, **options):
    if form != "sequence":
        return Pair("cuda", SPECS, **options)
    monkeypatch.setattr(tiles, "sorts_beside_copy", lambda *_: True)
    return Pair("cuda", [(9, 12), (300, 12)], pooling_mode="none", **options)


def capture(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    return graph, result


@pytest.mark.parametrize("form", FORMS)
def test_a_replayed_graph_follows_new_ids_the_step_and_the_learning_rate(form, monkeypatch):
    pair = pair_for(form, monkeypatch, optimizer="adam")
    batch = pair.batch(**FORMS[form])
    static = batch.tensors("cuda")
    initial = {key: value.clone() for key, value in pair.module.state_dict().items()}

    def step():
        output = pair.module(*static, None, batch.sizes)
        output.backward(output.detach())
        return output

    graph, output = capture(step)
    evaluation, _ = capture(lambda: pair.module(*static, None, batch.sizes).detach())
    pair.module.load_state_dict(initial)
    for rate in (0.1, 0.01, 0.3):
        batch = pair.batch(**FORMS[form])
        for buffer, values in zip(static, batch.tensors("cuda"), strict=True):
            if buffer is not None:
                buffer.copy_(values)
        pair.module.set_learning_rate(rate)
        pair.reference.options["learning_rate"] = rate
        evaluation.replay()
        graph.replay()
        expected, call = pair.reference.forward(*vars(batch).values())
        assert_near(output, expected)
        pair.reference.backward(call, as_array(output))
        pair.assert_same_tables()


def test_each_replay_draws_fresh_rounding_noise():
    module = make_module("cuda", [(64, 64)], weights_precision="fp16", learning_rate=2**-12)
    (table,) = module.split_embedding_weights()
    ids = torch.arange(65, device="cuda")
    graph, _ = capture(lambda: module(ids[:-1], ids).sum().backward())
    results = []
    for _ in range(2):
        table.fill_(1.5)
        graph.replay()
        results.append(table.clone())
    assert 0.3 < (results[0] != results[1]).float().mean() < 0.45


def test_changing_the_rate_inside_a_capture_is_refused():
    module, scratch = make_module("cuda", SPECS), torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        scratch += 1
        module.set_learning_rate(0.01)
        with pytest.raises(RuntimeError, match="outside the capture"):
            module.set_learning_rate(0.5)
    assert module.get_learning_rate() == 0.01


@pytest.mark.parametrize("form", FORMS)
def test_a_step_never_waits_for_the_device_and_keeps_to_its_stream(form, monkeypatch):
    pair = pair_for(form, monkeypatch, weights_precision="fp16", **ADAGRAD)
    pair.step(pair.batch(**FORMS[form]))
    batch = pair.batch(**FORMS[form])
    indices, offsets, weights = batch.tensors("cuda")
    late_indices, busy = torch.zeros_like(indices), torch.cuda.Event()

    def step(rate):
        pair.module.set_learning_rate(rate)
        output = pair.module(late_indices, offsets, weights, None, batch.sizes)
        output.backward(output.detach())
        return output

    initial = {key: value.clone() for key, value in pair.module.state_dict().items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(0.5)  # Loading a kernel, or a stream's first allocation, may wait.
        pair.module.load_state_dict(initial)
        torch.cuda._sleep(2_000_000_000)
        busy.record()
        late_indices.copy_(indices)
        output = step(0.1)
        assert not busy.query()
    torch.cuda.synchronize()
    expected, call = pair.reference.forward(*vars(batch).values())
    assert_near(output, expected)
    pair.reference.backward(call, as_array(output))
    pair.assert_same_tables()


@pytest.mark.parametrize(
    "specs",
    [[(2**24 + 9, 128), (9, 128)], [(2**31 + 9, 1), (9, 1)], [(2**30, 1), (2**30 + 9, 2)]],
    ids=["elements", "rows", "rows of two widths"],
)
def test_past_2_to_the_31(specs):
    module = TableBatchedEmbeddingBags(specs, weights_precision="fp16", learning_rate=1)
    tables = module.split_embedding_weights()
    for table in tables:
        table[-1] = 2
    last = [rows - 1 for rows, _ in specs]
    for repeats in (1, 20):
        ids = [row for end in last for row in [end] * repeats + [1] * repeats]
        output = module(torch.tensor(ids).cuda(), torch.arange(5).cuda() * repeats)
        expected = torch.cat([table[[-1, 1]] for table in tables], 1).float() * repeats
        assert torch.equal(output, expected)
        output.backward(torch.ones_like(output))
    for table in tables:
        assert table[[-1, 1]].tolist() == [[-19] * table.shape[1], [-21] * table.shape[1]]
        assert (
            sum(int(part.count_nonzero()) for part in table.split(2**22 * 16)) == 2 * table.shape[1]
        )


def test_an_output_past_2_to_the_31_elements():
    module = make_module("cuda", [(999, 128)], output_dtype="fp16", learning_rate=1)
    (table,) = module.split_embedding_weights()
    expected = table[5].clone()
    offsets = torch.zeros(2**24 + 10, dtype=torch.int32, device="cuda")
    offsets[-1] = 1
    output = module(torch.tensor([5], dtype=torch.int32, device="cuda"), offsets)
    assert torch.equal(output[-1], expected.half())
    output.backward(output.detach())
    assert torch.equal(table[5], expected - expected.half().float())


def test_scratch_memory_is_linear_in_the_ids():
    module = make_module("cuda", [(100_000, 64)], **ADAGRAD)

    def peak(samples):
        ids = torch.randint(100_000, (samples * 20,), device="cuda")
        offsets = torch.arange(samples + 1, device="cuda") * 20
        grad = torch.ones(samples, 64, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        module(ids, offsets).backward(grad)
        used = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        return (used - grad.nbytes) / len(ids)

    assert peak(20_000) < 40
    assert peak(200_000) < 40
