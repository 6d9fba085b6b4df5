import hypothesis
import pytest
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.stateful import run_state_machine_as_test

import kvcache as kv
from kvcache import conformance
from tests.conformance import adapters, mutants


def run(adapter, without=(), **settings):
    machine = conformance.state_machine(adapter, without=without)
    run_state_machine_as_test(machine, settings=hypothesis.settings(**settings))


TestPaged = conformance.state_machine(mutants.Paged).TestCase
TestPaged.settings = hypothesis.settings(max_examples=15, stateful_step_count=15)


@pytest.mark.slow
def test_hypothesis_shrinks_a_failure_to_a_script_that_fails_by_itself():
    with pytest.raises(AssertionError, match=r"\[logits\]") as failure:
        run(adapters.OnlyLogits, stateful_step_count=10)
    (script,) = (note for note in failure.value.__notes__ if "replay(" in note)
    assert script.count("\n    (") <= 6
    with pytest.raises(AssertionError, match=r"\[logits\]"):
        exec(script)


def test_a_failure_is_replayed_from_the_database():
    settings = {"database": InMemoryExampleDatabase(), "derandomize": False, "max_examples": 500}
    for phase in (hypothesis.Phase.generate, hypothesis.Phase.reuse):
        with pytest.raises(AssertionError, match=r"\[logits\]"):
            run(adapters.OnlyLogits, phases=[phase], stateful_step_count=10, **settings)


def test_operations_can_be_left_out():
    run(adapters.OnlyLogits, without=["fork"], max_examples=10, stateful_step_count=10)
    with pytest.raises(kv.InvalidInputError, match="cannot leave out"):
        conformance.state_machine(adapters.OnlyLogits, without=["nonsense"])
