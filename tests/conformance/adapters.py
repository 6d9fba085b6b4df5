"""Adapters that go wrong in ways that need a process of their own, or show very little."""

import os
import time

import numpy as np

import kvcache as kv
from kvcache.conformance import Adapter, Setup
from tests.conformance.toy import Toy


class Bare(Adapter):
    setups = (Setup([kv.Attention(1, 8)], vocabulary=100),)
    examples = 20

    def begin(self, seq):
        print("engines are noisy")

    def step(self, feed):
        pass


class Dies(Bare):
    def fork(self, seq, new):
        os.abort()


class Hangs(Bare):
    timeout = 1.0

    def fork(self, seq, new):
        time.sleep(600)


class CannotBeBuilt(Bare):
    def __init__(self, setup):
        raise OSError("no model file")


class DiesWhileBuilt(Bare):
    def __init__(self, setup):
        os._exit(3)


class ShowsNonsense(Bare):
    def read(self, seq, layer):
        return None


class OnlyHits(Bare):
    """Takes any prompt of a length that it has seen for a hit."""

    def __init__(self, setup):
        self.lengths = set()

    def begin(self, seq, prompt):
        return len(prompt) - 1 if len(prompt) in self.lengths else 0

    def step(self, feed):
        self.lengths.add(feed.start + len(feed.tokens))


class OnlyLogits(Bare):
    """A fork is the same list as its parent."""

    def __init__(self, setup):
        self.tokens = {}

    def begin(self, seq):
        self.tokens[seq] = []

    def fork(self, seq, new):
        self.tokens[new] = self.tokens[seq]

    def step(self, feed):
        self.tokens[feed.seq] += feed.tokens
        return self.cold(self.tokens[feed.seq], None)

    def cold(self, tokens, positions):
        return np.array([len(tokens), sum(tokens)])


class ThreeFaults(Toy):
    def bug(self, name):
        return name in (
            "a save leaves the state out",
            "an abort leaks a cell",
            "adapter is not hashed",
        )


class WrongSignature(Bare):
    def truncate(self, seq):
        pass


class WearsOut(Bare):
    """Goes wrong once its process has built three caches."""

    built = 0

    def __init__(self, setup):
        WearsOut.built += 1

    def step(self, feed):
        assert self.built <= 3


class CannotBatch(Bare):
    def batch(self, feeds):
        assert len(feeds) == 1


class DiesWhenClosed(Bare):
    is_used = False

    def step(self, feed):
        self.is_used = True

    def close(self):
        if self.is_used:
            os._exit(3)
