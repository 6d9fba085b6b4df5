import re
from pathlib import Path

import hypothesis
import pytest
from hypothesis.stateful import run_state_machine_as_test

import kvcache as kv
from kvcache import conformance
from kvcache.conformance import Chunk, DeviceError, Refused, SchedulerAdapter, Setup
from kvcache.conformance.schedulers.host import host_for
from tests.conformance import toy_scheduler
from tests.conformance.toy_scheduler import ToyScheduler, with_fault
from tests.support import slow

FAULTS = {
    "work in flight": [
        "a cancel publishes what its pass in flight was to write",
        "a cancelled pass publishes freed blocks",
        "a cancel leaks what its pass in flight writes to",
        "a hit on a running request's block takes no reference",
        "a pass in flight gets the table of its slot's next owner",
        "a load overtakes a finished request's pass",
        "the pass behind a failed one is trusted",
    ],
    "offloading": [
        "a block is stored before its pass has run",
        "a block is reused while it is stored",
        "blocks are freed while a load writes to them",
        "an offloaded block is evicted while it is loaded",
        "a failed store is offered",
        "a failed load is used",
        "a failed load is waited for for ever",
        "a failed load leaks its blocks",
    ],
    "preemption": [
        "a preemption frees its blocks twice",
        "a request that is taken out of a pass publishes its chunk",
        "a request that is taken out of a pass is lost",
        "a resumed request trusts the state in its slot",
        "a resumed request computes only its prompt again",
        "a token from before a preemption is sent twice",
    ],
    "drafts": [
        "an accepted branch is not moved",
        "the drafter's rows of an accepted branch are not moved",
        "a tree's state is picked as a chain's",
        "a block's key leaves out the token that the drafter saw",
        "no room is kept for the drafter's guesses",
        "drafts are sent after the stop",
    ],
    "reloads": [
        "a reload keeps the cached blocks",
        "a reload keeps the offloaded blocks",
        "a store in flight outlives a reload",
        "running requests publish old rows after a reload",
        "a reloaded adapter keeps its name",
    ],
}
EVERY_FAULT = [fault for faults in FAULTS.values() for fault in faults]


def test_every_planted_fault_is_listed():
    planted = re.findall(r'bug\(\s*"(.*?)"', Path(toy_scheduler.__file__).read_text())
    assert sorted(planted) == sorted(EVERY_FAULT)


@pytest.mark.parametrize(("seed", "examples"), [(0, 30), slow(1, 100), slow(2, 100)])
def test_the_engine_passes_without_its_faults(seed, examples):
    report = conformance.check(ToyScheduler, seed=seed, examples=examples, isolate=False)
    assert not report.findings, report
    assert not [gap for gap in report.not_checked if "never" in gap]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "seed"),
    [(fault, 0) for fault in EVERY_FAULT]
    + [(faults[0], seed) for faults in FAULTS.values() for seed in (1, 2)],
)
def test_a_planted_fault_is_caught(fault, seed, monkeypatch):
    monkeypatch.setattr(conformance.search, "_SHRINKING", 0)  # only finding is at stake
    (finding,) = conformance.check(with_fault(fault), seed=seed, max_findings=1).findings
    conformance.replay(ToyScheduler, finding.setup, finding.operations, isolate=False)


class Unmoved(ToyScheduler):
    fault = "an accepted branch is not moved"


def test_a_finding_is_shrunk_names_the_wrong_read_and_fails_in_a_new_process():
    (finding,) = conformance.check(Unmoved, max_findings=1).findings
    assert [name for name, *_ in finding.operations] == ["submit", "drain"]
    assert (finding.rule, finding.actual) == ("rows", "a rejected draft of request 0")
    assert finding.reproduced


@pytest.mark.slow
def test_hypothesis_drives_an_engine_too():
    settings = hypothesis.settings(max_examples=5, stateful_step_count=4)
    run_state_machine_as_test(conformance.state_machine(ToyScheduler), settings=settings)


class Idle(SchedulerAdapter):
    setups = (Setup([kv.Attention(1, 8)]),)
    streams = "compute", "load"

    def submit(self, request, prompt, max_tokens):
        self.last = request

    def tick(self):
        pass


def variant(**attributes):
    return type("Variant", (Idle,), attributes)


def host_with_request(*layers):
    """Request 0 has the prompt 10 to 13, and the answer 14, 15, 16."""
    host = host_for(Idle)(Setup(layers or [kv.Attention(1, 8)]))
    host.submit(0, [10, 11, 12, 13], [14, 15, 16], {})
    return host, host.oracle


def test_a_wrong_read_is_a_fault_only_once_its_token_is_sent():
    _, oracle = host_with_request()
    (sample,) = oracle.forward([Chunk(0, 3, [13], {0: "abcd"})])
    assert not oracle.problem
    oracle.reply(0, sample.tokens)
    assert oracle.problem.rule == "rows"
    assert "cell 'a'" in oracle.problem.message


def test_a_cancelled_client_hears_nothing():
    host, oracle = host_with_request()
    host.scheduler.cancel = lambda request: None
    host.cancel(0)
    oracle.reply(0, [99])
    assert not oracle.problem


def test_only_the_branch_that_the_model_would_take_is_accepted():
    _, oracle = host_with_request()
    tree = {"drafts": [9, 14, 15, 15], "parents": [-1, -1, 0, 1]}
    assert oracle.forward([Chunk(0, 0, [10, 11, 12, 13], {0: "abcdefgh"}, **tree)]) == [
        ([14, 15, 16], [1, 3])
    ]


@pytest.mark.parametrize(("reads_first", "is_right"), [([0], True), ([], False)])
def test_a_ring_buffer_is_right_only_if_it_reads_first(reads_first, is_right):
    _, oracle = host_with_request(kv.Attention(1, 8, window=2))
    oracle.forward([Chunk(0, 0, [10, 11], {0: "ab"})])
    chunk = Chunk(0, 2, [12, 13], {0: "bab"}, writes={0: "ab"})
    (sample,) = oracle.forward([chunk], reads_first=reads_first)
    assert (sample.tokens == [14]) == is_right


def test_a_slow_stream_is_overtaken_unless_it_is_waited_for():
    (host, oracle), order = host_with_request(), []
    host.delay("compute", 2)
    oracle.launch(lambda: order.append("pass"))
    oracle.launch(lambda: order.append("first load"), "load")
    second = oracle.launch(lambda: order.append("second load"), "load", after=["compute"])
    host.tick(1)
    assert (order, second.done()) == (["first load"], False)
    host.tick(1)
    assert order == ["first load", "pass", "second load"]
    host.fail("compute")
    with pytest.raises(DeviceError):
        oracle.launch(lambda: None).result()


def refuse(self, request, prompt, max_tokens):
    raise Refused("full")


def test_an_engine_that_serves_nobody_does_not_look_sound():
    report = conformance.check(variant(submit=refuse), examples=2)
    assert any("an answer" in gap and "never happened" in gap for gap in report.not_checked)
    promising = variant(submit=refuse, setups=[Setup([kv.Attention(1, 8)], promises=["room"])])
    for adapter, rule in ((promising, "room"), (variant(), "progress")):
        assert [each.rule for each in conformance.check(adapter, examples=1).findings] == [rule]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"tick": SchedulerAdapter.tick}, "needs the methods submit and tick"),
        ({"submit": lambda self, request: None}, "submit must take"),
        ({"cancel": lambda self: None}, r"cancel must take \(self, request\)"),
        ({"may_fail": ["disk"]}, "may_fail"),
        ({"tick": lambda self: self.oracle.launch(print, "disk")}, "'disk' is not one of"),
        ({"tick": lambda self: self.oracle.reply("0", [])}, "'0' is not a number"),
        ({"tick": lambda self: self.oracle.forward([Chunk(self.last, 0, [1])])}, "layers"),
    ],
)
def test_an_adapters_slip_is_an_error_and_never_a_finding(attributes, message):
    with pytest.raises(kv.InvalidInputError, match=message):
        conformance.check(variant(**attributes))
