"""A server that follows a publisher's updates has the trainer's weights, or is told why not."""

import contextlib
import json
import shutil
from unittest import mock

import fsspec
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
from torchrec.distributed import sharding_plan

from recsys_sharding import Publisher, apply_updates
from recsys_sharding._publishing import publisher as publishing

from . import kit

EXACT = {"rtol": 0, "atol": 0}


def four_updates(kind, path):
    """Return the weights and the loss at each update. The last is after a restart."""
    plan = {"tiny": sharding_plan.data_parallel()}
    model, states = kit.build(kind, plan=plan, sync_every=5), []
    optimizer, publisher = kit.dense_optimizer(model), Publisher(model, path)
    for step in range(4):
        kit.train_step(model, optimizer, step)
        publisher = Publisher(model, path) if step == 3 else publisher
        with mock.patch.object(publishing, "FILE_BYTES", 3000):
            update = publisher.publish(step)
        assert (update.step, update.is_full) == (step, step in (0, 3))
        with torch.no_grad():
            loss = model(kit.make_batch(9, 0).to(model.device)).cpu()
        states.append((kit.whole_tensors(model.state_dict()), loss))
    return states


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def published(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("updates")
    return path, request.getfixturevalue(request.param).run(four_updates, path)[0]


def folder(path, number):
    return path / f"update-{number:09d}"


def test_each_update_gives_the_trainers_weights_and_scores(published):
    (path, states), model, update = published, kit.Model(device="cpu"), None
    for number, (weights, loss) in enumerate(states, 1):
        update = apply_updates(model, folder(path, number), after=update)
        torch.testing.assert_close(dict(model.state_dict()), weights, **EXACT)
        torch.testing.assert_close(model(kit.make_batch(9, 0)), loss)
    assert update.step == 3
    assert apply_updates(model, path, after=update) is update
    assert apply_updates(model, path / "not yet") is None


def test_a_reader_without_torch_gets_exactly_the_changed_rows(published):
    path, states = published
    manifests = [json.loads((folder(path, n) / "update.json").read_text()) for n in (1, 2, 3, 4)]
    assert [each["previous"] for each in manifests] == [None, *(m["id"] for m in manifests[:-1])]
    (before, _), (after, _), tensors = *states[:2], []
    for name in manifests[1]["files"]:
        tensors.append(safetensors.numpy.load_file(folder(path, 2) / name))
    for table in map(kit.weight_key, kit.TABLES):
        sent = torch.zeros(before[table].shape, dtype=torch.bool)
        for file in tensors:
            for key in (key for key in file if key.startswith(table) and key.endswith("/ids")):
                first, vectors = int(key.split("/")[1]), file[key.replace("/ids", "/vectors")]
                place = file[key], slice(first, first + vectors.shape[1])
                assert after[table][place].tolist() == vectors.tolist()
                sent[place] = True
        assert torch.equal(sent.any(1), (before[table] != after[table]).any(1))
        assert sent.any()


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def edit_manifest(path, **changes):
    file = folder(path, 3) / "update.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


WIDER = kit.POOLED | {"narrow": (157, 8, ["d"])}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: shutil.rmtree(folder(path, 2)), "update before .*003' is missing"),
        (lambda path: edit_manifest(path, previous="another"), "update before .* is missing"),
        (lambda path: flip_a_byte(folder(path, 3) / "1-0.safetensors"), "damaged: '1-0.* changed"),
        (lambda path: (folder(path, 3) / "0-0.safetensors").unlink(), "damaged: '0-0.* missing"),
        (lambda path: (folder(path, 3) / "update.json").write_text("{}"), "damaged: 'update.json"),
        (lambda path: edit_manifest(path, format_version=2), "has format 2.*upgrade"),
    ],
)
def test_a_gap_or_damage_is_refused_before_anything_changes(published, tmp_path, spoil, message):
    (source, states), path, model = published, tmp_path / "updates", kit.Model(device="cpu")
    shutil.copytree(source, path, ignore=shutil.ignore_patterns("update-000000004"))
    first = apply_updates(model, folder(path, 1))
    spoil(path)
    with pytest.raises(ValueError, match=message):
        apply_updates(model, path, after=first)
    torch.testing.assert_close(dict(model.state_dict()), states[0][0], **EXACT)
    shutil.copytree(folder(source, 4), folder(path, 4))  # A full one ends any gap.
    assert apply_updates(model, path, after=first).step == 3
    torch.testing.assert_close(dict(model.state_dict()), states[3][0], **EXACT)


def test_a_model_that_does_not_fit_is_refused(published):
    path, larger, smaller = published[0], kit.Model(device="cpu"), kit.Model(device="cpu")
    larger.scale, smaller.head.bias = torch.nn.Parameter(torch.ones(1)), None
    for model, message in (
        (kit.Model(WIDER, "cpu"), r"narrow.weight' has shape \[157, 4\] there, and \[157, 8\]"),
        (kit.Model(), "is on the meta device"),
        (larger, "'scale' is only in the model"),
        (smaller, "'head.bias' is not in the model"),
    ):
        with pytest.raises(ValueError, match=message):
            apply_updates(model, path)
    with pytest.raises(ValueError, match="is missing, and the model has had no update"):
        apply_updates(kit.Model(device="cpu"), folder(path, 2))


def stopping_everywhere(kind, path, s3_options):
    fsspec.config.conf["s3"] = dict(s3_options)
    model = kit.build_bags(kind, [50], dist.get_world_size())
    served, table = (
        kit.Bags([50]).to_empty(device="cpu"),
        next(iter(kit.local_tensors(model)), None),
    )
    publisher, update, outcomes = Publisher(model, path), None, []
    for step, changes in enumerate([99, 0, 1, 99, 0, 99]):
        if table is not None:
            table.data[step] = step
        with kit.no_changes_after(changes), contextlib.suppress(OSError):
            outcomes.append((step, publisher.publish(step).is_full))
            expected = kit.whole_tensors(model.state_dict())
        update = apply_updates(served, path, after=update)
        assert update.step == outcomes[-1][0]
        torch.testing.assert_close(dict(served.state_dict()), expected, **EXACT)
        dist.barrier()
    return outcomes


def test_an_update_that_stops_is_not_seen_and_loses_no_row(three, store):
    assert three.run(stopping_everywhere, *store) == [[(0, True), (3, False), (5, False)]] * 3


class WithExtraState(torch.nn.Module):
    def get_extra_state(self):
        return "a vocabulary"


def refusals(kind, path):
    model = kit.build_bags(kind, [50])
    with pytest.raises(TypeError, match="not sharded"):
        apply_updates(model, path)
    with pytest.raises(ValueError, match="ranks disagree on the step"):
        Publisher(model, path).publish(dist.get_rank())
    model.module.extra = WithExtraState()
    with pytest.raises(TypeError, match=r"'extra\._extra_state' cannot be published"):
        Publisher(model, path).publish()


def test_what_cannot_be_published_is_refused_on_every_rank(three, tmp_path):
    three.run(refusals, tmp_path)
    assert not list(tmp_path.iterdir())
