"""A mean over split rows is a sum that TorchRec divides afterwards. It forgets to divide grid
tables, and once it divides any table it also divides those whose rows are not split."""

from typing import Any

import torch

_SPLIT_BY_ROWS = ("row_wise", "table_row_wise", "grid_shard")


def divide_only_split_means(collection: Any) -> None:
    divided = {
        (feature, table.name)
        for table in collection._embedding_bag_configs
        for feature in table.feature_names
        if table.pooling.value == "MEAN"
        and collection.module_sharding_plan[table.name].sharding_type in _SPLIT_BY_ROWS
    }
    if divided:
        collection._has_mean_pooling_callback = True
        collection._pooling_type_to_rs_features["SUM"] = []  # It would exempt them by feature.
        collection.input_dist = _MaskedDivisor(collection, divided)


class _MaskedDivisor:
    """Stands in for the `input_dist` that works out a divisor for every column of the output."""

    def __init__(self, collection: Any, divided: set[tuple[str, str]]) -> None:
        self._input_dist = collection.input_dist
        # An output is named after its feature, and its table too if several read that feature.
        names = {feature for feature, _ in divided} | {"@".join(pair) for pair in divided}
        outputs = zip(collection._embedding_names, collection._embedding_dims, strict=True)
        exempt = [name not in names for name, width in outputs for _ in range(width)]
        self._is_exempt = torch.tensor(exempt, device=collection._device)

    def __call__(self, ctx: Any, features: Any) -> Any:
        request = self._input_dist(ctx, features)
        ctx.divisor.masked_fill_(self._is_exempt, 1)
        return request
