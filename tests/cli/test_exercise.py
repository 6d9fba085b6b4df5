import json
from pathlib import Path

import pytest

from kvcache import lessons
from kvcache.exercises.marking import Mark
from kvcache.exercises.steps import STEPS

BROKEN_AT_4 = "resend", "tenants"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_learner_starts_fails_and_passes(cli):
    assert "kvcache exercise start attention" in cli("exercise", "check", "1")[2]
    status, out, _ = cli("exercise", "start", "1")
    assert (status, "step1_attention.py" in out) == (0, True)
    status, out, _ = cli("exercise", "check", "attention")
    assert (status, "There is a TODO left to write" in out) == (1, True)
    Path("step1_attention.py").write_text(cli("exercise", "solution", "attention")[1])
    status, out, _ = cli("exercise", "check", "attention")
    assert (status, out.splitlines()[-1].strip()) == (0, "kvcache explain pages")


def test_a_starter_is_never_written_over_a_file(cli):
    Path("step2_pages.py").write_text("my work")
    status, _, err = cli("exercise", "start", "pages")
    assert (status, "exists" in err) == (2, True)
    assert Path("step2_pages.py").read_text() == "my work"
    assert "check pages again.py" in cli("exercise", "start", "pages", "again.py")[1]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_is_marked_alike_however_it_was_saved(cli, encoding, newline):
    cli("exercise", "start", "pages", "mine.py")
    clean = cli("exercise", "check", "pages", "mine.py")
    Path("mine.py").write_text(Path("mine.py").read_text(), encoding, newline=newline)
    assert cli("exercise", "check", "pages", "mine.py") == clean


def test_json_has_each_goal_and_the_picture(cli):
    assert json.loads(cli("exercise", "start", "twins", "--json")[1])["file"] == "mend_twins.py"
    result = json.loads(cli("exercise", "check", "twins", "--json")[1])
    assert result["passed"] is False
    assert [goal["rule"] for goal in result["goals"]][-2:] == [None, "rows"]
    assert "held by" in result["goals"][-1]["picture"]


@pytest.mark.parametrize(
    "arguments", [["start"], ["start", "9"], ["start", "2", "no/folder.py"], ["check", "2", "."]]
)
def test_bad_input_gets_one_line(cli, arguments):
    status, out, err = cli("exercise", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_each_chapter_has_its_exercise(cli):
    listed = json.loads(cli("exercise", "--json")[1])["exercises"]
    assert list(listed)[:8] == list(lessons.CHAPTERS) == [step.name for step in STEPS]
    assert all(name in cli("exercise")[1] for name in listed)


def test_a_starter_file_names_its_own_exercise(cli):
    cli("exercise", "start", "pages")
    assert cli("exercise", "check", "./step2_pages.py") == cli("exercise", "check", "pages")


def test_a_mended_cache_leads_on_to_the_next(cli, monkeypatch):
    monkeypatch.setattr("kvcache.cli.exercise.mark", lambda *_: [Mark("passes")])
    Path("mine.py").write_text("")
    after_first, after_last = (cli("exercise", "check", n, "mine.py")[1] for n in BROKEN_AT_4)
    assert "start tenants" in after_first
    assert ("start" in after_last, after_last.endswith("explain eviction\n")) == (False, True)


def test_the_lessons_in_a_terminal_lead_to_the_broken_caches(cli):
    out = cli("explain", "hashes")[1]
    assert all(f"kvcache exercise start {name}\n" in out for name in BROKEN_AT_4)
