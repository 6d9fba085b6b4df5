"""Group the edits that broke prefixes, and price each group by replaying the traffic without it.

One break can hide another: behind a changing time, tools in a new order cost nothing more. So a
group's hit rate is that of mending it alone, and its loss is what mending it saves once the groups
that stood before it are mended.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvcache._util.arrays import Array
from kvcache.errors import InvalidInputError
from kvcache.replay.chats import examples, mending, pieces, rewrites
from kvcache.replay.chats.edits import Group, Kind
from kvcache.replay.chats.examples import Example
from kvcache.replay.chats.lineage import Lineage
from kvcache.replay.chats.logs import Log
from kvcache.replay.chats.parts import Chat
from kvcache.replay.chats.prompts import Characters, Prompt, Tokens, trace_of
from kvcache.replay.runs import Run
from kvcache.replay.trace import Trace

_TEMPLATE = Group(Kind.TEMPLATE)
# A value at the very end of what new conversations share costs a few tokens, and is no break.
_FEW_TOKENS, _FEW_CHARACTERS, _SMALL_SHARE = 16, 64, 0.1


@dataclass(frozen=True)
class Break:
    where: str
    cause: str
    requests: list[int]
    lost: int
    before: str
    after: str
    example: tuple[int, int]
    """The requests that `before` and `after` are from."""
    advice: str
    hit_rate: float
    """With this break mended, and no other."""


@dataclass(frozen=True)
class _Outcome:
    computed: int
    hit_rate: float
    seen: Array
    """For each request, the tokens that an ideal cache has."""
    unseen: Array
    rewritten: dict[int, Callable[[], Example]]
    """The requests whose history the template rewrote."""


def _lost(gain: int, saved: dict[int, int], wasted: dict[int, int]) -> int:
    """A break's cost. `gain` is how many fewer tokens the replay computes once it is mended.

    Mending may gain nothing there, since it makes prompts longer or the cache is small. The cost is
    then what an ideal cache would save.
    """
    return max(gain, sum(wasted.values())) or sum(saved.values())


class Traffic:
    """A log's requests as prompts. `progress` is told of each one that is rendered."""

    def __init__(self, log: Log, tokens: Tokens | None, progress: Callable[[], None]) -> None:
        self._log, self.tokens, self._progress = log, tokens, progress
        self._prompter = tokens or Characters()
        self._prompts = list(map(self._prompt, log.chats))
        self._rendered: dict[object, Prompt] = {}  # of the latest mended requests
        self.trace = trace_of(self._prompts)
        self.lineage = Lineage(log.chats)

    def breaks(
        self, replay: Callable[[Trace], Run], run: Run, progress: Callable[[], None]
    ) -> tuple[list[Break], float]:
        """The costliest first, and the hit rate with all mended. `run` is the trace's `replay`."""
        self._progress = progress

        @functools.cache
        def outcome(groups: frozenset[Group]) -> _Outcome:
            return self._outcome(groups, replay if groups else lambda _: run)

        found = self._edited_requests()
        if rewritten := outcome(frozenset(found)).rewritten | outcome(frozenset()).rewritten:
            found[_TEMPLATE] = rewritten
        alone = {group: outcome(frozenset([group])) for group in found}
        everything, done, breaks = frozenset(found), frozenset[Group](), []
        # Mend the groups one after another, from the start of the prompt. `done` are mended so far.
        for group in sorted(found, key=lambda each: (each.depth, alone[each].computed)):
            # If it gains nothing in its turn, it may still be needed once all others are mended.
            for others in (done, everything - {group}):
                before, after = outcome(others), outcome(others | {group})
                saved, wasted = self._losses(before, after, found[group])
                if losses := saved | wasted:
                    break
            done |= {group}
            lost = _lost(before.computed - after.computed, saved, wasted)
            if losses and not self._is_slight(group, list(losses), lost):
                shown = max(losses, key=losses.__getitem__)
                example, hit_rate = found[group][shown](), alone[group].hit_rate
                breaks.append(self._break(group, list(losses), lost, shown, example, hit_rate))
        mended = outcome(everything if breaks else frozenset()).hit_rate
        return sorted(breaks, key=lambda each: -each.lost), mended

    def _losses(
        self, before: _Outcome, after: _Outcome, requests: Iterable[int]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """By request, in an ideal cache: the tokens that mending saves, or else those wasted.

        An edit at the very end of the parent makes no token be computed twice. But it wastes the
        parent's tokens from there on, and with them an answer that the log may not have.
        """
        growth = after.seen + after.unseen - before.seen - before.unseen
        saved, wasted = {}, {}
        for at in requests:
            link = self.lineage.links[at]
            if (gain := before.unseen.item(at) - after.unseen.item(at)) > 0:
                saved[at] = gain
            elif link.continues and link.messages and before.unseen[at]:
                kept = after.seen[at] - before.seen[at] - growth[link.messages.parent]
                if kept + gain > 0:
                    wasted[at] = int(kept)
        return saved, wasted

    def _edited_requests(self) -> dict[Group, dict[int, Callable[[], Example]]]:
        """For each group of the client's edits: the requests that have one, and how to show it."""
        chats = self._log.chats
        found: dict[Group, dict[int, Callable[[], Example]]] = {}

        def add(group: Group, index: int, example: Callable[[], Example]) -> None:
            found.setdefault(group, {}).setdefault(index, example)

        for index, (chat, link) in enumerate(zip(chats, self.lineage.links, strict=True)):
            shows = examples.of_tools, examples.of_messages
            for alignment, show in zip((link.tools, link.messages), shows, strict=True):
                if alignment is None:
                    continue
                parent = chats[alignment.parent]
                for edit in alignment.edits:
                    if edit.differs:
                        add(edit.group, index, functools.partial(show, edit, parent, chat))
            if link.continues and link.messages:
                parent = chats[link.messages.parent]
                for name in mending.changed_settings(parent, chat):
                    example = functools.partial(examples.of_setting, name, parent, chat)
                    add(Group(Kind.SETTING, name), index, example)
        return found

    def _outcome(self, groups: frozenset[Group], replay: Callable[[Trace], Run]) -> _Outcome:
        """Replay the traffic with these groups mended: the client's first, then the template."""
        log, links = self._log, self.lineage.links
        chats, prompts = log.chats, self._prompts
        if groups - {_TEMPLATE}:
            chats = mending.mended(log.chats, links, groups, log.parts)
            prompts = self._mended_prompts(chats)
        appended = {
            index: link.messages.parent
            for index, link in enumerate(links if self.tokens else ())
            if link.messages and rewrites.only_appends(chats[link.messages.parent], chats[index])
        }
        rewritten: dict[int, Callable[[], Example]] = {}
        for index, at in appended.items():
            start = rewrites.expected(chats[at], prompts[at], chats[index])
            if not rewrites.begins_with(prompts[index].pieces, start):
                both = chats[at], prompts[at], chats[index], prompts[index]
                rewritten[index] = functools.partial(self._rewrite_example, index, *both)
        if _TEMPLATE in groups:
            prompts = self._append_only(chats, prompts, appended, rewritten)
        trace = trace_of(prompts) if groups else self.trace
        run = replay(trace)
        lengths = np.array([pieces.length(each.pieces) for each in prompts])
        seen = np.minimum(lengths, trace.seen)
        hit_rate = run.reused_tokens / (run.prompt_tokens or 1)
        return _Outcome(
            run.prompt_tokens - run.reused_tokens, hit_rate, seen, lengths - seen, rewritten
        )

    def _prompt(self, chat: Chat) -> Prompt:
        self._progress()
        try:
            return self._prompter.prompt(chat)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self._log.name}, line {chat.line}: {error}") from None

    def _mended_prompts(self, chats: Sequence[Chat]) -> list[Prompt]:
        prompts, earlier = list(self._prompts), self._rendered
        self._rendered = {}
        for index, chat in enumerate(chats):
            if chat is not self._log.chats[index]:
                key = chat.messages, chat.tools, chat.settings, chat.reply
                with contextlib.suppress(InvalidInputError):  # the template refuses it: no gain
                    prompts[index] = self._rendered[key] = earlier.get(key) or self._prompt(chat)
        return prompts

    def _append_only(
        self,
        chats: Sequence[Chat],
        prompts: Sequence[Prompt],
        appended: dict[int, int],
        rewritten: Iterable[int],
    ) -> list[Prompt]:
        """The prompts of a template that renders each turn as this one first does, for good."""
        assert self.tokens
        result, rewritten = list(prompts), set(rewritten)
        for index, at in appended.items():
            if index not in rewritten and result[at] is prompts[at]:
                continue
            self._progress()
            parent, chat, own = chats[at], chats[index], prompts[index]
            with contextlib.suppress(InvalidInputError):
                added = rewrites.added_text(self.tokens, parent, prompts[at], chat, own)
                if added is not None:
                    text = pieces.text_of(rewrites.expected(parent, result[at], chat)) + added
                    result[index] = self.tokens.from_text(chat, text, own.reply)
        return result

    def _rewrite_example(
        self, index: int, parent: Chat, before: Prompt, chat: Chat, after: Prompt
    ) -> Example:
        assert self.tokens
        sent = self._log.chats[index]
        at = rewrites.rewritten_message(self.tokens, parent, before, chat)
        # Mending may have put messages back, so count from the end.
        where = sent.path(max(at - len(chat.messages) + len(sent.messages), 0))
        old = pieces.text_of(rewrites.expected(parent, before, chat))
        return examples.of_texts(where, old, pieces.text_of(after.pieces))

    def _is_slight(self, group: Group, own: list[int], lost: int) -> bool:
        """Whether it is a value that costs little, and only between new conversations."""
        if group.kind is not Kind.VALUE or any(self.lineage.links[at].continues for at in own):
            return False
        few = len(own) * (_FEW_TOKENS if self.tokens else _FEW_CHARACTERS)
        return lost < min(
            few, _SMALL_SHARE * sum(pieces.length(self._prompts[at].pieces) for at in own)
        )

    def _break(
        self, group: Group, own: list[int], lost: int, shown: int, example: Example, hit_rate: float
    ) -> Break:
        chats, link = self._log.chats, self.lineage.links[shown]
        alignment = link.tools if example.where.startswith("tools") else link.messages
        assert alignment
        pair = chats[alignment.parent].number, chats[shown].number
        numbers, (cause, advice) = sorted(chats[at].number for at in own), group.kind.value
        where, before, after = example
        return Break(where, cause, numbers, lost, before, after, pair, advice, hit_rate)
