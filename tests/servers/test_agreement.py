from kvcache.servers.agreement import ByLogprobs, Controls, compare
from kvcache.servers.dialects import Choice, Reply


def difference(gaps):
    def reply(shifts):
        return Reply("a" * len(gaps), 1, 1, choices=[Choice("a", {"a": -each}) for each in shifts])

    return compare(reply([0] * len(gaps)), reply(gaps), 1)


def judge(rounding):
    controls = [difference([rounding] * 8)]
    return ByLogprobs(Controls(split=controls, restarted=controls))


def test_the_worst_moment_of_a_long_answer_on_a_4_bit_cache_is_rounding():
    assert judge(0.16).verdict([difference([0.16] * 70 + [0.44] * 8 + [0.16] * 70)] * 3) == "same"
    assert judge(0.16).verdict([difference([0.5] * 150)] * 3) == "wrong"


def test_one_wrong_word_in_a_long_recital_is_no_rounding():
    assert judge(0.06).verdict([difference([0.01] * 120 + [5])] * 3) == "wrong"


def test_one_gross_difference_is_neither_a_finding_nor_forgotten():
    trials = [difference([2] * 8), *[difference([0] * 8)] * 7]
    assert judge(0).verdict(trials) == "unsure"
