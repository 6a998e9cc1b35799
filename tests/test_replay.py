"""Using each patch in several steps."""

import torch
from ignite.engine import Engine
from monai.engines import IterationEvents
from samples import train

from ldct_ext.workflows.replay import ReplayHandler


class Batches:
    """A handler that notes the labels and spacings that each step trained on."""

    def __init__(self):
        self.seen = []

    def attach(self, trainer):
        trainer.add_event_handler(IterationEvents.FORWARD_COMPLETED, self.note)

    def note(self, trainer):
        self.seen.append(
            torch.cat(
                [trainer.state.output["label"].flatten(1), trainer.state.batch["spacing"].to(trainer.state.device)], 1
            )
        )


def batches_of(routine, folder, **settings):
    settings |= {"train#handlers": [{"_target_": f"{__name__}.Batches"}], "patch_size": 16, "batch_size": 2}
    return train("ldct_ddpm", routine, folder, iterations=12, **settings).train_handlers[0].seen


def test_a_step_has_the_new_batch_and_whole_earlier_ones(tmp_path, routine):
    plain, replayed = batches_of(routine, tmp_path / "once"), batches_of(routine, tmp_path / "thrice", patch_uses=3)
    ages = set()
    for step, batch in enumerate(replayed):
        new, *earlier = batch.split(2)
        assert torch.equal(new, plain[step]) and len(earlier) == 2
        ages |= {next(age for age in range(step + 1) if torch.equal(each, plain[step - age])) for each in earlier}
    assert max(ages) > 3


def test_only_the_latest_batches_are_held():
    handler, trainer = ReplayHandler(uses=20, remembered=3), Engine(lambda _, batch: batch["image"])
    trainer.state.device = "cpu"
    handler.attach(trainer)
    assert set(trainer.run([{"image": torch.tensor([n])} for n in range(10)]).output.tolist()) == {7, 8, 9}
