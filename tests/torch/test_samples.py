"""The sample calls with which PyTorch tests its own operators."""

import itertools

import pytest
import torch
from harness import FORMS, check
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

# Operators of which every sample must run.
NAMES = """
T mT __rsub__ __rpow__ abs acos add addcdiv addcmul addmm addmv all amax
aminmax any arange argmax argmin as_strided asin atan atan2 atleast_3d baddbmm
bitwise_and bitwise_not bmm broadcast_tensors cat chunk clamp clone column_stack
constant_pad_nd contiguous cosh cumprod cumsum diagonal diagonal_copy diagonal_scatter
div dot dsplit dstack einsum eq expand eye fill flatten flip float_power floor_divide
fmax fmod frac full_like gather hsplit hstack index_add index_copy index_fill index_put
index_select isfinite lerp linalg.vector_norm log10 log_softmax logical_xor logit
logsumexp lt masked_fill masked_scatter matmul max maximum mean meshgrid min movedim
mul mv nan_to_num narrow narrow_copy native_batch_norm native_layer_norm outer permute
pow prod ravel remainder repeat reshape roll round rsub scatter scatter_add select
select_scatter sign sinh slice slice_scatter softmax split split_with_sizes squeeze
stack std std_mean sub sum take_along_dim tile transpose tril triu unbind
unflatten unfold unsqueeze var var_mean view vstack where
"""
FUNCTIONAL = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d batch_norm celu
conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d elu gelu glu
group_norm hardshrink hardtanh layer_norm leaky_relu linear logsigmoid max_pool1d
max_pool2d max_pool3d normalize pad pixel_shuffle pixel_unshuffle prelu rms_norm selu
softplus softshrink threshold
"""
WANTED = {*NAMES.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())}
CASES = [
    pytest.param(op, dtype, id=f"{op.full_name}-{str(dtype)[6:]}")
    for op in op_db
    for dtype in (torch.float32, torch.int32)
    if op.name in WANTED and op.supports_dtype(dtype, "cpu")
    # Pools take only floats, and partial views reach outside their input.
    if dtype.is_floating_point or "pool" not in op.name
    if op.variant_test_name != "partial_views"
]
MOST_SAMPLES = 10


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_samples(op, dtype, form, tmp_path):
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 300))
    step = len(samples) // MOST_SAMPLES + 1
    leaves, spec = tree_flatten([(s.input, s.args, s.kwargs) for s in samples[::step]])

    def call_all(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(x) else x for x in leaves]
        return [
            op(x, *args, **kwargs) for x, args, kwargs in tree_unflatten(filled, spec)
        ]

    inputs = [x.detach().clone() for x in leaves if torch.is_tensor(x)]
    check(call_all, inputs, form, tmp_path, 1e-4)
