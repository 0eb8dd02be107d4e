from lakehouse_tests.model.episode import Episode, Tally

SEED = 113  # draws a failed audit, a rollback, edits and an outside write within its 25 steps


def test_the_warehouse_agrees_with_the_model_after_every_step(jvm, tmp_path):
    episode, tally = Episode(tmp_path, SEED), Tally()
    try:
        episode.run(25, tally)
    finally:
        print(*episode.story, sep="\n")
    assert tally.counts["sync"] > 1
