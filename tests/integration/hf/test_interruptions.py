"""A Ctrl-C at any line of `kvcache/hf/`, or a fork at any time, leaves model and cache right."""

import collections
import faulthandler
import functools
import itertools
import multiprocessing
import shutil
import sys
import threading
from pathlib import Path
from random import Random

import pytest

import kvcache as kv
from tests.core.test_interruptions import tracing
from tests.integration.hf.models import F32, assert_alike, generate, ids, padded, tiny
from tests.integration.hf.test_images import request, tiny_vision
from tests.integration.hf.test_store import store_as_738cd01

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore:the model has a"),
    pytest.mark.filterwarnings("ignore:attach.model. did nothing"),
]

FOLDER = str(Path(kv.hf.__file__).parent)
SHORT = {"max_new_tokens": 2}
SMALL = {"num_hidden_layers": 2}
MODELS = {
    "full": lambda: tiny("llama", **SMALL),
    "hybrid": lambda: tiny(
        "qwen3_5_text", **SMALL, layer_types=["linear_attention", "full_attention"]
    ),
    "latent": lambda: tiny("deepseek_v3", num_hidden_layers=1),
    "vision": lambda: tiny_vision("qwen3_vl"),
}


def beams(model):
    return generate(model, **padded(ids(9), ids(5, 1)), **SHORT, num_beams=2).logits


def drafts(model):
    return generate(model, ids(4).repeat(1, 3), max_new_tokens=3, prompt_lookup_num_tokens=2).logits


def greedy(model):
    return generate(model, ids(40), **SHORT).logits


def image(model):
    return generate(model, **request("qwen3_vl", [ids(3), 1, ids(2)]), **SHORT).logits


def hooked(model):
    with model.model.norm.register_forward_hook(lambda module, given, out: out + 1):
        return greedy(model)


def loop(model):
    """A hand-written loop, which goes on with the same cache from wherever it was stopped."""
    text = ids(12)
    if (cache := CACHES.get(model)) is None:
        cache = CACHES[model] = model(text[:, :8]).cache
    if cache.get_seq_length() == 12:
        cache.crop(-2)
    for at in range(cache.get_seq_length(), 12):
        logits = model(text[:, [at]], cache=cache).logits
    return logits


CACHES = {}
# A case is a model, a call, and a store or none. Each is swept from before `attach` to after the
# `with`, at the lines that the cases before it do not run.
CASES = {
    "generate": ("full", beams, False),
    "forward": ("full", loop, False),
    "hooks": ("full", hooked, False),
    "store": ("full", greedy, True),
    "trial and drafts": ("hybrid", drafts, False),
    "latent": ("latent", greedy, False),
    "images": ("vision", image, False),
}
# In these, a line leaves another state behind each time that it is run, or in each kind of call.
EVERY_TIME = ("cleanup.py", "switch.py")
EVERY_CALL = ("attachment.py", "batch.py", "outputs.py", "identity.py")
PARTS = 2


def state_of(model):
    import torch

    configs = [dict(vars(each.config)) for each in model.modules() if hasattr(each, "config")]
    return dict(vars(model)), configs, torch.is_grad_enabled(), torch.get_default_device()


class Case:
    def __init__(self, name, folder):
        kind, self.call, has_store = CASES[name]
        self.model, self.folder = MODELS[kind](), folder
        self.settings = F32 | {"capacity": 128}
        if has_store:
            store_as_738cd01(self.model, folder / "older", model_id="mine", capacity=128)
            self.settings |= {"model_id": "mine", "store": folder / "store", "store_timeout": 60}
        CACHES.clear()
        self.stock = loop(self.model) if self.call is loop else self.call(self.model)
        self.before = state_of(self.model)

    def run(self, on_line, folder=FOLDER):
        """Attach, call and leave. After a Ctrl-C in the call, call again. Give what was caught."""
        CACHES.clear()
        if store := self.settings.get("store"):
            shutil.rmtree(store, ignore_errors=True)
            shutil.copytree(self.folder / "older", store)
        caught = []

        def in_folder(frame):
            name = frame.f_code.co_name  # Python drops an exception in a finaliser
            if frame.f_code.co_filename.startswith(folder) and name != "__del__":
                on_line(frame)

        try:
            with tracing(in_folder), kv.hf.attach(self.model, **self.settings) as cache:
                try:
                    self.call(self.model)
                except KeyboardInterrupt as error:
                    caught.append(error)  # with its traceback, as a notebook keeps it
                    self.assert_right()
                    cache.check()
                    other_thread = threading.Thread(target=self.assert_right, daemon=True)
                    other_thread.start()
                    other_thread.join()  # the locks are free
        except KeyboardInterrupt as error:
            caught.append(error)
        assert state_of(self.model) == self.before
        return caught

    def assert_right(self):
        import torch

        torch.testing.assert_close(self.call(self.model), self.stock, atol=1e-4, rtol=0)

    def lines(self):
        """By file and line, the times at which it is run."""
        self.run(lambda frame: None)  # imports, compiles and fills what is remembered
        lines, counter = collections.defaultdict(list), itertools.count()
        self.run(lambda frame: lines[place(frame)].append(next(counter)))
        return lines


def place(frame):
    return Path(frame.f_code.co_filename).name, frame.f_lineno


@pytest.fixture(scope="module")
def case_named(tmp_path_factory):
    @functools.cache
    def make(name):
        case = Case(name, tmp_path_factory.mktemp("case"))
        return case, case.lines()

    return make


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("name", CASES)
def test_a_ctrl_c_at_every_line(name, part, case_named):
    case, lines = case_named(name)
    earlier = itertools.takewhile(lambda each: each != name, CASES)
    swept = {line for each in earlier for line in case_named(each)[1]}
    random, points = Random(name), []
    for line, times in sorted(lines.items()):
        if line not in swept or (name == "forward" and line[0] in EVERY_CALL):
            count = min(len(times), 8 if line[0] in EVERY_TIME else 1)
            points += [(line, nth) for nth in random.sample(range(len(times)), count)]
    assert points

    for line, nth in points[part::PARTS]:
        counter = itertools.count()

        def on_line(frame, line=line, nth=nth, counter=counter):
            if frame.f_lineno == line[1] and place(frame) == line and next(counter) == nth:
                raise KeyboardInterrupt

        faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # it has hung
        try:
            assert len(case.run(on_line)) == 1
        except BaseException as failure:
            failure.add_note(f"after a Ctrl-C at {line}, when it had run {nth} times")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
    CACHES.clear()
    case.assert_right()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["generate", "forward", "store"])
def test_a_ctrl_c_at_some_lines_of_the_cache_itself(name, case_named):
    case, package, counter = case_named(name)[0], str(Path(FOLDER).parent), itertools.count()

    def below_hf(on_line):
        return lambda frame: frame.f_code.co_filename.startswith(FOLDER) or on_line()

    case.run(below_hf(lambda: next(counter)), package)
    for when in Random(0).sample(range(next(counter)), 30):
        counter = itertools.count()

        def on_line(when=when, counter=counter):
            if next(counter) == when:
                raise KeyboardInterrupt

        case.run(below_hf(on_line), package)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("where", ["_attention", "_begin", "finish", "_park_all_but"])
@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_a_child_that_is_forked_while_another_thread_generates_works(kind, where):
    import torch

    model, inside, forked = MODELS[kind](), threading.Event(), threading.Event()
    stock, before, results = generate(model, ids(30)), state_of(model), []

    def wait_there(frame):
        if frame.f_code.co_name == where:
            inside.set()
            forked.wait()

    def other_thread():
        with tracing(wait_there):
            results.append(generate(model, ids(30), salt="a", checkpoint_at=[5]))

    def child():
        torch.set_num_threads(1)  # torch's own threads do not survive a fork
        for _ in range(2):
            assert_alike(generate(model, ids(30)), stock)
        assert cache.stats().reused_tokens == 29
        assert not any(pool.used for pool in cache.stats().pools)
        attached.close()
        assert state_of(model) == before

    with (attached := kv.hf.attach(model, **F32)) as cache:
        (thread := threading.Thread(target=other_thread)).start()
        inside.wait()
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        forked.set()
        thread.join()
        process.join(120)
        process.kill()
    assert process.exitcode == 0
    assert_alike(results[0], stock)
