"""The private and undocumented parts of torch, torchmetrics and TorchRec that this package uses."""

import importlib.util
from importlib.metadata import version

import torch
import torch.distributed as dist
import torchmetrics
from packaging.version import Version
from torchrec.metrics import auc, auprc, metric_module, rauc, segmented_ne
from torchrec.metrics.metric_module import RecMetricModule
from torchrec.metrics.metrics_config import ThroughputDef
from torchrec.metrics.rec_metric import RecMetricComputation

import recsys_metrics
from recsys_metrics._torchrec.additive import _ADDITIVE_MODULES
from testkit.upstream import assert_upstream_has

from .kit import make_module

NEW_TORCH = Version(torch.__version__) >= Version("2.14")
NEW_TORCHREC = Version(version("torchrec")) >= Version("1.9")
ZERO_WEIGHT = "_allow_missing_label_with_zero_weight"
WITH_ZERO_WEIGHT = ["ne", "ne_positive", "cali_free_ne", "unweighted_ne", "recalibrated_ne"]


def test_each_attribute_that_is_read_exists():
    module = make_module(RecMetricModule, WITH_ZERO_WEIGHT, throughput_metric=ThroughputDef())
    metrics = list(module.rec_metrics.rec_metrics)
    metric, computation = metrics[0], metrics[0]._metrics_computations[0]
    window = next(iter(computation._batch_window_buffers.values()))
    plain = torchmetrics.MeanMetric()
    owners = [
        (torch, "_foreach_copy_"),
        (torch.nn.Module(), "_apply _buffers _load_from_state_dict _modules _version"),
        (torch.nn.Module().state_dict(), "_metadata"),
        (module, "batch_size trained_batches"),
        (plain, "_cache _computed _defaults _is_synced _reductions _to_sync _update_count"),
        (plain, "_sync_dist _wrap_compute dist_sync_fn distributed_available_fn process_group"),
        (module, "_compute_interval_steps compute_count rec_tasks state_metrics world_size"),
        (module, "compute_interval_steps last_compute_time max_compute_interval"),
        (module, "min_compute_interval"),
        (module.throughput_metric, "_batch_size_stages _window_time_lapse_buffer"),
        (metric, "_check_fused_update _compute_mode _fused_update_limit _metrics_computations"),
        (metric, "_namespace _should_validate_update _tasks enable_pt2_compile"),
        (computation, "_aggregate_window_state _batch_window_buffers _compute_on_all_ranks"),
        (computation, "_my_rank _n_tasks _window_size get_window_state_name pre_compute"),
        *((each._metrics_computations[0], ZERO_WEIGHT) for each in metrics),
        (window, "_buffers _max_buffer_count _max_size _used_sizes _window_used_size"),
        (computation_of("ne", should_validate_update=True), "has_valid_update"),
        (plain, "_persistent _wrap_update"),
        (computation_of("auc"), "_apply_bin"),
        (computation_of("auprc"), "_grouped_auprc"),
        (computation_of("ndcg"), "_exponential_gain _is_negative_task_mask _k _session_key"),
        (computation_of("ndcg"), "_remove_single_length_sessions _scale_by_weights_tensor"),
        (computation_of("ndcg"), "_report_ndcg_as_decreasing_curve"),
        (auc, "GROUPING_KEYS"),
        (auprc, "_compute_auprc_helper"),
        (rauc, "_compute_rauc_helper"),
        (segmented_ne, "_state_reduction_sum"),
        (module.rec_tasks[0], "name"),
        (module.rec_metrics, "required_inputs"),
    ]
    elsewhere = ["_sync_by_exchange", "flush", "items"]  # ours, and a mapping's
    for exists, owner, name in [
        (NEW_TORCH, dist, "all_gather_single"),
        (NEW_TORCHREC, metric_module, "DeferrableMetrics"),
        (NEW_TORCHREC, window, "_aggregate_state_impl"),
    ]:
        if exists:
            owners.append((owner, name))
        else:
            elsewhere.append(name)
    assert_upstream_has(recsys_metrics, owners, elsewhere)


def computation_of(name, **options):
    module = make_module(RecMetricModule, [name], **options)
    return module.rec_metrics.rec_metrics[0]._metrics_computations[0]


def test_auc_and_rauc_have_syncs_of_their_own():
    """If one inherited its sync, the rule for it would apply to every other metric."""
    for kind in (auc.AUCMetricComputation, rauc.RAUCMetricComputation):
        assert kind._sync_dist is not RecMetricComputation._sync_dist


def test_the_modules_of_the_additive_metrics_exist():
    """A metric whose module moved would still be right, but slow."""
    newer = [
        "num_missing_labels",
        "num_positive_samples",
        "sum_weights",
        "weighted_sum_predictions",
    ]
    missing = {name for name in _ADDITIVE_MODULES if importlib.util.find_spec(name) is None}
    assert missing <= (set() if NEW_TORCHREC else {f"torchrec.metrics.{name}" for name in newer})
