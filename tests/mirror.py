"""What a router knows of one cache, from its events alone."""

import kvcache as kv


class Mirror:
    """Each method checks that the events make sense in the order in which they come."""

    def __init__(self, block_size):
        self.size = block_size
        self.keys = {}  # by digest: its parent, its adapter and its tokens
        self.digests = {}  # the other way round

    def follow(self, cache):
        for event in cache.take_events():
            if isinstance(event, kv.Stored):
                self.store(event.digests, event.parent, event.tokens, event.adapter)
            elif isinstance(event, kv.Removed):
                self.remove(event.digests)
            else:
                self.clear()

    def store(self, digests, parent, tokens, adapter):
        assert len(tokens) == len(digests) * self.size > 0
        assert parent is None or parent in self.keys
        for digest, block in zip(digests, self._blocks(tokens), strict=True):
            assert digest not in self.keys
            self.keys[digest] = key = parent, adapter, block
            self.digests[key] = parent = digest

    def remove(self, digests):
        for digest in digests:
            parent, *_ = key = self.keys.pop(digest)
            assert parent is None or parent in self.keys
            del self.digests[key]

    def clear(self):
        self.keys, self.digests = {}, {}

    def match(self, tokens, adapter=None):
        """The digests of the whole blocks with which these tokens begin."""
        found = [None]
        for block in self._blocks(tokens):
            if (digest := self.digests.get((found[-1], adapter, block))) is None:
                break
            found.append(digest)
        return found[1:]

    def _blocks(self, tokens):
        return zip(*[iter(tokens)] * self.size, strict=False)
