"""Right answers that share no code and little design with the solutions."""

from types import SimpleNamespace

from kvcache import spec


class OnSpec:
    """`kvcache.spec` itself: hits end at any token, and a fork's parent writes on in its page."""

    def __init__(self, pages, page_size, window=None, slots=None):
        self.rows, self.page_size = spec.Pool(pages * page_size, page_size, window), page_size
        self.cache = spec.Cache([self.rows, *([spec.StatePool(slots)] if slots else [])])
        self.pool = SimpleNamespace(room=lambda: pages - len(self.cache.used(self.rows)))
        self.live = {}

    def begin(self, seq):
        self.live[seq] = self.cache.begin(salt=(None, None))

    def reuse(self, seq, prompt, salt, lora):
        self.live[seq].release()
        self.live[seq] = self.cache.begin(prompt, salt=(salt, lora))
        return self.length(seq)

    def length(self, seq):
        return len(self.live[seq])

    def table(self, seq):
        return self.live[seq].tables[self.rows]

    def slots(self, seq):
        source, reserved = self.live[seq].slots()
        return None if source < 0 else source, reserved[0] if reserved else None

    def reserve(self, seq, count):
        cells = self.live[seq].reserve(count, states=1)[0]
        return [(old // self.page_size, new // self.page_size) for old, new in cells[:1]]

    def commit(self, seq, tokens):
        own = self.live[seq]
        states = {own: own.reserved_slots[0]} if own.reserved_slots else {}
        self.cache.commit({own: tokens}, states=states)

    def fork(self, seq, new):
        self.live[new] = self.live[seq].fork()

    def release(self, seq):
        self.live.pop(seq).release()


class OnTree:
    """A tree of pages, tables that are lists, no reference counts, and the highest page first."""

    def __init__(self, pages, page_size):
        self.pages, self.page_size = pages, page_size
        self.pool = SimpleNamespace(room=lambda: pages - len(self.held()))
        self.tokens, self.tables, self.identities, self.roots = {}, {}, {}, {}
        self.nodes = {}  # by page, the least recently used first

    def held(self):
        return {page for table in self.tables.values() for page in table}

    def path(self, seq, tokens):
        node = self.roots.setdefault(self.identities[seq], {})
        for stop in range(self.page_size, len(tokens) + 1, self.page_size):
            yield (node := node.setdefault(tuple(tokens[stop - self.page_size : stop]), {}))

    def begin(self, seq):
        self.tokens[seq], self.tables[seq], self.identities[seq] = [], [], (None, None)

    def reuse(self, seq, prompt, salt, lora):
        self.identities[seq] = salt, lora
        for node in self.path(seq, prompt[:-1]):
            if "page" not in node:
                break
            self.tables[seq].append(node["page"])
        self.tokens[seq] = prompt[: len(self.tables[seq]) * self.page_size]
        return self.length(seq)

    def length(self, seq):
        return len(self.tokens[seq])

    def table(self, seq):
        return self.tables[seq]

    def reserve(self, seq, count):
        table, held = self.tables[seq], self.held()
        shared = bool(self.length(seq) % self.page_size) and (
            sum(table[-1] in other for other in self.tables.values()) > 1
        )
        wanted = -(-(self.length(seq) + count) // self.page_size) - len(table) + shared
        free = sorted(set(range(self.pages)) - held - set(self.nodes), reverse=True)
        pages = [*free, *(page for page in self.nodes if page not in held)][:wanted]
        if len(pages) < wanted:
            raise spec.CacheFullError
        for page in self.nodes.keys() & pages:
            del self.nodes.pop(page)["page"]
        copies = [(table.pop(), pages[0])] if shared else []
        table += pages
        return copies

    def commit(self, seq, tokens):
        self.tokens[seq] = self.tokens[seq] + tokens
        for page, node in zip(self.tables[seq], self.path(seq, self.tokens[seq]), strict=False):
            if node.setdefault("page", page) == page:
                self.nodes[page] = node

    def fork(self, seq, new):
        self.tokens[new], self.identities[new] = self.tokens[seq], self.identities[seq]
        self.tables[new] = list(self.tables[seq])

    def release(self, seq):
        for page in reversed(self.tables.pop(seq)):
            if page in self.nodes:
                self.nodes[page] = self.nodes.pop(page)
