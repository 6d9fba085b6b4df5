"""transformers' and SGLang's real schedulers under the oracle, as they are and with faults planted.

SGLang takes long to import and patches torch, so one child process runs all that concerns it.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from kvcache import conformance
from kvcache.conformance import targets

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]


def quick_check(target, setups, examples, without=()):
    """A few examples of some set-ups, in this process so that patches hold, with no shrinking."""
    whole = targets.load(target).hosted
    part = type("Part", (whole,), {"setups": [whole.setups[n] for n in setups], "examples": 1})
    options = {"examples": examples, "without": without, "max_findings": 1, "isolate": False}
    with mock.patch("kvcache.conformance.search._SHRINKING", 0):
        return conformance.check(part, **options)


def rules(report):
    return [finding.rule for finding in report.findings]


def never_happened(not_checked):
    (line,) = (line for line in not_checked if line.endswith(": never happened"))
    return line.removesuffix(": never happened")


def test_transformers_is_sound_where_none_of_its_known_faults_is_met(monkeypatch):
    from transformers.generation.continuous_batching.scheduler import Scheduler

    stock = Scheduler.clear_cancelled_requests

    def admitting_again(scheduler):
        """This mends the one that any set-up can meet, by a cancel after a preemption."""
        cancelled = stock(scheduler)
        scheduler.block_new_requests &= not cancelled
        return cancelled

    monkeypatch.setattr(Scheduler, "clear_cancelled_requests", admitting_again)
    report = quick_check("transformers-scheduler", [0, 4, 5, 6], 8, without=["reload_weights"])
    assert not report.findings, report
    assert never_happened(report.not_checked) == "an accepted draft, a rejected draft"


def test_block_hashes_that_forget_their_parents_are_caught_in_transformers(monkeypatch):
    from transformers.generation.continuous_batching.cache_allocators import cache_allocator

    right = cache_allocator.compute_block_hash
    monkeypatch.setattr(cache_allocator, "compute_block_hash", lambda _, ids: right(None, ids))
    assert rules(quick_check("transformers-scheduler", [0], 20, ["reload_weights"])) == ["rows"]


def test_blocks_that_are_offloaded_in_the_wrong_order_are_caught_in_transformers(monkeypatch):
    from transformers.generation.continuous_batching.offloading_manager import OffloadingManager

    right = OffloadingManager._offload_to_cpu

    def reversing(manager, victims, tables):
        for blocks in (blocks for groups in tables.values() for blocks in groups.values()):
            blocks.reverse()
        return right(manager, victims, tables)

    monkeypatch.setattr(OffloadingManager, "_offload_to_cpu", reversing)
    assert rules(quick_check("transformers-scheduler", [4], 20, ["reload_weights"])) == ["rows"]


def submit(request, length, answer):
    return "submit", request, [10 + request] * length, [0] * answer, {}


@pytest.mark.parametrize(
    ("setup", "script", "symptom"),
    [
        (1, [submit(0, 1, 1), submit(1, 4, 2), ("tick", 1), ("cancel", 1)], "KeyError"),
        (0, [submit(0, 8, 33), submit(1, 8, 33), ("tick", 30), ("cancel", 1)], "no request got"),
        (
            0,
            [
                submit(0, 9, 2),
                ("drain",),
                ("reload_weights", None),
                ("submit", 1, [10] * 9, [0], {}),
            ],
            "before a reload",
        ),
    ],
)
def test_the_oracle_sees_the_faults_of_transformers(setup, script, symptom):
    setup = targets.load("transformers-scheduler").hosted.setups[setup]
    with pytest.raises(AssertionError, match=symptom):
        conformance.replay("transformers-scheduler", setup, [*script, ("drain",)], isolate=False)


def test_each_listed_fault_is_confirmed_by_transformers_alone(capsys):
    script = ROOT / "docs" / "findings" / "transformers_scheduler_faults.py"
    assert "kvcache" not in script.read_text()
    runpy.run_path(str(script))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["present"] * 4


def check_sglang():
    targets.load("sglang-scheduler")
    from sglang.srt.managers.overlap_utils import FutureMap
    from sglang.srt.model_executor.model_runner import ModelRunner

    sound = quick_check("sglang-scheduler", range(7), 7)
    results = {"findings": [str(f) for f in sound.findings], "not_checked": sound.not_checked}
    stash = FutureMap.stash
    with mock.patch.object(FutureMap, "stash", lambda m, rows, ids: stash(m, rows.flip(0), ids)):
        results["swapped tokens"] = rules(quick_check("sglang-scheduler", [0], 10))
    with mock.patch.object(ModelRunner, "_maybe_execute_deferred_mamba_cow_and_clear"):
        results["stale states"] = rules(quick_check("sglang-scheduler", [5], 10))
    return results


@pytest.fixture(scope="module")
def sglang():
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venv" / "sglang")}
    command = [sys.executable, "-m", "tests.integration.test_other_schedulers"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_sglang_is_sound_without_mixed_chunks_on_a_mamba_model(sglang):
    assert not sglang["findings"]
    assert any(line.startswith("HiCache, ") for line in sglang["not_checked"])
    assert never_happened(sglang["not_checked"]) == "an accepted draft, a rejected draft"


def test_tokens_that_are_relayed_to_the_wrong_request_are_caught_in_sglang(sglang):
    assert sglang["swapped tokens"] == ["answer"]


def test_states_that_are_neither_cleared_nor_copied_are_caught_in_sglang(sglang):
    assert sglang["stale states"] == ["state"]


if __name__ == "__main__":
    print(json.dumps(check_sglang()))
