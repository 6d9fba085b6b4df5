"""A correct cache of the commonest design: paged, hashed by whole blocks, least recently used out.

`mutants` changes this file one piece at a time, so it holds the cache and nothing else.
"""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from kvcache.conformance import Refused


@dataclass
class Request:
    scope: tuple
    tokens: list
    table: list
    hashes: list  # of its full blocks


class BlockManager:
    def __init__(self, blocks, size, row_shape):
        self.size = size
        self.rows = np.zeros((blocks, size, *row_shape), np.float32)
        self.references = [0] * blocks
        self.free = OrderedDict.fromkeys(range(blocks))  # the next to be taken comes first
        self.block_of, self.hash_of = {}, {}
        self.requests = {}

    def begin(self, name, prompt, salt, adapter):
        request = self.requests[name] = Request((salt, adapter), [], [], [])
        for start in range(0, len(prompt) - self.size, self.size):
            tokens = prompt[start : start + self.size]
            digest = self.next_hash(request, tokens)
            if digest not in self.block_of:
                break
            self.hold(self.block_of[digest])
            request.table.append(self.block_of[digest])
            request.hashes.append(digest)
            request.tokens += tokens
        return len(request.tokens)

    def append(self, name, tokens, rows):
        request = self.requests[name]
        start, stop = len(request.tokens), len(request.tokens) + len(tokens)
        partial = start % self.size > 0
        shared = partial and self.references[request.table[-1]] > 1
        new_blocks = self.blocks_for(stop) - len(request.table)
        if new_blocks + shared > len(self.free):
            raise Refused("no free block")
        if shared:
            copy = self.allocate()
            self.rows[copy] = self.rows[request.table[-1]]
            self.drop(request.table[-1])
            request.table[-1] = copy
        elif partial:
            self.forget(request.table[-1])  # it was full before a truncation
        for _ in range(new_blocks):
            request.table.append(self.allocate())
        for index in range(start, stop):
            self.rows[request.table[index // self.size], index % self.size] = rows[index - start]
        request.tokens += tokens
        self.publish(request)

    def publish(self, request):
        for index in range(len(request.hashes), len(request.tokens) // self.size):
            tokens = request.tokens[index * self.size : (index + 1) * self.size]
            digest = self.next_hash(request, tokens)
            request.hashes.append(digest)
            if digest not in self.block_of:
                self.block_of[digest] = request.table[index]
                self.hash_of[request.table[index]] = digest

    def fork(self, name, new):
        old = self.requests[name]
        self.requests[new] = Request(old.scope, list(old.tokens), list(old.table), list(old.hashes))
        for block in old.table:
            self.hold(block)

    def truncate(self, name, length):
        request = self.requests[name]
        while len(request.table) > self.blocks_for(length):
            self.drop(request.table.pop())
        del request.tokens[length:]
        del request.hashes[length // self.size :]

    def release(self, name):
        for block in reversed(self.requests.pop(name).table):  # a prefix outlives its tail
            self.drop(block)

    def read(self, name):
        request = self.requests[name]
        index = np.arange(len(request.tokens))
        return self.rows[np.array(request.table, int)[index // self.size], index % self.size]

    def used(self):
        return len(self.references) - len(self.free)

    def blocks_for(self, tokens):
        return (tokens + self.size - 1) // self.size

    def next_hash(self, request, tokens):
        salt, adapter = request.scope
        parent = request.hashes[-1] if request.hashes else None
        return hashlib.sha256(repr((parent, salt, adapter, tokens)).encode()).digest()

    def allocate(self):
        block = next(iter(self.free))
        self.forget(block)
        self.hold(block)
        return block

    def forget(self, block):
        if block in self.hash_of:
            del self.block_of[self.hash_of[block]]
            del self.hash_of[block]

    def hold(self, block):
        if self.references[block] == 0:
            del self.free[block]
        self.references[block] += 1

    def drop(self, block):
        self.references[block] -= 1
        if self.references[block] == 0:
            self.free[block] = None
