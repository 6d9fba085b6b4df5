import json

import pytest


@pytest.mark.slow
def test_no_findings_exit_0(cli):
    status, out, _ = cli("check", "self", "--examples", 3, "--seed", 7, "--json")
    report = json.loads(out)
    assert (status, report["findings"], report["examples"], report["seed"]) == (0, [], 3, 7)


def test_a_finding_exits_1_with_all_that_is_needed_to_act(cli):
    status, out, _ = cli("check", "tests.conformance.adapters:OnlyHits", "--json")
    (finding,) = json.loads(out)["findings"]
    assert status == 1
    assert {"rule", "expected", "actual", "seed", "operations", "script"} <= finding.keys()


def test_an_adapter_is_found_in_the_working_directory_which_is_left_clean(
    cli, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text("from tests.conformance.adapters import Bare")
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("check", "mine:Bare")
    assert (status, "no findings" in out, "noisy" in out) == (0, True, False)
    assert {path.name for path in tmp_path.iterdir()} <= {"mine.py", "__pycache__"}


@pytest.mark.parametrize(
    "arguments", [["nonsense"], ["self", "--without", "step"], ["self", "--examples", "0"]]
)
def test_bad_input_gets_one_line(cli, arguments):
    status, out, err = cli("check", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
