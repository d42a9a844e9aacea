"""`recsys evaluate` agrees with scikit-learn, and `recsys export` with `recsys predict`."""

import json

import numpy as np
import pytest
import torch
from torch.export.passes import move_to_device_pass

from recsys_tools.scoring.curves import ScoreHistogram
from recsys_tools.scoring.program import Program, describe_inputs
from recsys_tools.scoring.trained import TrainedRun
from testkit.ranks import KINDS

from . import serving
from .click_files import HEADER, as_text, click_rows, write
from .recsys_command import evaluate, predict, recsys, refusal, train

ROWS = click_rows(400)
ODD_ROWS = [
    ["0", "", "", "", "", ""],  # Alone, it has no byte and no item.
    ["1", "-0", "2.5", "7", "OSLO", "Red|red|big"],
    ["0", "123456789.125", "many", "exactly8", "an id of more than sixteen bytes", "ü"],
    ["1", "-3", "-0", "nine_byte", "são paulo", "|".join(map(str, range(40)))],
    ["0", "1", "NA", " 7.0", "SA\u0303O PAULO", "['RED'| |big]"],
    ["", "", "", "", "", ""],
]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log") / "clicks.csv", as_text([HEADER, *ROWS]))


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    train(log, "--out", folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.mark.parametrize("device", KINDS)
def test_evaluate_agrees_with_scikit_learn_and_writes_an_image(log, run, tmp_path, device):
    from matplotlib.image import imread
    from sklearn.metrics import log_loss, roc_auc_score

    result = evaluate(run, log, "--plot", tmp_path / "curves.PNG", device=device)
    labels, scores = [int(row[0]) for row in ROWS], predict(run, log)
    expected = [
        roc_auc_score(labels, scores),
        log_loss(labels, scores),
        sum(scores) / sum(labels),
        400,
    ]
    keys = "auc", "log_loss", "calibration", "test_rows"
    assert [result[key] for key in keys] == pytest.approx(expected, abs=2e-4)
    assert imread(tmp_path / "curves.PNG").shape[:2] == (600, 1200)


def test_the_curves_agree_with_scikit_learn():
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import roc_curve

    generator, histogram = torch.Generator().manual_seed(0), ScoreHistogram()
    logits = torch.randn(20_000, generator=generator) - 1
    labels = torch.bernoulli((2 * logits).sigmoid(), generator=generator)
    for part in torch.stack([logits, labels]).split(3000, 1):
        histogram.add(*part, torch.ones(part.shape[1]))
    actual, predicted = calibration_curve(labels, logits.sigmoid(), n_bins=20, strategy="quantile")
    np.testing.assert_allclose(histogram.calibration(), (predicted, actual), atol=0.01)
    rates = np.linspace(0.01, 1, 50)
    expected = np.interp(rates, *roc_curve(labels, logits)[:2])
    np.testing.assert_allclose(np.interp(rates, *histogram.roc()), expected, atol=0.005)


def assert_scores_as_predict(module, inputs, run, folder, device="cpu"):
    rows = ODD_ROWS + ROWS[:50]
    expected = predict(run, write(folder / "rows.csv", as_text([HEADER, *rows])))
    for batch in (slice(None), slice(1), slice(1, 2), slice(2, 4)):
        tensors = serving.tensors(inputs, HEADER, rows[batch])
        scores = module(**{name: tensor.to(device) for name, tensor in tensors.items()})
        assert scores.tolist() == pytest.approx(expected[batch], abs=2e-6)


@pytest.mark.parametrize("device", KINDS)
def test_the_program_gives_predicts_scores_for_any_batch(run, tmp_path, device):
    done = recsys("export", run, tmp_path / "model.pt2")
    program, inputs = serving.load(tmp_path / "model.pt2")
    assert json.loads(done.stdout)["inputs"] == inputs
    module = move_to_device_pass(program, device).module()
    tensors = serving.tensors(inputs, HEADER, [["0", "1", "2", "2.6E+02", "oslo", "red"]])
    with pytest.raises(RuntimeError, match="write out its digits"):
        module(**{name: tensor.to(device) for name, tensor in tensors.items()})
    assert_scores_as_predict(module, inputs, run, tmp_path, device)


def test_the_program_gives_predicts_scores_with_only_lists(log, tmp_path):
    options = "--ignore", "price,views,user_id,city", "--keep-case", "--batch-size", 80
    train(log, "--out", tmp_path / "run", *options)
    run = TrainedRun(str(tmp_path / "run"))  # Not exported, which takes seconds.
    inputs = describe_inputs(run.record.schema)["inputs"]
    assert_scores_as_predict(
        Program(run.load("cpu"), run.record), inputs, tmp_path / "run", tmp_path
    )


@pytest.fixture(scope="module")
def run_of_numbers(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    train(log, "--out", folder, "--batch-size", 80, "--ignore", "views,user_id,city,tags")
    return folder


def test_the_program_gives_predicts_scores_with_only_numbers(run_of_numbers, tmp_path):
    recsys("export", run_of_numbers, tmp_path / "model.pt2")
    program, inputs = serving.load(tmp_path / "model.pt2")
    assert_scores_as_predict(program.module(), inputs, run_of_numbers, tmp_path)
    with pytest.raises(RuntimeError, match="infinite"):
        program.module()(numbers=torch.tensor([[torch.inf]], dtype=torch.float64))


def test_a_row_of_empty_cells_gets_a_score(run, run_of_numbers, tmp_path):
    def scores(folder, text):
        return predict(folder, write(tmp_path / "rows.csv", text))

    empty, row = ",,,,\n", as_text([ROWS[0][1:]])
    missing, full = scores(run, "NA,NA,,,\n" + row)
    assert scores(run, empty + row + "\n,\n") == pytest.approx([missing, full, missing])
    missing, full = scores(run_of_numbers, "price\nNA\n3\n")
    assert scores(run_of_numbers, 'price\n\n""\n3\n') == pytest.approx([missing, missing, full])
    titled = write(tmp_path / "titled.csv", "no price,,,,\n" + row)
    assert "line 1: 'no price' could be a title or a row" in refusal("predict", run, titled)


def test_bad_requests_are_refused_and_write_nothing(log, run_of_numbers, tmp_path):
    run = run_of_numbers
    ones = write(tmp_path / "ones.csv", as_text([HEADER, ODD_ROWS[1]]))
    (full := tmp_path / "full.pt2").symlink_to("/dev/full")
    for arguments, message in [
        (["evaluate", run, ones, "--plot", tmp_path / "a.png"], "testing needs both 0 and 1"),
        (["evaluate", run, log, "--plot", tmp_path / "a.txt"], "ends in .png"),
        (["export", run, tmp_path / "model"], "ends in .pt2"),
        (["export", run, tmp_path / "missing/model.pt2"], "No such file"),
        (["export", run, full], "No space left"),
        (["export", tmp_path, tmp_path / "model.pt2"], "is not a folder made by"),
    ]:
        assert message in refusal(*arguments)
    assert {path.name for path in tmp_path.iterdir()} == {"ones.csv", "full.pt2"}
