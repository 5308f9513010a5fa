"""What a backend says about autocast, and where autocast is on."""

from __future__ import annotations

from typing import NamedTuple

from anfold._core.ir.dtypes import DType
from anfold._core.runtime.device import Device

# PyTorch's lists for all devices have these in common.
PRODUCTS = """addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d einsum
    inner linear lstm matmul matrix_power mm multi_dot prelu rnn_relu rnn_tanh scaled_dot_product_attention tensordot
    vecdot"""
LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss nll_loss poisson_nll_loss prod
    smooth_l1_loss soft_margin_loss triplet_margin_loss"""


class AutocastRules(NamedTuple):
    """In which precision the public functions run on one device, by their names."""

    default: DType
    lowered: frozenset[str]  # run in the autocast dtype
    full: frozenset[str]  # run in float32
    widest: frozenset[str]  # run in the dtype of their widest operand


def names(*texts: str) -> frozenset[str]:
    return frozenset(" ".join(texts).split())


class Autocast(frozenset[tuple[Device, DType]]):
    """The devices where autocast is on, each with the dtype of its products."""

    __slots__ = ()

    def dtype_on(self, device: Device) -> DType | None:
        for each, dtype in self:
            if each is device:
                return dtype
        return None
