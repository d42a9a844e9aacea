"""2D training of the kit's model in one process and float64, without TorchRec or FBGEMM."""

import torch

from .kit import EPS, LEARNING_RATE, POOLED, TABLES, make_batch, sum_bags, weight_key


class Reference:
    def __init__(self, weights, groups, optimizer, column_shards=2, data_parallel=()):
        self.groups = groups
        self.optimizer = optimizer
        self.column_shards = {"columns": column_shards}
        self.steps = 0
        shared = ["head.weight", "head.bias", *map(weight_key, data_parallel)]
        self.dense = {key: weights[key].double() for key in shared}
        self.tables = [
            {
                name: weights[weight_key(name)].double()
                for name in TABLES
                if name not in data_parallel
            }
            for _ in groups
        ]
        self.states = [{} for _ in groups]

    def step(self, step, average_before_update=False):
        """Train one step and return each rank's loss."""
        self.steps += 1
        dense = {key: value.clone().requires_grad_() for key, value in self.dense.items()}
        leaves = [{n: t.clone().requires_grad_() for n, t in ts.items()} for ts in self.tables]
        losses = {}
        for ranks, tables in zip(self.groups, leaves, strict=True):
            for rank in ranks:
                losses[rank] = self._loss(tables, dense, make_batch(step, rank))
                (losses[rank] / len(ranks)).backward()
        for key, leaf in dense.items():
            self.dense[key] -= LEARNING_RATE * leaf.grad / len(self.groups)
        if average_before_update:
            _average(self.tables)
        for tables, states, trained in zip(self.tables, self.states, leaves, strict=True):
            for name, table in tables.items():
                self._update(name, table, states, trained[name].grad)
        return {rank: loss.item() for rank, loss in losses.items()}

    def sync(self):
        _average(self.tables)
        _average(self.states)

    def whole_state(self):
        weights = {weight_key(name): table for name, table in self.tables[0].items()}
        states = {
            # TorchRec lays the row-wise states of column shards end to end.
            key: state.transpose(0, 1).flatten() if state.dim() == 3 else state
            for key, state in self.states[0].items()
        }
        return {key: value.float() for key, value in (weights | self.dense | states).items()}

    def _loss(self, tables, dense, batch):
        parts = []
        for name, (_, _, features) in TABLES.items():
            table = tables[name] if name in tables else dense[weight_key(name)]
            for feature in features:
                rows = table[batch[feature].values()]
                parts.append(
                    sum_bags(rows if name in POOLED else rows.tanh(), batch[feature].lengths())
                )
        output = torch.cat(parts, 1) @ dense["head.weight"].T + dense["head.bias"]
        return (output - 1).square().mean()

    def _update(self, name, table, states, gradient):
        def state(key, like):
            return states.setdefault(f"{name}.{key}", torch.zeros_like(like))

        if self.optimizer == "exact_sgd":
            change = gradient
        elif self.optimizer == "exact_adagrad":
            change = gradient / (state("momentum1", table).add_(gradient**2).sqrt() + EPS)
        elif self.optimizer == "exact_row_wise_adagrad":
            shards = gradient.view(len(table), self.column_shards.get(name, 1), -1)
            squares = shards.square().mean(2, keepdim=True)
            change = (shards / (state("momentum1", squares).add_(squares).sqrt() + EPS)).flatten(1)
        else:
            assert self.optimizer == "adam"
            touched = gradient.any(1, keepdim=True)
            first, second = state("momentum1", table), state("exp_avg_sq", table)
            first += touched * 0.1 * (gradient - first)
            second += touched * 0.001 * (gradient**2 - second)
            scale = (second / (1 - 0.999**self.steps)).sqrt() + EPS
            change = touched * first / (1 - 0.9**self.steps) / scale
        table -= LEARNING_RATE * change


def _average(replicas):
    for key in replicas[0]:
        mean = torch.stack([replica[key] for replica in replicas]).mean(0)
        for replica in replicas:
            replica[key].copy_(mean)
