import pytest
from batch_datasets import Cursor, Noisy, Stream
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tensorkeep import Batches

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital", "ignore:.*pin_memory", "ignore:This DataLoader will create"
)


@pytest.mark.parametrize("length", [1, 4, 64, 65, 128])
def test_next_finishes_an_epoch_with_its_last_batch(length):
    batches = Batches(DataLoader(range(length)))
    for done in range(1, 2 * length + 1):
        next(batches)
        assert batches.epoch == done // length


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("dataset", [Noisy, Cursor, lambda: Cursor(rewinds=False), Stream])
def test_an_epoch_loop_validates_each_epoch_once_wherever_it_stops(kind, dataset):
    def run(batches):
        while batches.epoch < 2:
            for batch in batches.rest_of_epoch():
                yield batch.tolist(), batches.state_dict()
            yield "validate", batches.state_dict()

    events, states = zip(*run(Batches(kind(dataset(), 3))), strict=True)
    assert [step for step, event in enumerate(events) if event == "validate"] == [4, 9]
    for step, state in enumerate(states):
        resumed = Batches(kind(dataset(), 3))
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert tuple(event for event, _ in run(resumed)) == events[step + 1 :]


@pytest.mark.parametrize(("length", "rounds"), [(4, 2), (5, 3)])
def test_next_inside_the_loop_does_not_prolong_the_epoch(length, rounds):
    batches = Batches(DataLoader(range(length)))
    assert len([next(batches) for _ in batches.rest_of_epoch()]) == rounds
    assert batches.epoch == 1
