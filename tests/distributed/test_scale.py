"""What the ranks exchange, and how that grows with their number."""

import operator

import pytest
import ranks
import torch.distributed as dist
import torch.distributed.fsdp  # noqa: F401 (once, and not in each rank)

from benchmarks.scale import count_on_a_rank, figures
from onward.distributed import World
from onward.errors import InputError


def test_twice_the_ranks_cost_each_rank_little_more(tmp_path):
    def count(size):
        folder, layouts = tmp_path / str(size), ["replicas", "FSDP2"]
        return figures(ranks.results(size, lambda rank: count_on_a_rank(folder, layouts)))

    two, four = count(2), count(4)
    for (layout, event), counts in four.items():
        fewer = two[layout, event]
        for key in ("collectives", "saved", "opened"):
            assert counts[key] == fewer[key], (layout, event, key)
        # A gather of all by all takes 26,000, and a start has two.
        if most := {"log line": 10_000, "save": 20_000, "resume": 75_000}.get(event):
            assert counts["bytes"] < most, (layout, event)
    further = {
        (layout, event): (four[layout, event][key] - two[layout, event][key]) / 2
        for layout in ("replicas", "FSDP2")
        for event, key in (("save", "all saved"), ("resume", "all opened"))
    }
    assert further == {
        ("replicas", "save"): 1,
        ("FSDP2", "save"): 2,
        ("replicas", "resume"): 6,
        ("FSDP2", "resume"): 8,
    }


def test_more_ranks_than_one_machine_has_agree_on_results_and_errors():
    size = 11

    def fail_on(ranks_that_fail):
        if dist.get_rank() in ranks_that_fail:
            raise InputError(f"rank {dist.get_rank()}")

    def main(rank):
        dist.init_process_group("gloo")
        world, texts = World(), [str(other) * 100 * other for other in range(size)]
        assert world.gather(texts[rank]) == texts
        assert world.on_first(lambda: texts) == texts
        assert world.gather_on_first(lambda: texts[rank]) == ([] if rank else texts)
        assert [world.any(rank == other) for other in range(size + 1)] == [True] * size + [False]
        assert world.maxima([rank, -rank, 3]) == [size - 1, 0, 3]
        order = world.combine(lambda: str(rank), lambda a, b: f"({a} {b})")
        assert order == "((((0 1) (2 3)) ((4 5) (6 7))) ((8 9) 10))"
        with pytest.raises(InputError, match=f"rank {10 if rank == 10 else 7}"):
            world.on_all(lambda: fail_on({7, 10}))
        with pytest.raises(InputError, match="rank 0"):
            world.combine(int, operator.add, lambda _: fail_on({0}))
        return world.combine(lambda: rank, operator.add)

    assert ranks.results(size, main) == [55] * size
