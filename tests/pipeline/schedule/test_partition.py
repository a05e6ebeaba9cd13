import re
from bisect import bisect_right
from itertools import combinations, pairwise
from random import Random

import pytest

from paddle_ucx import PipelineError
from paddle_ucx.pipeline.schedule.partition import LayerCost, evaluate_cut, find_cut
from paddle_ucx.pipeline.schedule.planner import plan_step
from paddle_ucx.pipeline.schedule.simulate import simulate

BLOCK = LayerCost(2, 2, 2, 1, 100, 1000)


def language_model(blocks):
    return [LayerCost(0.1, 0, 0.1, 1, 10, 4000), *[BLOCK] * blocks, LayerCost(8, 8, 8, 0, 400, 4000)]


def random_layers(rng, count):
    times = [0, 1, 1, 2, 2.5, 7]
    return [LayerCost(*rng.choices(times, k=4), rng.randrange(100), rng.randrange(500)) for _ in range(count)]


def keeps_together(boundaries, together):
    stages = ([bisect_right(boundaries, layer) - 1 for layer in group] for group in together)
    return all(len({min(s, len(boundaries) - 2 - s) for s in group}) == 1 for group in stages)


def all_cuts(layers, ranks, count, limit=None):
    inner = combinations(range(1, len(layers)), 2 * ranks - 1)
    return [evaluate_cut(layers, [0, *middle, len(layers)], count, limit) for middle in inner]


@pytest.mark.parametrize("seed", range(24))
def test_it_finds_what_brute_force_finds(seed):
    rng = Random(seed)
    ranks, count = rng.randint(1, 3), rng.randint(1, 7)
    layers = random_layers(rng, 2 * ranks + rng.randint(1, 4))
    together = [rng.sample(range(len(layers)), 2) for _ in range(seed % 3)]
    cuts = [cut for cut in all_cuts(layers, ranks, count) if keeps_together(cut.boundaries, together)]
    if not cuts:
        with pytest.raises(PipelineError, match="keeps each group on one rank"):
            find_cut(layers, ranks, count, together=together)
        return
    least = min(max(cut.peak_bytes) for cut in cuts)
    for limit in None, least, least + 300:
        best = min((cut.step, max(cut.peak_bytes)) for cut in cuts if max(cut.peak_bytes) <= (limit or 10**9))
        cut = find_cut(layers, ranks, count, together=together, memory_limit=limit)
        assert cut in cuts
        assert (cut.step, max(cut.peak_bytes)) == best
    with pytest.raises(PipelineError, match=rf"\({least} bytes\).*more ranks"):
        find_cut(layers, ranks, count, together=together, memory_limit=least - 1)


@pytest.mark.parametrize("seed", range(4))
def test_with_a_limit_on_activations_too(seed):
    layers, limit = random_layers(Random(seed), 7), 3 + seed
    cut = find_cut(layers, 2, 4, max_activations=limit)
    assert cut.step == min(other.step for other in all_cuts(layers, 2, 4, limit))
    assert cut.step == simulate(plan_step(2, 4, costs=cut.costs, max_activations=limit), cut.costs).duration
    with pytest.raises(PipelineError) as refusal:
        find_cut(layers, 2, 4, max_activations=limit, memory_limit=1)
    least = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    assert max(find_cut(layers, 2, 4, max_activations=limit, memory_limit=least).peak_bytes) <= least


def test_a_cut_has_its_stages_costs_and_its_ranks_memory():
    layers = [LayerCost(n, 2 * n, 3 * n, 10 * n, n, 100 * n) for n in range(1, 6)]
    cut = evaluate_cut(layers, [0, 2, 3, 4, 5], 1)
    assert cut.costs[:4] == ((3, 3, 4, 5), (6, 6, 8, 10), (9, 9, 12, 15), (20, 30, 40))
    assert cut.peak_bytes == [808, 707]
    # With two activations, a rank holds one of each stage, however many micro-batches follow.
    assert evaluate_cut(layers, [0, 2, 3, 4, 5], 8, max_activations=2).peak_bytes == [808, 707]


def test_the_rank_with_a_large_head_gets_few_blocks():
    layers, even = language_model(30), list(range(0, 33, 4))
    cut = find_cut(layers, 4, 16)
    sizes = [end - start for start, end in pairwise(cut.boundaries)]
    assert sizes[0] + sizes[-1] - 2 <= 5  # of 30
    assert cut.step < 0.9 * evaluate_cut(layers, even, 16).step
    assert {type(boundary) for boundary in cut.boundaries} == {int}


def test_hundreds_of_layers_are_cut_no_worse_than_at_the_start():
    layers, together = language_model(398), [[0, 399], [30, 340], [99, 100, 101]]
    cut = find_cut(layers, 8, 32, together=together)
    assert keeps_together(cut.boundaries, together)
    assert cut.step < 1.06 * 32 * sum(sum(layer[:3]) for layer in layers) / 8
    assert find_cut(layers, 8, 32, together=together, start=cut.boundaries).step <= cut.step


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([BLOCK] * 3, {}, "from 4 layers.*fewer ranks"),
        ([BLOCK] * 2001, {}, "to 2,000"),
        ([BLOCK] * 3 + [BLOCK._replace(forward=-1)], {}, "layer 3"),
        ([BLOCK] * 5, {"start": [0, 1, 1, 3, 5]}, "5 rising numbers from 0 to 5"),
        ([BLOCK] * 5, {"together": [[0, 5]]}, "from 0 to 4"),
        ([BLOCK] * 4, {"together": [[0, 1]]}, "at most 1"),
        ([BLOCK] * 4, {"max_activations": 1}, "from 2 up"),
    ],
)
def test_bad_arguments_are_explained(layers, options, message):
    with pytest.raises(PipelineError, match=message):
        find_cut(layers, 2, 4, **options)
