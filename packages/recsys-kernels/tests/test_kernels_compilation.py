"""The kernels, compiled for an H100 with no GPU at hand."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path


def test_batch_sizes_share_a_few_variants_that_fit_in_registers(tmp_path):
    sizes = [(1, 1), (16, 1), (17, 3), (1000, 2), (20_000, 1), (33, 16), (64, 31)]
    options = {"optimizer": "exact_row_wise_adagrad", "weights_precision": "fp16"}
    cases = [
        ([(20, 64), (1000, 64)], options, [(*size, False) for size in sizes]),
        ([(1000, 64)], {**options, "pooling_mode": "none"}, [(1, 1, False), (5, 7, False)]),
    ]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("kernels_compiler.py"), json.dumps(cases)]
    kernels = json.loads(subprocess.check_output(command, env=environment))

    variants = Counter(kernel["name"] for kernel in kernels)
    # The offsets' check has a form for few bags and one for many. The walk has one per module.
    assert (variants.pop("_finish_check"), variants.pop("_walk_windows")) == (2, 2)
    assert len(variants) == 10
    assert set(variants.values()) == {1}
    main_loops = [k for k in kernels if k["name"] in ("_pool", "_walk_windows")]
    assert not any(kernel["spilled_bytes"] for kernel in main_loops)
