from benchmarks.kills import campaign


def test_kills_at_random_moments_change_nothing(tmp_path):
    tally = campaign(tmp_path, kills=20)
    assert (tally["kills"], tally["mismatches"], tally["warnings"]) == (20, 0, 0)
