"""Every small change to the source of `block_manager`, and whether it changes what that does."""

import ast
import copy
import functools
import signal
import sys
import types
from pathlib import Path
from random import Random

import numpy as np

import kvcache as kv
from kvcache.conformance import Adapter, Refused, Setup, check, targets
from tests.conformance import block_manager

TREE = ast.parse(Path(block_manager.__file__).read_text())
OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add],
    ast.FloorDiv: [ast.Mod],
    ast.Mod: [ast.FloorDiv],
    ast.And: [ast.Or],
    ast.Gt: [ast.GtE, ast.Lt, ast.Eq],
    ast.Eq: [ast.NotEq, ast.LtE, ast.GtE],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
}


class Paged(Adapter):
    setups = tuple(
        Setup([kv.Attention(1, 4)], 64, block_size=size, promises=["room", "block_reuse", "rewind"])
        for size in (4, 2, 16)
    )
    manager = block_manager.BlockManager

    def __init__(self, setup):
        self.cache = self.manager(setup.capacity // setup.block_size, setup.block_size, (2, 1, 4))

    def begin(self, seq, prompt, salt=None, adapter=None):
        return self.cache.begin(seq, prompt, salt, adapter)

    def step(self, feed):
        self.cache.append(feed.seq, feed.tokens, np.stack([feed.k[0], feed.v[0]], axis=1))

    def fork(self, seq, new):
        self.cache.fork(seq, new)

    def truncate(self, seq, length):
        self.cache.truncate(seq, length)

    def release(self, seq):
        self.cache.release(seq)

    def read(self, seq, layer):
        rows = self.cache.read(seq)
        return rows[:, 0], rows[:, 1]

    def used(self):
        return self.cache.used()


def variants(node):
    """What could stand in a node's place."""

    def changed(**fields):
        return type(node)(**dict(ast.iter_fields(node)) | fields)

    match node:
        case ast.BinOp(left, op, right):
            yield from (changed(op=new()) for new in OPERATORS[type(op)])
            yield from (left, right)
        case ast.BoolOp(op, values):
            yield from (changed(op=new()) for new in OPERATORS[type(op)])
            yield from values
        case ast.AugAssign(_, op):
            yield from (changed(op=new()) for new in OPERATORS[type(op)])
        case ast.Compare(_, [op]):
            yield from (changed(ops=[new()]) for new in OPERATORS[type(op)])
        case ast.Constant(int(value)):
            yield from (ast.Constant(value + by) for by in (1, -1))
        case ast.If() | ast.IfExp():
            yield from (changed(test=ast.Constant(value)) for value in (True, False))
        case ast.Tuple(items, ast.Load()):
            for at in range(len(items)):
                yield changed(elts=[*items[:at], ast.Constant(None), *items[at + 1 :]])
        case ast.Call(ast.Name("list" | "reversed"), [argument]):
            yield argument
        case ast.Call(ast.Name("len")):
            yield from (ast.BinOp(node, op(), ast.Constant(1)) for op in (ast.Add, ast.Sub))
        case ast.Call(ast.Name("iter"), arguments):
            yield ast.Call(ast.Name("reversed", ast.Load()), arguments, [])
        case ast.Break():
            yield ast.Continue()
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.Delete | ast.Raise | ast.Break):
        yield ast.Pass()


@functools.cache
def mutations():
    """Each as the number of a node in the cache's class, and what replaces it."""
    return [(at, new) for at, node in enumerate(ast.walk(TREE.body[-1])) for new in variants(node)]


def describe(number):
    at, new = mutations()[number]
    old = list(ast.walk(TREE.body[-1]))[at]
    before, after = (ast.unparse(node).partition("\n")[0] for node in (old, new))
    return f"line {old.lineno}: {before} -> {after}"


@functools.cache
def mutant(number):
    """The adapter of a mutant. A child process can import it, as `Mutant7` and so on."""
    at, new = mutations()[number]
    tree = copy.deepcopy(TREE)
    old = list(ast.walk(tree.body[-1]))[at]

    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return copy.deepcopy(new) if node is old else self.generic_visit(node)

    module = sys.modules["mutant"] = types.ModuleType("mutant")
    exec(compile(ast.unparse(Replace().visit(tree)), "mutant", "exec"), vars(module))
    return type(f"Mutant{number}", (Paged,), {"manager": module.BlockManager})


def __getattr__(name):
    if name.startswith("Mutant"):
        return mutant(int(name.removeprefix("Mutant")))
    raise AttributeError(name)


def transcript(manager, seed, calls=1500):
    """All that a caller sees in a run of random calls. This shares nothing with the oracle."""
    random = Random(seed)
    size = random.choice([2, 4, 16])
    cache, live, past = manager(64 // size, size, ()), {}, [[]]
    for name in range(calls):
        action = random.choice(["begin", "append", "append", "fork", "truncate", "release"])
        old = random.choice(list(live)) if live else None
        if old is None or (action == "begin" and len(live) < 4):
            prompt = [*random.choice(past[-20:])[: random.randint(0, 64)], random.randrange(2)]
            scope = random.choices([None, "a"], [5, 1], k=2)
            live[name] = prompt[: cache.begin(name, prompt, *scope)]
            yield len(live[name])
        elif action == "append":
            tokens = random.choices(range(2), k=random.choice([1, 1, size, random.randint(1, 20)]))
            try:
                cache.append(old, tokens, [name * 100.0 + at for at in range(len(tokens))])
                live[old] = live[old] + tokens
                past.append(live[old])
            except Refused:
                yield "refused"
        elif action == "fork" and len(live) < 4:
            cache.fork(old, name)
            live[name] = live[old]
        elif action == "truncate":
            live[old] = live[old][: random.randint(0, len(live[old]))]
            cache.truncate(old, len(live[old]))
        else:
            cache.release(old)
            del live[old]
        yield cache.used(), [cache.read(each).tolist() for each in live]


@functools.cache
def right_transcript(seed):
    return list(transcript(block_manager.BlockManager, seed))


@functools.cache
def behaviour(number, seeds=12):
    """Whether a caller sees the "same" as of the right cache, something "different", or "hangs"."""

    def give_up(*_):
        raise TimeoutError

    handler = signal.signal(signal.SIGVTALRM, give_up)
    try:
        for seed in range(seeds):
            right = right_transcript(seed)
            signal.setitimer(signal.ITIMER_VIRTUAL, 1)
            seen = transcript(mutant(number).manager, seed)
            if any(ours != theirs for ours, theirs in zip(right, seen, strict=True)):
                return "different"
        return "same"
    except TimeoutError:
        return "hangs"
    except Exception:
        return "different"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def outcome(number, seed):
    """How a mutant fares with the default settings, stopping at the first finding."""
    acts = behaviour(number)
    try:
        # A process takes a second to start, so only a mutant that hangs can be imported by one.
        name = f"{__name__}:Mutant{number}"
        target = name if acts == "hangs" else type("Local", (targets.load(name),), {})
        report = check(target, seed=seed, max_findings=1)
    except kv.InvalidInputError:
        return "cannot be built"
    return "caught" if report.findings else "same" if acts == "same" else "survived"
