from hypothesis import given
from hypothesis import strategies as st

from paddle_ucx.training.placement import IDLE, OTHER, SHARE, TRAINED, Holding, place

HOLDINGS = st.builds(
    Holding,
    st.sampled_from("xyz"),
    st.sampled_from([SHARE, TRAINED, IDLE, OTHER]),
    st.integers(0, 1),
    st.just(4),
)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), HOLDINGS), min_size=1, max_size=4))
def test_every_rank_gets_back_its_own_values_and_each_is_written_once(by_rank):
    plan = place(dict(enumerate(by_rank)))
    written = set()
    for rank, held in enumerate(by_rank):
        for key, holding in held.items():
            writer = ((plan["index"] or {}) | plan["own"][str(rank)])[key]
            assert by_rank[writer][key].digest == holding.digest
            written.add((key, writer))
            if holding.role == TRAINED and plan["index"] is not None:
                assert plan["index"][key] == writer
    assert len(written) == len({(key, one.digest) for held in by_rank for key, one in held.items()})


def test_a_shared_layer_is_indexed_from_the_stage_that_trains_it():
    plan = place({0: {"bias": Holding("zeros", IDLE, 0, 4)}, 1: {"bias": Holding("moved", TRAINED, 1, 4)}})
    assert (plan["index"], plan["own"]) == ({"bias": 1}, {"0": {"bias": 0}, "1": {}})
