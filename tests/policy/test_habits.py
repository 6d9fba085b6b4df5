from kvcache.policy.habits import NO_TALLY, FollowUp, Habits, Kind


def test_a_new_habit_takes_over_from_a_longer_past():
    habits, kind = Habits(), Kind(1, 0, 0)
    for how, count in ((FollowUp.NEXT, 1000), (None, 3000), (FollowUp.EDIT, 1000)):
        for _ in range(count):
            habits.note_end(kind)
            if how is not None:
                habits.note_follow_up(kind, how, 1, NO_TALLY)
        chances = habits.chances(kind, NO_TALLY)
        assert sum(chances) < 0.1 if how is None else chances[how] > 0.9
