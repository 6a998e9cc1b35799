"""The layers that multiply one signal by another."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.networks import copy_model_state

from ldct_ext.networks import UNet
from ldct_ext.networks.gates import GiveBack, SkipGate


@given(st.lists(st.integers(2, 6), min_size=1, max_size=3), st.booleans(), st.booleans(), st.integers(1, 40))
def test_gates_added_to_a_trained_network_start_by_leaving_its_first_output_alone(widths, bilinear, full, size):
    torch.manual_seed(0)
    settings = {"out_channels": 2, "bilinear": bilinear, "full_resolution": full}
    plain, gated = UNet(3, widths, **settings), UNet(3, widths, gated=True, **settings)
    torch.nn.init.normal_(plain.head.weight)
    copy_model_state(gated, plain)
    inputs = torch.randn(2, 3, size, 24), torch.zeros(1)
    assert plain(*inputs).any() and torch.allclose(gated(*inputs)[:, 0], plain(*inputs)[:, 0], atol=1e-5)


def test_a_skip_connection_is_shut_or_doubled_from_place_to_place():
    gate, skip = SkipGate(1, 1), torch.randn(1, 1, 4, 16)
    torch.nn.init.constant_(gate.logits.weight, 20)
    result = gate(skip, torch.tensor([-1.0, 1.0]).repeat_interleave(4).expand(1, 1, 2, 8))
    assert not result[..., :6].any() and torch.equal(result[..., 10:], 2 * skip[..., 10:])


@pytest.mark.parametrize(("lesion", "grain", "wanted"), [(-30, -30, -10), (0, -30, -6), (30, -30, -2), (-30, 30, 0)])
def test_the_second_output_gives_back_a_correction_and_a_share_of_the_noise(lesion, grain, wanted):
    give_back = GiveBack(1)
    give_back.logits.bias.data = torch.tensor([lesion, grain]).float()
    result = give_back(torch.tensor([-10.0, -6.0]).view(1, 2, 1, 1).expand(1, 2, 2, 2), torch.ones(1, 1, 1, 1))
    assert result[0, :, 0, 0].tolist() == pytest.approx([-10, wanted], abs=1e-4)
