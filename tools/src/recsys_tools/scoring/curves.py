"""The ROC and calibration curves, from a histogram of each label's scores."""

from typing import BinaryIO

import numpy as np
from torch import Tensor

from recsys_tools.errors import printable
from recsys_tools.train.metrics import Scores
from recsys_tools.train.targets import split_output

_BINS, _LARGEST_LOGIT = 1 << 14, 16
_MOST_POINTS, _FEWEST_ROWS_A_POINT = 20, 100


class ScoreHistogram:
    """Counts scores in fine bins of the logit, so that memory does not grow with the rows."""

    def __init__(self) -> None:
        # Each bin's weighted sums of 1, the labels and the scores.
        self._sums = np.zeros((3, _BINS))
        self._rows = 0

    def add(self, logits: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Count rows, which are on the CPU."""
        positions = (logits.nan_to_num() / _LARGEST_LOGIT + 1) * _BINS / 2
        bins = positions.clamp(0, _BINS - 1).long().numpy()
        terms = weights, weights * labels, weights * logits.sigmoid()
        self._sums += [np.bincount(bins, term.numpy(), _BINS) for term in terms]
        self._rows += len(bins)

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the false and the true positive rates, from the highest threshold down."""
        rows, positives, _ = np.pad(self._sums[:, ::-1].cumsum(1), ((0, 0), (1, 0)))
        return (rows - positives) / (rows - positives)[-1], positives / positives[-1]

    def calibration(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean scores and the shares of positives, in groups of about equal size."""
        counts = self._sums[0]
        points = np.clip(self._rows // _FEWEST_ROWS_A_POINT, 2, _MOST_POINTS)
        groups = ((counts.cumsum() - counts) * points // counts.sum()).astype(int)
        rows, positives, scores = (np.bincount(groups, sums) for sums in self._sums)
        return scores[rows > 0] / rows[rows > 0], positives[rows > 0] / rows[rows > 0]


class ScoreCurves:
    """The curves of each of these labels."""

    def __init__(self, labels: list[str]) -> None:
        self._histograms = {label: ScoreHistogram() for label in labels}

    def add(self, output: Tensor) -> Tensor:
        """Count a batch of the model's output, and return it unchanged."""
        logits, targets = split_output(output.cpu(), len(self._histograms))
        for number, histogram in enumerate(self._histograms.values()):
            histogram.add(logits[:, number], targets.labels[:, number], targets.weights)
        return output

    def draw(self, file: BinaryIO, kind: str, scores: Scores) -> None:
        """Draw both curves, in a row for each label.

        Args:
            file: Where to write the image.
            kind: Its format, such as "png".
            scores: The metrics for the titles: `test_rows`, `auc` and `calibration`.
        """
        from matplotlib.figure import Figure

        figure = Figure((10, 5 * len(self._histograms)), dpi=120, layout="constrained")
        rows = figure.subfigures(len(self._histograms), squeeze=False)[:, 0]
        for row, (label, histogram) in zip(rows, self._histograms.items(), strict=True):
            own = scores.get("labels", {}).get(label, scores)
            row.suptitle(f"{printable(label)[:80]}, {scores['test_rows']:,} rows", parse_math=False)
            left, right = row.subplots(1, 2)
            left.plot(*histogram.roc(), label="The model")
            left.set(title=f"ROC: AUC {own['auc']:.4f}", xlim=(0, 1), ylim=(0, 1))
            left.set(xlabel="False positive rate", ylabel="True positive rate")
            points = histogram.calibration()
            limits = 0, min(1.05 * np.max(points), 1)
            right.plot(*points, "o-", label="Groups of rows, by score", clip_on=False)
            title = f"Calibration: {own['calibration']:.3f} predicted for each positive"
            right.set(title=title, xlim=limits, ylim=limits)
            right.set(xlabel="Mean score", ylabel="Share of positives")
            for axes, ideal in ((left, "Chance"), (right, "Ideal")):
                axes.axline((0, 0), slope=1, color="grey", linestyle="--", linewidth=1, label=ideal)
                axes.legend(loc="lower right")
                axes.grid(alpha=0.3)
        figure.savefig(file, format=kind.lower())
