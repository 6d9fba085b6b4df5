"""A Ctrl-C or a `MemoryError` at any line of any call leaves no wrong row, hang, leak or bad entry.

The exception is raised from a trace function, so it lands exactly before a chosen line.
"""

import collections
import contextlib
import faulthandler
import functools
import gc
import hashlib
import itertools
import os
import pickle
import signal
import sys
import tempfile
import threading
from pathlib import Path
from random import Random

import pytest

import kvcache as kv
from tests.support import (
    STATE,
    append,
    assert_cold,
    compute,
    normal,
    prefill,
    serve,
    slow,
    snapshot,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

PACKAGE = str(Path(kv.__file__).parent)
FULL, WINDOW = (kv.Attention(1, 32, window=size, rope=kv.Rope(dims=2)) for size in (None, 4))
MODELS = {"full": [FULL], "window": [FULL, WINDOW], "hybrid": [FULL, STATE]}
ERRORS = KeyboardInterrupt, MemoryError
SIZES = {"sequences": 3, "checkpoints": 3, "rewind": 2, "max_batch": 16, "block_size": 8}
STORED, CACHED, OWN, OTHER = (tokens(count, seed) for seed, count in enumerate((20, 20, 12, 6)))
NEW = [7] * 16


def new_cache(model, folder):
    return kv.Cache(MODELS[model], 64, model_id="toy", store=folder, store_timeout=60, **SIZES)


class Scene:
    """A full cache with a store, the sequence that a call is about, and a bystander."""

    def __init__(self, model, folder):
        self.cache = cache = new_cache(model, folder)
        self.file, self.made = Path(folder, "sequence"), []
        for prompt in (STORED, CACHED):
            cache.clear()
            prefill(cache, cache.begin(prompt)).release()
        prefill(cache, cache.begin([9] * 20)).release(keep=False)
        self.bystander = prefill(cache, cache.begin(OTHER))
        self.seq = append(cache, cache.begin(OWN), OWN[:8])
        self.seq.checkpoint()
        prefill(cache, self.seq)
        cache.flush()


def stepping(scene, then):
    scene.step = scene.cache.step({scene.seq: NEW})
    compute(scene.cache, scene.step, {scene.seq: NEW})
    return then


def catching_up(scene):
    scene.seq.release(keep=False)
    scene.seq = scene.cache.begin([*OTHER, 1, 2, 3])
    append(scene.cache, scene.bystander, [1, 2])
    return scene.seq.catch_up


def writing(scene):
    def call():
        compute(scene.cache, scene.step, {scene.seq: NEW})
        scene.step.attend(0, normal(len(NEW), 1, 32))

    scene.step = scene.cache.step({scene.seq: NEW})
    return call


def loading(scene):
    scene.seq.save(scene.file)
    return lambda: scene.made.append(scene.cache.load(scene.file))


def reclaiming(scene):
    append(scene.cache, scene.cache.begin(), [5] * 16)
    append(scene.cache, scene.cache.begin(), [6] * 16)
    scene.cache.step({scene.bystander: [1]})
    return lambda: append(scene.cache, scene.seq, NEW)


def recovering(scene):
    with (
        interrupted_at(("array.py", "release"), KeyboardInterrupt),
        contextlib.suppress(BaseException),
    ):
        scene.seq.truncate(8)
    return scene.cache.stats


# Each prepares a scene, and returns the call to interrupt.
CALLS = {
    "begin": lambda s: lambda: s.made.append(s.cache.begin([*CACHED[:19], 1, 2])),
    "begin from the store": lambda s: lambda: s.made.append(s.cache.begin(STORED)),
    "catch_up": catching_up,
    "step": lambda s: lambda: setattr(s, "step", s.cache.step({s.seq: NEW})),
    "write": writing,
    "commit": lambda s: stepping(s, lambda: s.step.__exit__(None, None, None)),
    "abort": lambda s: stepping(s, lambda: s.step.abort()),
    "fork": lambda s: lambda: s.made.append(s.seq.fork()),
    "checkpoint": lambda s: s.seq.checkpoint,
    "truncate": lambda s: lambda: s.seq.truncate(8),
    "remove": lambda s: lambda: s.seq.remove(1, 2),
    "shift": lambda s: lambda: s.seq.shift(2, None, 1),
    "release": lambda s: lambda: (s.seq.release(), s.cache.flush()),
    "save": lambda s: lambda: s.seq.save(s.file),
    "load": loading,
    "clear": lambda s: s.cache.clear,
    "close": lambda s: s.cache.close,
    "reclaim": reclaiming,
    "recover": recovering,
}
# Calls that mostly run the lines of others. Only their own lines are swept.
MADE_OF = {
    "begin from the store": ["begin"],
    "close": ["release", "clear"],
    "reclaim": ["step", "write", "commit"],
}
CASES = [
    (model, call)
    for model, call in itertools.product(MODELS, CALLS)
    if not (model == "hybrid" and call in ("remove", "shift"))
]


@contextlib.contextmanager
def tracing(on_line):
    def trace(frame, event, argument):
        if event == "line":
            on_line(frame)
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        yield
    finally:
        sys.settrace(None)


def interrupted_at(where, error):
    """Raise `error` at the `where`-th line that is run, or in the function (file, name)."""
    counter = itertools.count()

    def on_line(frame):
        code = frame.f_code
        if where in (next(counter), (os.path.basename(code.co_filename), code.co_name)):
            raise error

    return tracing(on_line)


def seen(scene, seq):
    """What a sequence shows, or why it shows nothing."""
    try:
        return snapshot(scene.cache, seq)
    except kv.InvalidInputError as refusal:
        return "interrupted" if "interrupted" in str(refusal) else "released"


def end_step(scene):
    if step := vars(scene).pop("step", None):
        step.abort()


@functools.cache
def undisturbed(model, call):
    """When each line is run, and what the sequence shows before and after the call."""
    for _ in range(2):  # the first run compiles kernels
        with tempfile.TemporaryDirectory() as folder:
            scene, lines, counter = (
                Scene(model, folder),
                collections.defaultdict(list),
                itertools.count(),
            )
            before = seen(scene, scene.seq)
            function = CALLS[call](scene)
            prepared = before if call == "recover" else seen(scene, scene.seq)

            def note(frame, lines=lines, counter=counter):
                lines[frame.f_code.co_filename, frame.f_lineno].append(next(counter))

            with tracing(note):
                function()
            end_step(scene)
            shown = [prepared, seen(scene, scene.seq), "interrupted"]
            scene.cache.close()
    return lines, shown


def assert_sound(cache, folder, model):
    """Every cell can be used again, and memory and the store give only right rows."""
    cache.check()
    for prompt in (CACHED, [*OWN, *NEW]):
        with prefill(cache, cache.begin(prompt)) as seq:
            assert_cold(cache, seq)
    with prefill(cache, cache.begin([3] * 64)) as seq:
        seq.release(keep=False)
    assert not any(pool.used for pool in cache.stats().pools)
    cache.check()
    cache.close()
    assert_store_is_sound(folder, model)


SOUND_STORES = set()


def assert_store_is_sound(folder, model):
    """Most interruptions leave the same files, and those need to be tried only once."""
    paths = sorted(Path(folder).rglob("*"))
    files = [(str(p.relative_to(folder)), p.is_file() and p.read_bytes()) for p in paths]
    if (contents := hashlib.sha256(pickle.dumps((model, files))).digest()) in SOUND_STORES:
        return
    with new_cache(model, folder) as later:
        for prompt in (STORED, CACHED, [*OWN, *NEW]):
            with later.begin([*prompt, 0]) as seq:
                assert_cold(later, seq)
                seq.release(keep=False)
        assert later.stats().store_errors == 0
    assert not list(Path(folder).rglob("*partial"))
    SOUND_STORES.add(contents)


def survives(model, call, when, error):
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(model, folder)
        function, cache = CALLS[call](scene), scene.cache
        bystander = None if call == "recover" else seen(scene, scene.bystander)
        with contextlib.suppress(error), interrupted_at(when, error):
            function()
        del function
        other_thread = threading.Thread(target=cache.stats, daemon=True)
        other_thread.start()
        other_thread.join()  # the lock is free
        end_step(scene)
        if call == "close":
            cache.close()
            assert_store_is_sound(folder, model)
            return
        assert seen(scene, scene.seq) in undisturbed(model, call)[1]
        if call != "reclaim":  # where the bystander is in the dropped step
            assert_cold(cache, scene.bystander)
            assert bystander in (None, seen(scene, scene.bystander))
        for seq in scene.made:
            assert_cold(cache, seq)
        for seq in (scene.seq, scene.bystander, *scene.made):
            seq.release()
        assert_sound(cache, folder, model)


def points(model, call):
    """Each line of a call, with an exception and one of the times at which the line is run.

    Each line gets both exceptions. The models that run it take turns.
    """
    random, lines = Random(f"{model} {call}"), undisturbed(model, call)[0]
    swept = {line for part in MADE_OF.get(call, ()) for line in undisturbed(model, part)[0]}
    for line in sorted(lines.keys() - swept):
        models = [
            each for each, other in CASES if other == call and line in undisturbed(each, call)[0]
        ]
        for turn, error in enumerate(ERRORS, line[1]):
            if models[turn % len(models)] == model:
                yield line, error, random.choice(lines[line])


def sweep(model, call, chosen):
    assert chosen
    for line, error, when in chosen:
        faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # it has hung
        try:
            survives(model, call, when, error)
        except BaseException as failure:
            failure.add_note(f"after {error.__name__} at {line}, line {when} of the run")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize(("model", "call"), CASES)
def test_an_interruption_at_a_few_lines(model, call, one_core):
    sweep(model, call, Random(0).sample(list(points(model, call)), 2))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "call"), CASES)
def test_an_interruption_at_every_line(model, call, one_core):
    sweep(model, call, list(points(model, call)))


def test_a_ctrl_c_inside_an_eviction_gives_no_other_prompts_rows(tmp_path):
    a, b, c = (tokens(30, seed) for seed in range(3))
    with kv.Cache([FULL], 80, model_id="toy", store=tmp_path) as cache:
        serve(cache, a)
        serve(cache, b)
        seq = cache.begin(c)
        with (
            pytest.raises(KeyboardInterrupt),
            interrupted_at(("buffer.py", "keep"), KeyboardInterrupt),
        ):
            prefill(cache, seq)
        with pytest.raises(kv.InvalidInputError, match="was interrupted"):
            prefill(cache, seq)
        assert [serve(cache, prompt).length for prompt in (c, a)] == [0, 29]
    with kv.Cache([FULL], 80, model_id="toy", store=tmp_path) as cache:
        assert serve(cache, a).from_store == 29


def test_an_open_step_outlives_the_interruption_of_another_call():
    cache = kv.Cache(MODELS["hybrid"], 64)
    seq, other = prefill(cache, cache.begin(OWN)), prefill(cache, cache.begin(OTHER))
    with cache.step({seq: NEW}) as step:
        compute(cache, step, {seq: NEW})
        with pytest.raises(MemoryError), interrupted_at(("array.py", "release"), MemoryError):
            other.release()
        late = cache.begin(OTHER)
    assert len(seq) == 28
    assert_cold(cache, prefill(cache, late))
    assert_cold(cache, seq)
    cache.check()


def test_a_step_whose_sequence_was_ended_does_not_commit_in_silence():
    cache = kv.Cache([FULL], 64, tensors=False)
    seq = cache.begin()
    with pytest.raises(kv.InvalidInputError, match="was interrupted"), cache.step({seq: [1]}):
        with pytest.raises(MemoryError), interrupted_at(("manager.py", "fork"), MemoryError):
            seq.fork()
        cache.check()


def test_a_call_from_inside_a_call_is_refused_and_does_no_harm():
    cache, refusals = kv.Cache([FULL], 64), []
    seq = prefill(cache, cache.begin(OTHER))

    def finaliser(frame):
        if frame.f_code.co_name == "allocate":
            with pytest.raises(kv.InvalidInputError, match="inside one of its own") as refusal:
                seq.release()
            refusals.append(refusal)

    with tracing(finaliser):
        serve(cache, OWN)
    assert refusals
    assert_cold(cache, seq)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("signals", [20, slow(2000)])
def test_real_signals_at_random_times(model, signals, tmp_path):
    random, cache, caught = Random(0), new_cache(model, tmp_path), 0
    prompts = [STORED, CACHED, [*OWN, *NEW], *(tokens(30, seed) for seed in range(10, 40))]

    def request():
        with cache.begin(random.choice(prompts)) as seq:
            assert_cold(cache, prefill(cache, seq))
            append(cache, seq, [random.randrange(1000)])

    request()  # compiles
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while caught < signals:
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 8e-3))
                for _ in range(20):  # Python drops a signal that lands in a finaliser
                    request()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                caught += 1
            gc.collect(0)
            cache.check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert_sound(cache, tmp_path, model)
