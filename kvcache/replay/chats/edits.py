"""Line a request's parts up with those of an earlier request, and list what differs."""

import difflib
import enum
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvcache.replay.chats import values
from kvcache.replay.chats.parts import (
    DEFINITION,
    LINE,
    SYSTEM_ROLES,
    Chat,
    Part,
    common_at_ends,
    common_length,
)

DISTINCTIVE = 24
"""In characters. A shorter message or line, such as "go on", could be anybody's."""


class Kind(enum.Enum):
    """A kind of edit: its cause as it is reported, and what to change."""

    VALUE = "changed", "Keep this time, counter or id fixed, or move it to the last message."
    SYSTEM = "changed", "Keep the system prompt fixed, and put what changes in the last message."
    TOOL_OUTPUT = "changed", "Send old tool outputs as they were, or shorten many at once, seldom."
    MESSAGE = "changed", "Send earlier messages exactly as they were first sent or received."
    SETTING = "changed", "Keep this setting the same throughout a conversation."
    TOOL_CHANGED = "changed", "Keep each tool's definition fixed throughout a conversation."
    TOOL_REPLACED = "changed", "Send the same tools in every turn, and choose with tool_choice."
    THINKING = "removed", "The client takes the thinking out of earlier turns. Send it back."
    DROPPED = "removed", "Keep earlier messages, or drop many at once, seldom."
    TOOL_REMOVED = "removed", "Keep the tools fixed, and limit their use with tool_choice."
    INSERTED = "inserted", "Add new messages at the end."
    TOOL_ADDED = "inserted", "Keep the tools fixed: send them all from the first turn on."
    MOVED = "reordered", "Send earlier messages in the order in which they were first sent."
    TOOL_ORDER = "reordered", "Send the tools in one order, such as by name."
    KEY_ORDER = "reordered", "Write the keys of the JSON in one order."
    TEMPLATE = (
        "template",
        "The chat template renders an earlier turn differently once another follows. Use one that "
        "only appends, or its option to keep thinking, if it has one.",
    )
    UNRELATED = "", "The parts belong to different conversations, so there is nothing to mend."


_BEFORE_THE_MESSAGES = (
    Kind.SYSTEM,
    Kind.TOOL_CHANGED,
    Kind.TOOL_REPLACED,
    Kind.TOOL_REMOVED,
    Kind.TOOL_ADDED,
    Kind.TOOL_ORDER,
)


class Group(NamedTuple):
    """Like edits, which one change to the client would mend."""

    kind: Kind
    place: str = ""
    """What tells two groups of a kind apart: a path, a role or a setting's name."""

    @property
    def depth(self) -> int:
        """How late it is in a prompt: 0 for settings, 1 for the system prompt and tools, else 2."""
        if self.kind is Kind.SETTING:
            return 0
        if self.kind in (Kind.VALUE, Kind.KEY_ORDER):
            return 2 if self.place in ("user", "assistant", "messages", LINE) else 1
        return 1 if self.kind in _BEFORE_THE_MESSAGES else 2


class Edit(NamedTuple):
    group: Group
    old: int | None
    """The index of the earlier request's part, unless this one was inserted."""
    new: int | None
    labels: tuple[values.Label, ...] = ()
    """Of the values that it is about."""
    differs: bool = True
    """False for values that are as before. They must follow when the earlier ones are mended."""


class Alignment(NamedTuple):
    parent: int
    """The earlier request's index."""
    pairs: Sequence[int | None]
    """For each of its parts, up to where the two branch: this request's index, or None if gone."""
    stop: int
    """This request's parts from here on are new."""
    edits: Sequence[Edit] = ()


def turn_start(chat: Chat) -> int:
    """Where the last answer begins. The request before this one ended there."""
    if chat.is_text:
        return _last_answered_line(chat)
    messages, at = chat.messages, len(chat.messages)
    while at and messages[at - 1].role != "assistant":
        at -= 1
    while at > 1 and messages[at - 2].role == "assistant":
        at -= 1
    return at - 1 if at else len(messages)


def _last_answered_line(chat: Chat) -> int:
    """A plain prompt ends with a cue, such as "Assistant:". An earlier answer follows that cue too.

    Returns the number of lines if there is no such answer.
    """
    lines = [(at, text) for at, each in enumerate(chat.messages) if (text := each.text.strip())]
    cue = lines[-1][1] if lines else ""
    for at, text in reversed(lines[:-1]):
        if text.startswith(cue):
            return at + 1 if text == cue else at
    return len(chat.messages)


def continuation(index: int, parent: Chat, chat: Chat) -> Alignment | None:
    """How `chat` goes on from the end of `parent`. None if it branches off before that end."""
    # The last line of a plain prompt may go on, so it is compared apart.
    old, new = parent.messages[: -1 if chat.is_text else None], chat.messages
    start = _last_line_in(parent, chat) if chat.is_text else turn_start(chat)
    reply = None if chat.is_text else parent.reply
    is_answered = bool(reply and start < len(new) and reply.identity == new[start].identity)
    head = chat.head if chat.head == parent.head else 0
    pairs, replacing = _pairs(old, new[:start], head, is_answered)
    kept = [at for at, each in enumerate(pairs) if each is not None]
    stop = max((pairs[at] or 0 for at in kept), default=-1) + 1
    if stop == len(new):
        return None
    if gone := old[kept[-1] + 1 if kept else 0 :]:
        # Only a note that the client puts at the end of each request may be missing there.
        roles = {each.role for each in (*gone, *old[-len(gone) - 1 :])}
        if new[stop].role != "assistant" or "assistant" in roles:
            return None
    if chat.is_text and not _goes_on(parent.messages[-1], new[stop:]):
        return None
    if reply and new[stop].role == "assistant" and are_alike(reply, new[stop]):
        old, pairs, stop = parent.answered, [*pairs, stop], stop + 1
    if old == new[:stop]:
        return Alignment(index, range(stop), stop)
    edits = _of_pairs(old, new, pairs, chat, Kind.DROPPED, Kind.MOVED)
    edits += [  # a summary that replaces messages is part of dropping them
        Edit(Group(Kind.DROPPED if at in replacing else Kind.INSERTED), None, at)
        for at in sorted(set(range(stop)).difference(pairs))
    ]
    return Alignment(index, pairs, stop, edits)


def of_tools(index: int, parent: Chat, chat: Chat) -> Alignment:
    old, new = parent.tools, chat.tools
    if old == new:
        return Alignment(index, range(len(old)), len(new))
    places = {each.name: at for at, each in enumerate(new)}
    pairs = [places.pop(each.name, None) for each in old]
    added = sorted(set(range(len(new))).difference(pairs))
    adding, removing = Kind.TOOL_ADDED, Kind.TOOL_REMOVED
    if added and None in pairs:  # mending only one half would gain nothing
        adding = removing = Kind.TOOL_REPLACED
    edits = [Edit(Group(adding), None, at) for at in added]
    edits += _of_pairs(old, new, pairs, chat, removing, Kind.TOOL_ORDER)
    return Alignment(index, pairs, len(new), edits)


def of_values(
    before: Part,
    after: Part,
    old: int,
    new: int,
    chat: Chat,
    counts: Callable[[values.Value], bool],
) -> list[Edit]:
    """The edits of the values that both parts have and that `counts` picks, one for each block."""
    earlier = values.parse(before.text).values
    by_place: dict[str, list[values.Value]] = {}
    for label, value in values.parse(after.text).values.items():
        if label in earlier and counts(value):
            place = chat.path(new, value.start) if after.role in SYSTEM_ROLES else after.role
            by_place.setdefault(place, []).append(value)
    return [
        Edit(
            Group(Kind.VALUE, place),
            old,
            new,
            tuple(each.label for each in found),
            any(each.text != earlier[each.label].text for each in found),
        )
        for place, found in by_place.items()
    ]


def are_alike(before: Part, after: Part) -> bool:
    """Whether one message could be the other, rewritten."""
    if before.role != after.role:
        return False
    if before.identity == after.identity or before.role in (*SYSTEM_ROLES, "tool"):
        return True
    shorter, longer = sorted((before.answer, after.answer), key=len)
    if not shorter:
        calls = [
            [call["function"] for call in each.data.get("tool_calls", ())]
            for each in (before, after)
        ]
        return bool(calls[0]) and calls[0] == calls[1]
    is_at_an_end = longer.startswith(shorter) or longer.endswith(shorter)
    is_within = is_at_an_end or (len(shorter) > 8 and shorter in longer)
    return is_within or values.timeless(shorter) == values.timeless(longer)


def _are_mostly_equal(before: Part, after: Part) -> bool:
    old, new = before.text, after.text
    return before.role == after.role and common_at_ends(old, new) > 0.7 * max(len(old), len(new))


def _last_line_in(parent: Chat, chat: Chat) -> int:
    """Where a plain prompt has its parent's last line, if the line before that tells for sure."""
    if len(parent.messages) > 1 and _is_recognisable(before := parent.messages[-2], chat.messages):
        return chat.messages.index(before) + 1
    return len(chat.messages)


def _is_recognisable(line: Part, among: Sequence[Part]) -> bool:
    return len(line.text) >= DISTINCTIVE and among.count(line) == 1


def _goes_on(last: Part, rest: Sequence[Part]) -> bool:
    return rest[0].text.startswith(last.text) and (len(rest) > 1 or rest[0] is not last)


def _pairs(
    old: Sequence[Part], new: Sequence[Part], head: int, is_answered: bool
) -> tuple[list[int | None], set[int]]:
    """Each old message's place among the new, and the new ones that stand in place of others.

    The first `head` belong together. `is_answered` says that the last ones do too.
    """
    same = head + common_length(old[head:], new[head:])
    pairs: list[int | None] = [*range(same), *[None] * (len(old) - same)]
    replacing: set[int] = set()
    if same == len(old):
        return pairs, replacing
    first, second = ([each.identity for each in parts[same:]] for parts in (old, new))
    for tag, *bounds in difflib.SequenceMatcher(None, first, second).get_opcodes():
        olds = range(same + bounds[0], same + bounds[1])
        news = range(same + bounds[2], same + bounds[3])
        is_anchored = olds.stop < len(old) or is_answered
        in_place = is_anchored and [old[at].role for at in olds] == [new[at].role for at in news]
        for before, after in zip(olds, news, strict=False):
            follows_answer = before > 0 and old[before - 1].role == "assistant"
            is_reworded = follows_answer and _are_mostly_equal(old[before], new[after])
            if not (
                tag == "equal" or in_place or is_reworded or are_alike(old[before], new[after])
            ):
                replacing.update(news)
                break
            pairs[before] = after
    unpaired = {_moved_as(new[at]): at for at in set(range(len(new))).difference(pairs)}
    for at, each in enumerate(old):
        if pairs[at] is not None or (key := _moved_as(each)) not in unpaired:
            continue
        if each.role != LINE or _is_recognisable(each, new):
            pairs[at] = unpaired.pop(key)
    return pairs, replacing


def _moved_as(message: Part) -> object:
    """What a message is known by in another place, even if it was shortened too."""
    return str(message.data.get("tool_call_id", "")) or message.identity


def _of_pairs(
    old: Sequence[Part],
    new: Sequence[Part],
    pairs: Sequence[int | None],
    chat: Chat,
    removed: Kind,
    reordered: Kind,
) -> list[Edit]:
    edits = []
    for at, place in enumerate(pairs):
        if place is None:
            edits.append(Edit(Group(removed), at, None))
        elif old[at] is not new[place]:
            edits += _changes(old[at], new[place], at, place, chat)
    kept = [(at, place) for at, place in enumerate(pairs) if place is not None]
    if any(first[1] > second[1] for first, second in itertools.pairwise(kept)):
        in_order = sorted(place for _, place in kept)
        moved = ((at, due) for (at, place), due in zip(kept, in_order, strict=True) if place != due)
        edits.append(Edit(Group(reordered), *next(moved)))
    return edits


def _changes(before: Part, after: Part, old: int, new: int, chat: Chat) -> list[Edit]:
    is_tool, is_system = after.role == DEFINITION, after.role in SYSTEM_ROLES
    if before.data == after.data:
        return [Edit(Group(Kind.KEY_ORDER, "tools" if is_tool else "messages"), old, new)]
    if before.has_thinking and not after.has_thinking and before.identity == after.identity:
        return [Edit(Group(Kind.THINKING), old, new)]
    if after.role == "tool":  # a new id for a call changes the call and its output together
        kind = Kind.MESSAGE if before.text == after.text else Kind.TOOL_OUTPUT
        return [Edit(Group(kind), old, new)]
    earlier, later = values.parse(before.text), values.parse(after.text)
    if before.text != after.text and earlier.skeleton == later.skeleton:
        changed = {k for k, v in earlier.values.items() if later.values.get(k, v).text != v.text}
        return of_values(before, after, old, new, chat, lambda value: value.label in changed)
    if not (is_system or is_tool):
        return [Edit(Group(Kind.MESSAGE), old, new)]
    rewritten = Edit(Group(Kind.TOOL_CHANGED if is_tool else Kind.SYSTEM), old, new)
    return [rewritten, *of_values(before, after, old, new, chat, lambda value: value.is_volatile)]
