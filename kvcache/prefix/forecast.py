"""Which checkpoints will be asked for? Each request bets on where the next one will part from it.

A request is a *turn* of a conversation. It leaves a *landmark* in the prefix tree, near its
prompt's end, and a later prompt that passes the landmark belongs to the same conversation. That
one shows which bet was right, withdraws them all, and places its own. Some programs rewrite more
than a prompt's end, so a turn that missed also leaves an *early landmark*, among its first tokens.
"""

from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcache.prefix.chain import HashChain
from kvcache.prefix.checkpoints import Checkpoint, Checkpoints
from kvcache.prefix.habits import NO_TALLY, FollowUp, Habits, Kind, Tally
from kvcache.prefix.node import PrefixCursor, by_length
from kvcache.prefix.worth import LEAST_DEMAND, Bet

# In tokens:
_TAIL = 15  # from a prompt's last token back to before any tag that opens the model's thoughts
_MESSAGE = 64  # a short message; a shorter prompt gets no extra checkpoint
_PASS = 512  # what one pass through the model usually takes

# Chances:
_SHARED = 0.3  # that yet another conversation begins with a prefix that two have shared
ANYWHERE = 0.02  # that a prompt parts at a place that no bet foresaw
_HINTED = 0.15  # that a hint which is given for the first time is right
_LEFT_OVER = 1 / 64  # the share of a bet that stays, in case a later turn goes back

_HINTS_REMEMBERED = 4096


class Hint(NamedTuple):
    chance: float
    least_gain: float


@dataclass(eq=False)
class Turn:
    """One request's view of its conversation. One that was not begun on a prompt has no other."""

    number: int = 0
    new: int = 0
    """The tokens of its prompt that were not cached."""
    tally: Tally = NO_TALLY
    partings: dict[FollowUp, int] = field(default_factory=dict)
    """The length at which each follow-up would part."""
    middle: int = 0
    """Where the last message may have begun, if the prompt brought more than that."""
    landmark: int = 0
    early_landmark: int = 0
    is_drifting: bool = False
    """Whether it came by an early landmark."""
    after_answer: int = 0
    """Where its match would end with the last answer added, as the history will have it."""
    hints: dict[int, Hint] = field(default_factory=dict)
    """By length, those of `checkpoint_at` that have no checkpoint yet."""
    conversation: "Conversation | None" = None
    ended_at: float = 0.0
    bets: list[Bet] = field(default_factory=list)
    """On the follow-ups. They move on as the request takes checkpoints."""
    other_bets: list[Bet] = field(default_factory=list)
    """On its hints, and what is left of earlier turns' bets."""

    @property
    def kind(self) -> Kind:
        """A first turn's cached beginning is its system prompt, which tells programs apart."""
        shared = 0 if self.number else self.partings.get(FollowUp.EDIT, 0)
        return Kind(min(self.number, 3), self.new.bit_length() // 2, shared.bit_length() // 2)

    def fork(self) -> "Turn":
        return replace(self, partings=self.partings.copy(), hints={}, bets=[], other_bets=[])


@dataclass(eq=False)
class Conversation:
    last_turn: Turn | None = None
    """The one that is waiting for a follow-up."""


@dataclass(eq=False)
class Landmark:
    length: int
    conversation: Conversation


class Forecast:
    """Owns the habits, and places all bets.

    A checkpoint serves the `reach` lengths before its own. Lengths are in units of `unit` tokens.
    """

    def __init__(self, checkpoints: Checkpoints, reach: int, batch: int, unit: int = 1) -> None:
        self._checkpoints, self._ranking = checkpoints, checkpoints.ranking
        self._reach, self._batch = reach, batch
        self._tail, self._message, self._pass = (-(-n // unit) for n in (_TAIL, _MESSAGE, _PASS))
        self._habits = Habits()
        self._requests = self._longest = 0.0
        self._dropped: deque[int] = deque(maxlen=8)  # lengths that prompts lost from their ends
        self._hints_seen: OrderedDict[bytes, None] = OrderedDict()

    def begin(
        self, chain: HashChain, match: PrefixCursor, resend: int, hints: Collection[int]
    ) -> Turn:
        """A prompt has matched the tree. A resend of it would resume at the length `resend`."""
        matched, tail = match.length, max(resend - self._tail, 0)
        turn, self._checkpoints.last_to_go = Turn(new=resend - matched), None
        turn.landmark = min(max(tail, matched + 1), resend)  # among its own tokens, if it has any
        turn.partings = {
            FollowUp.RESEND: resend,
            FollowUp.TAIL: tail,
            FollowUp.FURTHER: matched,
            FollowUp.EDIT: matched,
            FollowUp.REWIND: max([tail, *(at for at in hints if at <= resend + 1)]),
        }
        middle = (resend - self._message) // self._batch * self._batch  # where a chunk ends anyway
        is_hinted = any(middle - self._batch <= at < tail for at in hints)
        if matched < min(middle, resend - self._batch) and not is_hinted:
            turn.middle = middle
        if (landmark := match.last_landmark()) and (last := landmark.conversation.last_turn):
            self._follow(turn, last, landmark, matched)
        nearest = match.last_checkpoint(matched)
        missed = matched - (nearest.length if nearest else 0) > max(self._reach, self._message)
        if (missed or turn.is_drifting) and matched + self._tail < turn.landmark:
            turn.early_landmark = matched + self._tail
        # Short requests that lead to nothing, such as for a title, hardly age the others.
        step = 1 if turn.number else min(resend / self._pass, 1)
        self._requests += step
        self._ranking.now += step / self._habits.half_life
        self._longest = max(0.99 * self._longest, resend)
        if hints:
            turn.hints = {at: self._hint(chain, at, 1 / len(hints)) for at in hints}
            for checkpoint in match.checkpoints():
                self._bet_on_hint(turn, checkpoint)
        return turn

    def catch_up(self, turn: Turn, matched: int) -> None:
        """More of a turn's prompt has been cached since it began."""
        turn.partings[FollowUp.FURTHER] = turn.partings[FollowUp.EDIT] = matched

    def lengths(self, turn: Turn) -> list[int]:
        """Where a turn should take checkpoints, besides at its hints and its end."""
        resend, tail = turn.partings[FollowUp.RESEND], turn.partings[FollowUp.TAIL]
        needs_tail = self._reach < resend - tail and resend + 1 >= self._message
        further = turn.partings[FollowUp.FURTHER] * turn.is_drifting
        return [resend, *filter(None, [turn.middle, further, tail * needs_tail])]

    def note_checkpoint(self, turn: Turn, checkpoint: Checkpoint, share: float = 0) -> None:
        """A turn has taken a checkpoint, or found one there already.

        A periodic one stands for a `share` of the places at which a later prompt could part.
        """
        if share:
            self._ranking.bet(checkpoint, ANYWHERE * share)
        if checkpoint.length == turn.partings.get(FollowUp.RESEND):
            self._value_exactness(checkpoint)
            self._checkpoints.last_to_go = checkpoint
        elif checkpoint.length == turn.partings.get(FollowUp.EDIT) and not turn.number:
            self._ranking.bet(checkpoint, _SHARED)
        self._bet_on_hint(turn, checkpoint)

    def note_restored(self, checkpoint: Checkpoint) -> None:
        """It came from a file or a store, which keeps no bets."""
        self._ranking.bet(checkpoint, LEAST_DEMAND if checkpoint.is_periodic else _SHARED)

    def place_bets(self, turn: Turn, cursor: PrefixCursor) -> None:
        """Bet on each follow-up, at the best checkpoint for it on the way to `cursor`."""
        turn.partings[FollowUp.NEXT] = cursor.length
        chances = self._habits.chances(turn.kind, turn.tally)
        stakes = [(length, chances[how]) for how, length in turn.partings.items()]
        if turn.middle:
            stakes.append((turn.middle, chances[FollowUp.FURTHER] + chances[FollowUp.EDIT]))
        totals: dict[Checkpoint, float] = {}
        for length, chance in stakes:
            if checkpoint := cursor.last_checkpoint(length + self._reach):
                totals[checkpoint] = totals.get(checkpoint, 0) + chance
        old, turn.bets = turn.bets, [self._ranking.bet(*each) for each in totals.items()]
        for bet in old:
            self._ranking.withdraw(bet)

    def end(self, turn: Turn, cursor: PrefixCursor) -> None:
        """A turn has ended at `cursor`, and now waits for its follow-up."""
        if (last := cursor.last_checkpoint(cursor.length)) and last.length == cursor.length:
            self._value_exactness(last)
        self.place_bets(turn, cursor)
        self._habits.note_end(turn.kind)
        conversation = turn.conversation or Conversation()
        conversation.last_turn, turn.ended_at = turn, self._requests
        turn.landmark = _mark(cursor.back_to(turn.landmark or cursor.length), conversation)
        if turn.early_landmark:
            turn.early_landmark = _mark(cursor.back_to(turn.early_landmark), conversation)

    def _follow(self, turn: Turn, last: Turn, landmark: Landmark, matched: int) -> None:
        """Learn from the `last` turn, settle its bets, and take over what still holds."""
        served = (how for how, at in last.partings.items() if at - self._reach <= matched)
        how = min(served, default=FollowUp.REWIND)
        wait = self._requests - last.ended_at
        turn.is_drifting = landmark.length == last.early_landmark
        begins_to_drift = turn.is_drifting and not last.is_drifting
        own = NO_TALLY if begins_to_drift else last.tally  # its habits have changed
        turn.tally = self._habits.note_follow_up(last.kind, how, wait, own)
        turn.number = last.number + 1

        is_repeat = matched == turn.partings[FollowUp.RESEND] == last.partings.get(FollowUp.RESEND)
        if is_repeat:
            turn.landmark, turn.middle = last.landmark, last.middle
        was_edit = how in (FollowUp.FURTHER, FollowUp.EDIT) and not last.is_drifting
        if is_repeat or was_edit:
            turn.partings[FollowUp.EDIT] = min(last.partings.get(FollowUp.EDIT, 0), matched)
        if (is_repeat or how is FollowUp.NEXT) and FollowUp.REWIND in last.partings:
            # Nothing was dropped, so a loop of tool calls may be going on from where it began.
            turn.partings[FollowUp.REWIND] = last.partings[FollowUp.REWIND]
        self._learn_tail(turn, last, matched)
        answer = last.partings[FollowUp.NEXT] - last.partings.get(FollowUp.RESEND, 0) - 1
        turn.after_answer = matched + answer

        if turn.is_drifting:
            turn.middle = 0
            if matched >= last.after_answer and matched < turn.after_answer < turn.landmark:
                turn.partings[FollowUp.FURTHER] = turn.after_answer
        if begins_to_drift:  # so far it could be another user with the same document
            return
        left_over = []
        for bet in [*last.bets, *last.other_bets]:
            self._ranking.withdraw(bet, 1 - _LEFT_OVER)
            if bet.chance * _LEFT_OVER > LEAST_DEMAND:
                left_over.append(bet._replace(chance=bet.chance * _LEFT_OVER))
        last.bets, last.other_bets = [], []
        if landmark.length in (last.landmark, last.early_landmark):
            turn.other_bets = left_over
        else:  # it went back, and the branch that it left may yet go on as a conversation
            landmark.conversation = Conversation(last)
        turn.conversation = landmark.conversation

    def _learn_tail(self, turn: Turn, last: Turn, matched: int) -> None:
        """A program may end each prompt with a reminder of one length, and later drop it."""
        dropped = last.partings.get(FollowUp.RESEND, 0) - matched
        if dropped <= self._tail:
            return
        tail = turn.partings[FollowUp.RESEND] - dropped
        if dropped in self._dropped and tail > matched:
            turn.partings[FollowUp.TAIL] = turn.landmark = tail
            turn.partings[FollowUp.REWIND], turn.middle = tail, 0
        self._dropped.append(dropped)

    def _value_exactness(self, checkpoint: Checkpoint) -> None:
        """An exact hit saves a pass and keeps the same bits, however few tokens it gains."""
        checkpoint.least_gain = max(checkpoint.least_gain, min(self._pass, checkpoint.length / 8))

    def _hint(self, chain: HashChain, length: int, share: float) -> Hint:
        """A hint counts as saving its whole length, whatever checkpoint lies before it.

        One that is given again counts as saving the longest prompt, so that it outranks the rest.
        """
        if length <= len(chain.tokens):
            name, seen = chain.digest(length), self._hints_seen
            if name in seen:
                seen.move_to_end(name)
                return Hint(share, self._longest)
            seen[name] = None
            if len(seen) > _HINTS_REMEMBERED:
                seen.popitem(last=False)
        return Hint(_HINTED * share, length)

    def _bet_on_hint(self, turn: Turn, checkpoint: Checkpoint) -> None:
        if hint := turn.hints.pop(checkpoint.length, None):
            checkpoint.least_gain = max(checkpoint.least_gain, hint.least_gain)
            turn.other_bets.append(self._ranking.bet(checkpoint, hint.chance))


def _mark(place: PrefixCursor, conversation: Conversation) -> int:
    """Leave a landmark, and return its length."""
    node, length = place.find()
    if (old := place.last_landmark()) and old.length == length:
        old.conversation = conversation
    else:
        insort(node.landmarks, Landmark(length, conversation), key=by_length)
    return length
