"""The optimiser, the rate schedule, the weight average and the check for collapse."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Events
from monai.engines import IterationEvents
from samples import last_checkpoint, train
from torch import nn

import ldct_ext
from ldct_ext.bundle import find_bundle, read_config
from ldct_ext.networks import CBAM
from ldct_ext.workflows.optimizer import Muon, orthogonalised


@given(st.integers(1, 40), st.integers(1, 40), st.floats(1e-4, 1e4))
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(rows, columns, size):
    left, _, right = torch.linalg.svd(torch.randn(rows, columns, generator=torch.manual_seed(0)), full_matrices=False)
    values = left.T @ orthogonalised(size * left * torch.logspace(0, -1.5, len(right)) @ right) @ right.T
    assert torch.allclose(values, values.diag().diag(), atol=1e-3)
    assert values.diag().min() > 0.65 and values.diag().max() < 1.25


def test_hidden_convolutions_follow_muon_and_the_rest_adamw():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 12, 3)).double()
    optimizer, hidden = Muon(network, lr=0.01, momentum=0.9, weight_decay=0.1), network[1].weight
    rest = [weight for weight in network.parameters() if weight is not hidden]
    twins = [weight.detach().clone() for weight in rest]
    adamw = torch.optim.AdamW(twins, 0.01, betas=(0.9, 0.99), weight_decay=0.1)
    wanted, velocity = hidden.detach().clone(), 0
    for _ in range(3):
        for weight in network.parameters():
            weight.grad = torch.randn_like(weight)
        for weight, twin in zip(rest, twins, strict=True):
            twin.grad = weight.grad.clone()
        velocity = 0.9 * velocity + hidden.grad
        nesterov = (hidden.grad + 0.9 * velocity).reshape(12, 144)
        wanted = wanted * (1 - 0.01 * 0.1) - 0.01 * 0.2 * math.sqrt(144) * orthogonalised(nesterov).view_as(wanted)
        optimizer.step()
        adamw.step()
    torch.testing.assert_close([hidden.detach(), *rest], [wanted, *twins])


class History:
    """A handler that notes each step's rate, and the weights before and after it."""

    def attach(self, trainer):
        self.rates, self.weights = [], []
        trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self.note_rate)
        trainer.add_event_handler(Events.STARTED | Events.ITERATION_COMPLETED, self.note_weights)

    def note_rate(self, trainer):
        self.rates.append(trainer.optimizer.param_groups[0]["lr"])

    def note_weights(self, trainer):
        self.weights.append(trainer.network.backbone.head.weight.detach().cpu().clone())


def history_of(routine, folder, *overlays, **settings):
    settings |= {"train#handlers": [{"_target_": f"{__name__}.History"}], "patch_size": 16}
    settings |= {"contrast_weight": 0, "network_def#backbone#out_channels": 1}
    return train("ldct_ddpm", routine, folder, *overlays, **settings).train_handlers[0]


def test_the_rate_warms_up_and_falls_by_a_cosine_and_the_average_is_exponential(tmp_path, routine):
    history = history_of(routine, tmp_path, iterations=40, learning_rate=0.01)
    wanted = [0.01 * n / 4 for n in range(4)] + [0.005 * (1 + math.cos(math.pi * n / 36)) for n in range(36)]
    assert history.rates == pytest.approx(wanted)

    average = history.weights[0]
    for weights in history.weights[1:]:
        average = average + 20 / 40 * (weights - average)
    assert not torch.allclose(average, history.weights[-1], atol=1e-6, rtol=0)
    for saved in (last_checkpoint(tmp_path)["average"], torch.load(tmp_path / "models/model.pt")):
        assert torch.allclose(saved["backbone.head.weight"], average, atol=1e-7)

    longer = history_of(routine, tmp_path, iterations=50, learning_rate=0.01)
    assert longer.rates == pytest.approx([0.005 * (1 + math.cos(math.pi * n / 45)) for n in range(35, 45)])


@pytest.mark.parametrize("share", [0.5, 1])
def test_the_rate_ends_at_its_final_share(tmp_path, routine, share):
    rates = history_of(routine, tmp_path, iterations=9, learning_rate=0.01, final_lr_share=share).rates
    assert rates[0] == max(rates) == 0.01 and min(rates) == rates[-1] == pytest.approx(0.01 * share, rel=0.05)


class ShutGates:
    """A handler that shuts every CBAM's spatial gate."""

    def attach(self, trainer):
        trainer.add_event_handler(Events.STARTED, self.shut)

    def shut(self, trainer):
        for part in trainer.network.modules():
            if isinstance(part, CBAM):
                nn.init.constant_(part.spatial.bias, -200)


@pytest.mark.parametrize("floor", [0, 0.25])
def test_a_shut_gate_stops_the_run_unless_it_has_a_floor(tmp_path, routine, floor):
    settings = {"train#handlers": [{"_target_": f"{__name__}.ShutGates"}], "network_def#backbone#gate_floor": floor}
    handlers = read_config(find_bundle("cecdm") / "configs/train.json")["train"]["standard_handlers"]
    (place,) = (n for n, handler in enumerate(handlers) if "CollapseHandler" in str(handler))
    settings |= {f"train#standard_handlers#{place}#interval": 3, "iterations": 3}
    if floor:
        train("cecdm", routine, tmp_path, **settings)
    else:
        with pytest.raises(ldct_ext.InputError, match="get no gradient"):
            train("cecdm", routine, tmp_path, **settings)
    assert (tmp_path / "models/model.pt").exists() == bool(floor)
