import re
from dataclasses import replace
from pathlib import Path

import pytest

from kvcache.exercises import EXERCISES, program, sources
from kvcache.exercises.broken import FAULTS
from kvcache.exercises.marking import mark
from kvcache.exercises.steps import STEPS

NAMES = [step.name for step in STEPS]
QUICK_AND_WHOLE = [2, pytest.param(None, marks=pytest.mark.slow)]


def last_mark(name, source, examples=None):
    step = EXERCISES[name].step
    trials = [replace(trial, examples=examples or trial.examples) for trial in step.trials]
    return list(mark(replace(step, trials=trials), source, "mine.py"))[-1]


def edited(name, old, new):
    solution = EXERCISES[name].solution()
    assert solution.count(old) == 1
    return solution.replace(old, new)


@pytest.mark.parametrize("examples", QUICK_AND_WHOLE)
@pytest.mark.parametrize("name", NAMES)
def test_a_solution_passes(name, examples):
    result = last_mark(name, EXERCISES[name].solution(), examples)
    assert (result.rule, result.problem) == (None, "")
    assert "random runs" in result.goal


FAILURES = {
    "attention": ("crash", "a TODO left"),
    "pages": ("crash", "a TODO left"),
    "forking": ("crash", "a TODO left"),
    "hashes": ("reuse", "B reused 0 tokens, and should have reused at least 8"),
    "eviction": ("goal", "refused B, though there is room"),
    "windows": ("goal", "refused E.* its token 10 sees no token before 4"),
    "state": ("state", "A needs the state after its own token 0. It has no slot"),
    "in-flight": ("crash", "schedule gave A0-5, but A has a chunk in flight"),
    "resend": ("hit", "B reused 8 tokens, and should have reused at most 7"),
    "tenants": ("hit", "C reused 4 tokens, and should have reused at most 0"),
    "twins": ("rows", "D reads the wrong row for its token 0. .* the row is C"),
    "lost-rows": ("crash", "token 3, but its table has no entry 0. .* 7, its token 9 still sees"),
    "hybrid": ("state", "after its own token 11. .* after A7"),
    "overwritten": ("rows", r"Expected: the row for token \d+ of B\nActual: .* of A"),
}


@pytest.mark.parametrize("name", EXERCISES)
def test_a_starter_or_a_broken_cache_fails_for_its_own_reason(name):
    result, (rule, problem) = last_mark(name, EXERCISES[name].starter()), FAILURES[name]
    assert result.rule == rule
    assert re.search(problem, result.problem, re.IGNORECASE)
    assert 0 < len(result.picture.splitlines()) < 60
    assert max(map(len, result.picture.splitlines())) <= 80


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_broken_cache_has_each_edit_once_and_is_in_the_guide(fault):
    assert all(EXERCISES[fault.name].solution().count(right) == 1 for right in fault.edits)
    guide = (Path(__file__).parents[2] / "docs" / "guide" / "README.md").read_text("utf-8")
    row = f"| `{fault.name}` | {fault.step} | {fault.symptom} | [{fault.engine}]({fault.link}) |"
    assert row in guide


@pytest.mark.parametrize("name", NAMES)
def test_each_todo_is_shown_and_is_needed_to_pass(name):
    exercise = EXERCISES[name]
    text, number = sources.joined(exercise.step.modules), exercise.number
    tasks = list(re.finditer(f"# step {number}: ", text))
    assert exercise.starter().count("# TODO: ") == len(tasks) > 1
    assert not re.search(r"# (step \d|from step|end\b)|solutions", exercise.starter())
    comments = re.sub(r"\n *# (?!TODO)", " ", exercise.starter())
    assert all(hint.endswith((".", "?")) for hint in re.findall("# TODO: .*", comments))
    assert not re.search(r"^ *# [a-z]", exercise.solution(), re.MULTILINE)  # the end of a hint
    for task in tasks:  # it is left out as a later step's would be
        without = f"{text[: task.start()]}# step 9: {text[task.end() :]}"
        result = last_mark(name, sources.cut(without, number, solved=True), examples=2)
        assert result.rule, text[task.start() :].partition("\n")[0]


def lazy(name, method, body):
    """A solution in which one method does less. `base` is the solution's class."""
    owner = method.partition(".")[0]
    signature = method.partition(".")[2]
    override = f"base = {owner}\nclass {owner}(base):\n  def {signature}:\n    {body}\n"
    return pytest.param(name, EXERCISES[name].solution() + override, id=f"{name}-{body[:30]}")


COPY_ALL = """table = self.table(seq)
    shared = [n for n in table if self.pool.refs[table[n]] > 1]
    if len(shared) + -(-count // self.page_size) > self.pool.room():
      return base.reserve(self, seq, count)  # it shares only when it must
    copies = list(zip([table[n] for n in shared], self.pool.allocate(len(shared))))
    for n, (old, new) in zip(shared, copies):
      self.pool.drop(old); table[n] = new
    return copies + base.reserve(self, seq, count)"""
FLUSH = """if len(self.free) < count <= self.room():
      self.free += base.allocate(self, self.room())
    return base.allocate(self, count)"""
NEWEST_FIRST = """self.cached.reverse()
    try: return base.allocate(self, count)
    finally: self.cached.reverse()"""
LAZY = [
    lazy("attention", "Cache.attend(self, seq, q)", "return self.values[seq][-len(q) :]"),
    *(lazy(n, "Cache.reserve(self, seq, count)", "raise CacheFullError") for n in NAMES[1:5]),
    *(lazy(n, "Pool.allocate(self, count)", "raise CacheFullError") for n in NAMES[5:]),
    lazy("pages", "Pool.allocate(self, count)", "return [0] * count"),
    lazy("forking", "Cache.fork(self, seq, new)", "raise CacheFullError"),
    lazy("forking", "Cache.reserve(self, seq, count)", COPY_ALL),
    lazy("hashes", "Cache.reserve(self, seq, count)", COPY_ALL),
    lazy("hashes", "Cache.reuse(self, *_)", "return 0"),
    lazy("eviction", "Cache.reuse(self, *_)", "return 0"),
    lazy("eviction", "Pool.allocate(self, count)", FLUSH),
    lazy("eviction", "Pool.allocate(self, count)", NEWEST_FIRST),
    lazy("eviction", "Scheduler.admit(self)", "self.running or base.admit(self)"),
    lazy("windows", "WindowCache.first_needed(self, length)", "return 0"),
    lazy("windows", "WindowCache.reuse(self, *given)", "return Cache.reuse(self, *given)"),
    lazy("state", "HybridCache.reuse(self, *_)", "return 0"),
    lazy("in-flight", "Scheduler.schedule(s)", "return [] if s.in_flight else base.schedule(s)"),
    lazy("in-flight", "Scheduler.cancel(self, seq)", "pass"),
]


@pytest.mark.parametrize(("name", "source"), LAZY)
def test_a_lazy_answer_fails(name, source):
    result = last_mark(name, source, examples=2)
    assert result.rule
    if result.rule == "crash":  # and not by a slip in this test
        assert re.search("fork raised CacheFull|in the same cell|client has gone", result.problem)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "said"),
    [
        ("attention", " / self.dim**0.5", "", "A's token 1, counting from 0. Its scores were not"),
        (
            "pages",
            "(start + count - 1)",
            "(start + count)",
            "needs: 0. Pages that no table lists: 0",
        ),
        ("forking", "dict(old.table)", "old.table", "B reads the wrong row"),
        ("forking", "(table[number], page)", "(page, table[number])", "reads the wrong row"),
        ("forking", "self.pool.refs[table[first]] > 1", "True", "refused C, though there is room"),
        ("hashes", "digest(name, ", "digest(sequence.salt, sequence.lora, ", "reused at most 4"),
        ("eviction", "del self.by_name[self.names.pop(evicted)]", "pass", "reads the wrong row"),
        ("eviction", "self.running[-1]", "self.running[0]", "and also preempted it"),
        ("windows", "length + 1 - self.window", "length + 2 - self.window", "needs a cell"),
        ("state", "self.page_size == 0:", "self.page_size < self.length(seq):", "needs the state"),
    ],
)
def test_a_common_mistake_is_explained(name, right, wrong, said):
    assert said in last_mark(name, edited(name, right, wrong), examples=8).problem


RETURNS_ONLY = "        return 4 * len(sequence.table)\n        prompt[:"


@pytest.mark.parametrize(
    ("name", "right", "wrong", "said"),
    [
        ("hashes", "(sequence.salt, s", "(str(sequence.salt) + '%s' % s", "at most 0"),
        ("hashes", "        sequence.tokens = prompt[:", RETURNS_ONLY, "but length('B') is 0"),
        ("eviction", "self.waiting.insert(0, victim)", "pass", "B never ended. schedule gives no"),
        ("eviction", "self.cache.reuse(", "(", "B's first chunk began at its token 0"),
        ("eviction", "start + self.chunk_size]", "]", "A0-13, which is longer than chunk_size"),
        ("windows", "length + 1 - self.window", "length - self.window", "refused E"),
        ("windows", "    " * 5 + "self.pool.hold(", "    " * 5 + "(", "B reads the wrong row"),
        ("state", "self.states.hold(self.source[new])", "pass", "slot 0, which still has B's"),
        ("state", "self.states.drop(self.source[seq])", "pass", "Slots that nobody holds: 15"),
        ("in-flight", "add(seq)\n            return", "copy()", "A was released while"),
        ("in-flight", "Chunk(seq, start,", "(seq, start,", "A chunk has .seq, .start"),
    ],
)
def test_a_drill_shows_a_subtle_mistake_before_any_random_run(name, right, wrong, said):
    source = edited(name, right, wrong)
    result = last_mark(name, source, examples=1)
    assert "random runs" not in result.goal
    assert said in result.problem


def test_a_wrong_mask_is_told_which_tokens_it_saw():
    sees_all = "return [base.attend(self, seq, query[None])[0] for query in q]"
    source = EXERCISES["attention"].solution()
    source += f"base = Cache\nclass Cache(base):\n  def attend(self, seq, q):\n    {sees_all}\n"
    assert "It saw tokens 0 to 2, and should see token 0." in last_mark("attention", source).problem


def test_a_picture_gives_the_sizes_and_names_the_salt_and_adapter():
    picture = last_mark("tenants", EXERCISES["tenants"].starter()).picture
    assert picture.startswith("Cache(pages=8, page_size=4)\n")
    assert "salt=None, lora='x') -> 4" in picture


OTHERS = """
from tests.exercises import other_answers
Cache = other_answers.{}
WindowCache = lambda pages, size, window: Cache(pages, size, window=window)
HybridCache = lambda pages, size, slots: Cache(pages, size, slots=slots)
"""


@pytest.mark.parametrize("examples", [2, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "design"),
    [*((n, "OnSpec") for n in NAMES[1:7]), *((n, "OnTree") for n in [*NAMES[1:5], NAMES[7]])],
)
def test_a_right_answer_of_another_design_passes(name, design, examples):
    result = last_mark(name, EXERCISES[name].solution() + OTHERS.format(design), examples)
    assert not result.rule, f"{result.goal}\n{result.picture}\n{result.problem}"


def test_a_fault_that_no_drill_shows_is_found_shrunk_and_drawn():
    result = last_mark(
        "pages",
        edited("pages", "(start + count - 1) // self.page_size", "(start + count - 1) // 4"),
    )
    assert "random runs" in result.goal
    assert "needs a cell for its token" in result.problem
    assert result.picture.count("reserve(") == 1


RESERVE = "        table, start = self.table(seq), self.length(seq)\n"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("if True print(1)", r'File "mine.py", line \d+\n.*\n.*\^.*\nSyntaxError'),
        ("table = {}[7]", r"reserve raised KeyError: 7\n.*line \d+, in reserve\n +table = {}\[7\]"),
        ("while True: pass", r"reserve did not return.*\n.*\n +while True: pass"),
        ("for x in (xs := [0]): xs.append(x)", "reserve did not return"),
        ("[0 for _ in iter(int, 1) if False]", "reserve did not return"),
        ("while True:\n         try: 1 / 0\n         except: pass", "reserve did not return"),
        ("self.reserve(seq, count)", "reserve raised RecursionError"),
        ("raise SystemExit(3)", "reserve raised SystemExit: 3"),
        ("return None", r"reserve must return a list of \(from, to\) pages, or \[\]; not None"),
        ("self.table(seq)[0] = 8; return []", "A page in A's table must be .* from 0 to 7, not 8"),
        ("self.table(seq)[0] = [0]; return []", r"must be a whole number .* not \[0\]"),
    ],
)
def test_a_slip_is_put_into_words(line, said, monkeypatch):
    if "did not return" in said:
        monkeypatch.setattr(program, "PATIENCE", 0.2)
    result = last_mark("pages", edited("pages", RESERVE, f"        {line}\n{RESERVE}"))
    assert re.search(said, result.problem)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("", "mine.py needs a class named Cache"),
        ("import no_such_module", "Loading the file raised ModuleNotFoundError"),
        ("class Cache: pass", "Cache raised TypeError"),
        ("class Cache:\n def __init__(self, *_): pass", "Cache needs a method begin"),
    ],
)
def test_a_file_that_is_no_answer_is_told_so(source, said):
    assert said in last_mark("pages", source).problem


def test_what_a_learner_prints_is_shown_beside_its_call(capsys):
    source = edited("pages", RESERVE, f"        print('count is', count); return []\n{RESERVE}")
    assert "reserve('A', 3) -> []\nprinted: count is 3" in last_mark("pages", source).picture
    assert capsys.readouterr().out == ""
