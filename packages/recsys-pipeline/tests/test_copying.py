import pytest
import torch

from recsys_pipeline._graphs.copying import copy_all
from testkit.ranks import KINDS

DTYPES = (torch.bool, torch.bfloat16, torch.int32, torch.float32, torch.int64, torch.complex128)


@pytest.mark.parametrize("device", KINDS)
def test_every_dtype_and_layout_is_copied(device):
    torch.manual_seed(0)
    sources = []
    for dtype in DTYPES:
        matrix = torch.randint(2 if dtype is torch.bool else 99, (7, 5), device=device).to(dtype)
        flat = matrix.flatten()
        sources += [matrix, matrix.T, matrix[2, 3], matrix[:1, 2], matrix[:0], flat[3:]]
        sources += [matrix[0].expand(2, 5), matrix[:1].T, matrix[:1, :1]]
    destinations = [torch.full_like(each, 100) for each in sources]
    copy_all(zip(destinations, sources, strict=True))
    torch.testing.assert_close(destinations, sources, rtol=0, atol=0)
