import pytest

from lakehouse_tests.model.episode import Episode, Tally

SEED = 3  # draws a new load, late files, a new column, an old cut, rollbacks and an outside write


@pytest.mark.system
def test_the_warehouse_agrees_with_the_model_after_every_step(jvm, tmp_path):
    episode, tally = Episode(tmp_path, SEED), Tally()
    try:
        episode.run(24, tally)
    finally:
        print(*episode.story, sep="\n")
    assert tally.counts["sync"] > 1
