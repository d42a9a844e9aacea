"""The ROC and calibration curves, from a histogram of the scores."""

from typing import BinaryIO

import numpy as np
from torch import Tensor

_BINS, _LARGEST_LOGIT = 1 << 14, 16
_MOST_POINTS, _FEWEST_ROWS_A_POINT = 20, 100


class ScoreHistogram:
    """Counts scores in fine bins of the logit, so that memory does not grow with the rows."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, _BINS))  # Each bin's rows, positives and sum of scores.

    def add(self, output: Tensor) -> Tensor:
        """Count a batch, and return it unchanged. `output[0]` has logits and `output[1]` labels."""
        logits, labels = output[:2].double().cpu()
        positions = (logits.nan_to_num() / _LARGEST_LOGIT + 1) * _BINS / 2
        bins = positions.clamp(0, _BINS - 1).long().numpy()
        terms = None, labels.numpy(), logits.sigmoid().numpy()
        self._sums += [np.bincount(bins, term, _BINS) for term in terms]
        return output

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the false and the true positive rates, from the highest threshold down."""
        rows, positives, _ = np.pad(self._sums[:, ::-1].cumsum(1), ((0, 0), (1, 0)))
        return (rows - positives) / (rows - positives)[-1], positives / positives[-1]

    def calibration(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean scores and the shares of positives, in groups of about equal size."""
        counts = self._sums[0]
        points = np.clip(counts.sum() // _FEWEST_ROWS_A_POINT, 2, _MOST_POINTS)
        groups = ((counts.cumsum() - counts) * points // counts.sum()).astype(int)
        rows, positives, scores = (np.bincount(groups, sums) for sums in self._sums)
        return scores[rows > 0] / rows[rows > 0], positives[rows > 0] / rows[rows > 0]

    def draw(self, file: BinaryIO, kind: str, scores: dict[str, float]) -> None:
        """Draw both curves.

        Args:
            file: Where to write the image.
            kind: Its format, such as "png".
            scores: The metrics for the titles: `test_rows`, `auc` and `calibration`.
        """
        from matplotlib.figure import Figure

        figure = Figure((10, 5), dpi=120, layout="constrained")
        figure.suptitle(f"{scores['test_rows']:,} rows")
        left, right = figure.subplots(1, 2)
        left.plot(*self.roc(), label="The model")
        left.set(title=f"ROC: AUC {scores['auc']:.4f}", xlim=(0, 1), ylim=(0, 1))
        left.set(xlabel="False positive rate", ylabel="True positive rate")
        points = self.calibration()
        limits = 0, min(1.05 * np.max(points), 1)
        right.plot(*points, "o-", label="Groups of rows, by score", clip_on=False)
        title = f"Calibration: {scores['calibration']:.3f} predicted for each positive"
        right.set(title=title, xlim=limits, ylim=limits)
        right.set(xlabel="Mean score", ylabel="Share of positives")
        for axes, ideal in ((left, "Chance"), (right, "Ideal")):
            axes.axline((0, 0), slope=1, color="grey", linestyle="--", linewidth=1, label=ideal)
            axes.legend(loc="lower right")
            axes.grid(alpha=0.3)
        figure.savefig(file, format=kind.lower())
