"""Checks for the whole workspace. A bare `nox` runs `lint`, `types`, `tests` and `floor`."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests", "floor"]

SOURCES = [str(path) for path in (*sorted(Path("packages").glob("*/src")), Path("tools/src"))]
CUDA_FBGEMM = "fbgemm-gpu==1.9.0"
# The packages that work without TorchRec, and their test files that do not. Any other file that
# imports it fails in `newest`: nothing there skips for want of a package.
NEED_TORCHREC = {
    "packages/recsys-kernels": ["dense", "fbgemm", "upstream"],
    "packages/recsys-metrics": [
        *("added_metrics", "buffered_updates", "match_torchrec", "module", "resuming", "ties"),
        "upstream",
    ],
}
# The tests that only `tests_full` and `floor_full` run, by the start of their ids, so that a bare
# `nox` takes under 20 minutes on two cores. Each is a further case of something that it does test.
FULL_ONLY = {
    "packages/recsys-kernels/tests": [
        "test_compilation.py::test_every_kernel_fits_other_cards",
        "test_dynamic.py::test_a_large_table_gives_the_rows_and_bits_of_the_cpu[interpreter-lru",
        *(f"test_host_tables.py::test_any_order_of_calls[{seed}-interp" for seed in (1, 2, 3)),
        "test_host_tables.py::test_every_optimizer_with_a_cache_that_evicts[la",
    ],
    "packages/recsys-pipeline/tests": [
        "test_agreement.py::test_a_rank_exits_cleanly_with_a_vote_in_flight[False",
        *(
            f"test_compile.py::test_scenario[cpu2-check_{name}-eager"
            for name in (
                "a_cross_network_on_reordered_features",
                "a_split_forward_trains_no_head_that_the_loss_does_not_use",
                "embeddings_are_rounded_only_if_all_their_readers_are_under_autocast",
                "ids_that_one_rank_changes_or_replaces",
                "modules_that_the_user_compiled_stay_compiled",
                "no_rank_times_out_while_another_compiles",
                "one_graph_spans_lookups_in_a_loop_whatever_the_counts",
                "what_dynamo_cannot_trace_runs_eagerly_and_is_reported",
            )
        ),
    ],
    "packages/recsys-sharding/tests": [
        "test_checkpoint_failures.py::test_a_save_that_stops_at_any_file_change_loses_no_checkpoint[s3",
    ],
    "tools/tests": [
        "test_accumulation.py::test_scenario[cpu2-graphsFalse-check_clipping",
        "test_accumulation.py::test_scenario[cpu2-graphsFalse-check_groups_equal",
        "test_bench_pipeline.py::test_a_breakdown[cpu-cross",
        "test_bench_pipeline.py::test_mlperfs_model",
        "test_gradient_averaging.py::test_scenario[cpu3",
        "test_host_tables.py::test_scenario[cpu2-check_both_replica_syncs",
        "test_host_tables.py::test_scenario[cpu2-check_the_pipeline_trains_and_evaluates",
        "test_pipeline_graphed_lookups.py::test_scenario[cpu2-check_stats",
        "test_pipeline_graphed_lookups.py::test_scenario[cpu2-check_training_and_evaluation",
        "test_pipeline_ordinary_lookups.py::test_scenario[cpu1",
    ],
}
# The slow tests that `floor` leaves to `tests` and `floor_full`. List a test only if quicker ones
# make the same calls to the stack.
CURRENT_ONLY = {
    "packages/recsys-kernels/tests": [
        "test_dynamic.py::test_a_large_table",
        *(
            f"test_dynamic.py::test_random_steps_equal_a_dict_of_float64_rows[interpreter-{policy}"
            for policy in ("admit", "expire", "lfu", "lru")  # "all" has every option.
        ),
        "test_dynamic.py::test_tables_in_host_memory[interpreter",
        "test_histograms.py::test_both_sides_of_each_tier",
        "test_host_tables.py::test_a_deferred_step",
        "test_host_tables.py::test_any_order_of_calls",
        "test_host_tables.py::test_every_",
        "test_host_tables.py::test_neighbours_are_evicted_together",
        "test_host_tables.py::test_no_write",
        "test_host_tables.py::test_state_dicts",
        "test_interrupts.py",
        "test_module.py::test_the_module_trains_and_defers_where",
        "test_tiles.py",
    ],
    "packages/recsys-metrics/tests": [
        "test_compute_all.py::test_only_the_module",
        "test_match_torchrec.py::test_every_class_on_a_subgroup",
    ],
    "packages/recsys-pipeline/tests": [
        "test_agreement.py::test_a_",
        "test_agreement.py::test_scenario[check_overlapping",
        "test_compile.py::test_inductor",
        "test_compiler_passes.py::test_the_embeddings_gradient_is_copied",
        "test_compile.py::test_scenario[cpu2-check_a_",
        "test_compile.py::test_scenario[cpu2-check_autocast",
        "test_compile.py::test_scenario[cpu2-check_compiled_code",
        "test_compile.py::test_scenario[cpu2-check_embeddings",
        "test_compile.py::test_scenario[cpu2-check_ids",
        "test_compile.py::test_scenario[cpu2-check_modules",
        "test_compile.py::test_scenario[cpu2-check_no_rank_times_out",
        "test_compile.py::test_scenario[cpu2-check_one_graph",
        "test_compile.py::test_scenario[cpu2-check_what_the_loss",
        "test_graphs.py::test_scenario[cpu2-check_a_",
        "test_graphs.py::test_scenario[cpu2-check_the_",
        "test_graphs.py::test_scenario[cpu2-check_what_",
        "test_sharded.py::test_scenario[gloo2-check_batches_from",
        "test_sharded.py::test_scenario[gloo2-check_ids_",
    ],
    "packages/recsys-sharding/tests": [
        "test_bad_setup.py::test_a_lost_rank",
        "test_checkpoint_failures.py::test_a_save_that_stops_at_any_file_change",
        "test_checkpoint_failures.py::test_every_rank_falls_back",
        "test_checkpoint_increments.py::test_a_damaged",
        "test_checkpoint_increments.py::test_a_save_",
        "test_checkpoint_increments.py::test_keep",
        "test_checkpoint_metrics.py::test_on_the_same_fewer_and_more_ranks",
        "test_checkpoint_optimizers.py::test_a_resumed_run_equals_an_unbroken_one",
        "test_fully_sharded.py::test_train_eval_train_on_six_ranks",
        "test_warm_starts.py::test_neither_a_save_nor_a_load_copies",
    ],
    "tools/tests": [
        "released/test_samples.py::test_a_finished_run",
        "released/test_samples.py::test_a_run_stored_in_format_1_is_exported",
        "test_accumulation.py::test_scenario[cpu2",
        "test_bench_",
        "test_daily_page.py",
        "test_data_cores.py",
        "test_doctor.py::test_the_doctor_survives",
        "test_dynamic_page.py",
        "test_dynamic_tables.py::test_incremental",
        "test_dynamic_tables.py::test_scenario[cpu2-check_cuda_graphs",
        "test_dynamic_tables.py::test_scenario[cpu2-check_replicas_keep",
        "test_gradient_averaging.py",
        "test_host_tables.py",
        "test_imports.py",
        "test_lightning_page.py",
        "test_one_gloo_group.py",
        "test_loss_scaling.py::test_scenario[cpu2-check_the_pipeline",
        "test_pipeline_graphed_lookups.py::test_scenario[cpu2",
        "test_pipeline_ordinary_lookups.py::test_scenario[cpu2-check_data_parallel",
        "test_pipeline_ordinary_lookups.py::test_scenario[cpu2-check_ids_that",
        "test_pipeline_ordinary_lookups.py::test_scenario[cpu2-check_replicas",
        "test_pipeline_ordinary_lookups.py::test_scenario[cpu2-check_sequences_with",
        "test_pipeline_with_siblings.py",
        "test_process_effects.py",
        "test_readme_examples.py",
        "test_scoring.py::test_the_program_gives_predicts_scores_for_any_batch",
        "test_sharding_with_kernels.py",
        "test_train_checkpoints.py",
        "test_train_command.py::test_a_fresh_process",
        "test_train_command.py::test_accumulated_batches",
        "test_train_command.py::test_compiled_layers",
        "test_train_command.py::test_more_ranks_than_tables",
        "test_train_command.py::test_two_groups_learn",
        "test_train_daily.py::test_it_resumes_on_two_replicas",
        "test_train_ranking.py",
        "test_train_urls.py::test_every_command",
        "test_train_urls.py::test_restarted_hosts",
    ],
}
# A worker takes tests in their order, so those of one file share its ranks.
PYTEST_WITHOUT_GPU = ["pytest", "-n", "auto", "--dist", "worksteal", "-m", "not gpu"]


def run_on_stack(session: nox.Session, stack: str, *command: str) -> None:
    """Run a command with one pinned stack; the current one lives in the workspace's `.venv`."""
    folder = ".venv" if stack == "current" else f".nox/{stack}"
    groups = ["--no-default-groups", "--group", "dev", "--group", stack]
    environment = {"UV_PROJECT_ENVIRONMENT": folder, "VIRTUAL_ENV": None}
    # Without cached bytecode, each process that a test starts takes twice as long to import torch.
    environment["PYTHONDONTWRITEBYTECODE"] = None
    session.run("uv", "run", "--quiet", *groups, *command, env=environment, external=True)


def without(*lists: dict[str, list[str]]) -> list[str]:
    """Return pytest's options that leave out these tests."""
    return [f"--deselect={path}/{id_}" for ids in lists for path in ids for id_ in ids[path]]


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Ruff, on all code."""
    run_on_stack(session, "current", "ruff", "check")
    run_on_stack(session, "current", "ruff", "format", "--check")


@nox.session(python=False)
def types(session: nox.Session) -> None:
    """Mypy, on the source."""
    run_on_stack(session, "current", "mypy", *SOURCES, "tools/release.py")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """The tests that need no GPU but `FULL_ONLY`, on the newest supported torch and TorchRec."""
    run_on_stack(session, "current", *PYTEST_WITHOUT_GPU, *without(FULL_ONLY), *session.posargs)


@nox.session(python=False)
def floor(session: nox.Session) -> None:
    """The same tests but `CURRENT_ONLY`, on the oldest supported version of every dependency."""
    left_out = without(FULL_ONLY, CURRENT_ONLY)
    run_on_stack(session, "floor", *PYTEST_WITHOUT_GPU, *left_out, *session.posargs)


@nox.session(python=False)
def tests_full(session: nox.Session) -> None:
    """All the tests that need no GPU, on the newest stack."""
    run_on_stack(session, "current", *PYTEST_WITHOUT_GPU, *session.posargs)


@nox.session(python=False)
def floor_full(session: nox.Session) -> None:
    """All the tests that need no GPU, on the oldest stack."""
    run_on_stack(session, "floor", *PYTEST_WITHOUT_GPU, *session.posargs)


@nox.session
def newest(session: nox.Session) -> None:
    """recsys-kernels and recsys-metrics without TorchRec, on today's newest torch and Triton."""
    tools = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "scikit-learn", "typer"]
    session.install("--upgrade", "--exclude-newer=false", "torch", "torchmetrics", *tools)
    # Resolved along with ours, torch would give way to a cap of theirs. This way a cap fails.
    ours = [*NEED_TORCHREC, "packages/recsys-monitoring"]
    session.install("--no-deps", *(f"--editable={folder}" for folder in ours))
    session.run("uv", "pip", "check", external=True)
    session.run("uv", "pip", "show", "torch", "triton", external=True)
    ignored = [
        f"--ignore={folder}/tests/test_{name}.py"
        for folder, names in NEED_TORCHREC.items()
        for name in names
    ]
    # The tests borrow from tools, which imports recsys-monitoring and would install TorchRec.
    environment = {"PYTHONPATH": str(Path("tools/src").resolve()), "PYTHONDONTWRITEBYTECODE": None}
    session.run(*PYTEST_WITHOUT_GPU, *ignored, *NEED_TORCHREC, *session.posargs, env=environment)


@nox.session(python=False)
def installs(session: nox.Session) -> None:
    """Install from wheels and a git URL, outside the checkout, and run what was installed."""
    run_on_stack(session, "current", "pytest", "tools/tests/check_installs.py", *session.posargs)


@nox.session(python=False)
def gpu(session: nox.Session) -> None:
    """The GPU tests, beside FBGEMM's CUDA build. A missing GPU is a failure."""
    pytest = ["python", "-m", "pytest", "-n", "4", "-m", "gpu", "--require-gpu"]
    run_on_stack(session, "current", "--with", CUDA_FBGEMM, *pytest, *session.posargs)
