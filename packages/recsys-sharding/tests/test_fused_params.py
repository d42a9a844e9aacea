import pytest
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

from recsys_sharding import fused_params


def test_none_is_left_out_and_other_false_values_stay():
    options = fused_params(
        res_store_shards=None, eps=None, weight_decay=0, stochastic_rounding=False
    )
    assert options == {"weight_decay": 0, "stochastic_rounding": False}


def test_options_that_torchrec_reads_itself_are_known():
    options = {"res_store_shards": 2, "use_one_tbe_per_table": True}
    assert fused_params(**options) == options


@pytest.mark.parametrize("value", [0.1, None])
@pytest.mark.parametrize(
    ("name", "meant"),
    [("learning_rat", "learning_rate"), ("lr", "learning_rate"), ("optimiser", "optimizer")],
)
def test_a_misspelt_name_gets_a_suggestion(name, meant, value):
    with pytest.raises(TypeError, match=f"'{name}'; did you mean '{meant}'"):
        fused_params(**{name: value})


def test_a_name_unlike_any_gets_the_list():
    with pytest.raises(TypeError, match=r"choose from .*learning_rate"):
        fused_params(zzz=1)


def test_what_torchrec_sets_is_refused():
    with pytest.raises(TypeError, match="TorchRec sets it"):
        fused_params(weights_precision=SparseType.FP16)


def test_enums_may_be_named():
    assert fused_params(optimizer="EXACT_ROWWISE_ADAGRAD", output_dtype="fp16") == {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "output_dtype": SparseType.FP16,
    }
    with pytest.raises(ValueError, match="did you mean 'adam'"):
        fused_params(optimizer="adan")
