"""The prediction of what fits, against simulated memory."""

import random

import pytest

from lightning_stability.memory.micro_batches.sizes import Sizes, divide, to_configure


def run(sizes, batches, fits):
    """Each batch is `(rows, length)`. Return, for each, its micro-batches and whether any try failed."""
    history = []
    for step, (rows, length) in enumerate(batches):
        size, failed = rows * length, False
        micro_batches = sizes.plan(size, rows) if size > sizes.bound else 1
        if micro_batches == 1 and fits(step, rows, length):
            sizes.whole_fitted(size)
        elif failed := micro_batches == 1:
            sizes.whole_failed(size)
            micro_batches = sizes.micro_batches(size, rows)
        while micro_batches > 1 and not fits(step, piece := -(-rows // micro_batches), length):
            assert piece > 1
            sizes.micro_batch_failed(piece * length, piece)
            micro_batches, failed = max(micro_batches + 1, sizes.micro_batches(size, rows)), True
        if micro_batches > 1:
            sizes.micro_batch_fitted(piece * length, piece)
        sizes.settled = True
        history.append((micro_batches, failed))
    return history


def failures(history):
    return sum(failed for _, failed in history) / len(history)


@pytest.mark.parametrize("power", [1, 2], ids=["linear", "quadratic"])
@pytest.mark.parametrize("varying", [False, True], ids=["fixed", "varying"])
def test_where_nothing_fits_whole_few_steps_fail_and_fewer_later(power, varying):
    for seed in range(40):
        chance = random.Random(seed)
        rows, longest = chance.randint(16, 128), chance.randint(50, 500)
        room = longest**power * chance.uniform(1, rows / 5)
        batches = [(rows, chance.randint(longest // 2 if varying else longest, longest)) for _ in range(1000)]
        history = run(sizes := Sizes(), batches, lambda _, rows, length, room=room: rows * length**power <= room)
        assert failures(history[:100]) <= 0.15, seed
        assert failures(history[200:]) <= 0.05, seed
        assert sizes.shrunk is None, seed
        fewest = sum(-(-rows // int(room // length**power)) for rows, length in batches)
        assert sum(micro_batches for micro_batches, _ in history) <= 2 * fewest, seed


def test_only_the_long_batches_are_split():
    for seed in range(40):
        chance = random.Random(seed)
        batches = [(32, int(chance.lognormvariate(4, 0.4))) for _ in range(1000)]
        room = 32 * sorted(length for _, length in batches)[900]
        history = run(Sizes(), batches, lambda _, rows, length, room=room: rows * length <= room)
        assert failures(history) <= 0.02, seed
        assert sum(micro_batches > 1 for micro_batches, _ in history) <= 150, seed


@pytest.mark.parametrize("shortage", [1, 10, 500])
def test_batches_are_whole_again_when_there_is_room(shortage):
    history = run(Sizes(), [(64, 10)] * 800, lambda step, rows, _: rows <= 5 or not 20 <= step < 20 + shortage)
    assert {micro_batches for micro_batches, _ in history[20 + shortage + min(20 * shortage, 75) :]} == {1}


def test_room_that_dwindles_is_noticed():
    run(sizes := Sizes(), [(64, 10)] * 300, lambda step, rows, _: rows <= 40 - step / 8)
    assert sizes.shrunk is not None and sizes.shrunk[1] <= sizes.shrunk[0] / 2


def test_a_resumed_run_goes_on_as_it_would_have():
    batches, resumed = [(48, 10 + step % 7) for step in range(100)], Sizes()

    def fits(_, rows, length):
        return rows * length <= 100

    run(sizes := Sizes(), batches, fits)
    resumed.load_state_dict(sizes.state_dict())
    assert run(resumed, batches, fits) == run(sizes, batches, fits)


def test_rows_are_divided_evenly_and_in_order():
    for count in range(1, 30):
        for micro_batches in range(1, count + 1):
            parts = divide(list(range(count)), micro_batches)
            assert [row for part in parts for row in part] == list(range(count))
            assert len(parts) == micro_batches and 0 <= len(parts[0]) - len(parts[-1]) <= 1


@pytest.mark.parametrize(("rows", "piece", "advice"), [(32, 11, (8, 4)), (12, 6, (6, 2)), (13, 5, (5, 3))])
def test_what_to_configure(rows, piece, advice):
    assert to_configure(rows, piece) == advice


def test_one_batch_of_very_long_rows_does_not_shrink_the_pieces_of_the_others():
    batches = [(64, 80 if step == 20 else 10) for step in range(40)]
    history = run(Sizes(), batches, lambda _, rows, length: rows * length**1.5 <= 16 * 10**1.5 * 1.5)
    assert history[20][0] == 64 and history[21][0] <= history[19][0] + 2
