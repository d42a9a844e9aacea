"""A float64 model of FBGEMM's training module, in plain loops. It shares no code with ours."""

import numpy as np

ROWWISE_FIRST = ("exact_row_wise_adagrad",)
ROWWISE_SECOND = ("partial_row_wise_adam", "partial_row_wise_lamb")
TWO_STATES = ("adam", "lamb", *ROWWISE_SECOND)
DEFAULTS = {
    "optimizer": "exact_sgd",
    "pooling_mode": "sum",
    "learning_rate": 0.01,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "weight_decay_mode": "none",
    "beta1": 0.9,
    "beta2": 0.999,
    "momentum": 0.9,
    "eta": 0.001,
    "max_norm": 0.0,
    "gradient_clipping": False,
    "max_gradient": 1.0,
}


def repair_offsets(offsets, ids):
    """FBGEMM's CPU check, bag after bag. Returns the offsets and the number of faults."""
    offsets, faults = list(offsets), 0
    if offsets[-1] != ids:
        offsets[-1], faults = ids, 1
    for bag in range(len(offsets) - 1):
        start, end = offsets[bag : bag + 2]
        if start < 0 or start > end or end > ids:
            faults += 1
            offsets[bag] = start = min(max(start, 0), ids)
            offsets[bag + 1] = min(max(end, start), ids)
    return offsets, faults


class Reference:
    def __init__(self, tables, feature_table_map=None, **options):
        self.tables = [np.array(table, dtype=np.float64) for table in tables]
        self.features = list(feature_table_map or range(len(tables)))
        self.options = {**DEFAULTS, **options}
        self.step = 0
        name = self.options["optimizer"]
        self.states = [[] for _ in tables]
        for table, states in zip(self.tables, self.states, strict=True):
            if name != "exact_sgd":
                states.append(np.zeros(len(table) if name in ROWWISE_FIRST else table.shape))
            if name in TWO_STATES:
                states.append(np.zeros(len(table) if name in ROWWISE_SECOND else table.shape))

    def forward(self, indices, offsets, weights=None, sizes=None):
        """The flat output, and what `backward` needs. Sets `faults`."""
        offsets, self.faults = repair_offsets(offsets, len(indices))
        pooling = self.options["pooling_mode"]
        dims = [self.tables[table].shape[1] for table in self.features]
        bags, size = self._bags(len(offsets) - 1, dims, sizes)
        output = np.zeros(len(indices) * dims[0] if pooling == "none" else size)
        reads = []
        for bag, (feature, first) in enumerate(bags):
            table = self.features[feature]
            length = offsets[bag + 1] - offsets[bag]
            for position in range(offsets[bag], offsets[bag + 1]):
                row = indices[position]
                if not 0 <= row < len(self.tables[table]):
                    self.faults += row != -1
                    continue
                share = 1 / length if pooling == "mean" else 1.0
                weight = 1.0 if weights is None or pooling == "none" else weights[position]
                start = position * dims[0] if pooling == "none" else first
                span = slice(start, start + dims[feature])
                output[span] += share * weight * self.tables[table][row]
                reads.append((feature, row, position, span, share, weight))
        return output, (reads, len(indices), self.options["learning_rate"])

    @staticmethod
    def _bags(count, dims, sizes):
        """Each bag's feature and first output element, and the output's size."""
        if sizes is None:
            samples, width = count // len(dims), sum(dims)
            bags = [
                (f, b * width + sum(dims[:f])) for f in range(len(dims)) for b in range(samples)
            ]
            return bags, samples * width
        starts, size = {}, 0
        for rank in range(len(sizes[0])):
            for feature, dim in enumerate(dims):
                starts[feature, rank] = size
                size += sizes[feature][rank] * dim
        bags = [
            (feature, starts[feature, rank] + sample * dim)
            for feature, dim in enumerate(dims)
            for rank, samples in enumerate(sizes[feature])
            for sample in range(samples)
        ]
        return bags, size

    def backward(self, call, grad, feature_requires_grad=None, held=None):
        """Update the tables, or add to the rows' sums in `held`. Returns the weights' gradient."""
        reads, ids, lr = call
        grad = np.array(grad, dtype=np.float64).reshape(-1)
        if self.options["gradient_clipping"]:
            grad = grad.clip(-self.options["max_gradient"], self.options["max_gradient"])
        weight_grad, sums = np.zeros(ids), {} if held is None else held
        for feature, row, position, span, share, weight in reads:
            table = self.features[feature]
            sums[table, row] = sums.get((table, row), 0) + share * weight * grad[span]
            if feature_requires_grad is None or feature_requires_grad[feature]:
                weight_grad[position] = share * self.tables[table][row] @ grad[span]
        if held is None:
            self.step += 1
            self.apply(sums, self.step, lr)
        return weight_grad

    def apply(self, sums, step, lr):
        for (table, row), g in sums.items():
            self._update(table, row, g, step, lr)

    def _update(self, table, row, g, step, lr):
        o, states, w = self.options, self.states[table], self.tables[table][row]
        name, eps, decay = o["optimizer"], o["eps"], o["weight_decay"]
        if name == "exact_sgd":
            w -= lr * g
        elif name == "exact_adagrad":
            states[0][row] += g * g
            w -= lr * g / (np.sqrt(states[0][row]) + eps)
        elif name == "exact_row_wise_adagrad":
            mode = o["weight_decay_mode"]
            states[0][row] += np.mean((g + decay * w if mode == "l2" else g) ** 2)
            rate = lr / (np.sqrt(states[0][row]) + eps)
            w[:] = {"none": 1, "l2": 1 - rate * decay, "decouple": 1 - lr * decay}[mode] * w
            w -= rate * g
            if 0 < o["max_norm"] < np.linalg.norm(w):
                w *= o["max_norm"] / np.linalg.norm(w)
        elif name == "lars_sgd":
            size = np.linalg.norm(w)
            rate = lr * o["eta"] * size / (np.linalg.norm(g) + decay * size)
            states[0][row] = o["momentum"] * states[0][row] + rate * (g + decay * w)
            w -= states[0][row]
        else:
            # FBGEMM keeps the betas in float32, which shows in 1 - beta2.
            beta1, beta2 = float(np.float32(o["beta1"])), float(np.float32(o["beta2"]))
            square = np.mean(g * g) if name in ROWWISE_SECOND else g * g
            states[0][row] = beta1 * states[0][row] + (1 - beta1) * g
            states[1][row] = beta2 * states[1][row] + (1 - beta2) * square
            u = states[0][row] / (1 - beta1**step)
            u = u / (np.sqrt(states[1][row] / (1 - beta2**step)) + eps) + decay * w
            trust = np.linalg.norm(w) / np.linalg.norm(u) if name.endswith("lamb") else 1
            w -= lr * trust * u
