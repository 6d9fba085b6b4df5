"""Which checkpoints will be asked for? Each request predicts where the next will diverge from it.

A request is a *turn* of a conversation. It leaves a *marker* in the prefix tree, near its prompt's
end, and a later prompt that passes the marker belongs to the same conversation. That one shows
which prediction was right, withdraws them all, and makes its own. Some programs rewrite more than a
prompt's end, so a turn that missed also leaves an *early marker*, among its first tokens.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcache.policy.habits import NO_TALLY, FollowUp, Habits, Kind, Tally
from kvcache.policy.markers import ConversationMarker, Markers
from kvcache.policy.ranking import PredictedHit, Ranking
from kvcache.prefix.chain import HashChain
from kvcache.prefix.node import Checkpoint, CheckpointReason, PrefixCursor
from kvcache.prefix.policy import CheckpointPolicy, Request
from kvcache.reuse import Reason

# In tokens:
_TAIL = 15  # from a prompt's last token back to before any tag that opens the model's thoughts
_MESSAGE = 64  # a short message; a shorter prompt gets no extra checkpoint
_PASS = 512  # what one pass through the model usually takes

# Probabilities:
_SHARED = 0.3  # that yet another conversation begins with a prefix that two have shared
_ANYWHERE = 0.02  # that a prompt diverges at a place that nothing predicted
_HINTED = 0.15  # that a hint which is given for the first time is right
_USER_SPEAKS = 0.25  # that a loop of tool calls ends now, and its reminder is dropped
_LEFT_OVER = 1 / 64  # the share of a prediction that stays, in case a later turn goes back

_HINTS_REMEMBERED = 4096


class Hint(NamedTuple):
    """A length that the caller named in `checkpoint_at`."""

    probability: float
    least_gain: float


@dataclass(eq=False)
class Turn:
    """One request's view of its conversation."""

    divergence_points: dict[FollowUp, int]
    """For each kind of follow-up, the length at which it would stop matching this request."""
    new: int = 0  # how many tokens of its prompt were not cached
    number: int = 0  # how many turns came before it
    tally: Tally = NO_TALLY  # how those were followed up
    loop_start: int = 0
    """Where the prompt ended that began its loop of tool calls. That may be its own prompt."""
    has_reminder: bool = False
    """Whether that prompt is expected to lose its end, once the user speaks again."""
    middle: int = 0
    """Where the last message may have begun, if the prompt brought more than that."""
    marker: int = 0  # the length at which it leaves its marker
    early_marker: int = 0  # 0 if it leaves none
    is_drifting: bool = False
    """Whether it passed only an early marker, so that its program rewrites the history."""
    after_answer: int = 0
    """Where its match would end with the last answer added, as the history will have it."""
    hints: dict[int, Hint] = field(default_factory=dict)
    """The hints that have no checkpoint yet, by their length."""
    conversation: "Conversation | None" = None
    ended_at: float = 0.0  # time is counted in requests
    predictions: list[PredictedHit] = field(default_factory=list)
    """The hits predicted for its follow-ups. They move on as the request takes checkpoints."""
    other_predictions: list[PredictedHit] = field(default_factory=list)
    """The hits predicted for its hints, and what is left of earlier turns' predictions."""

    @property
    def kind(self) -> Kind:
        """A first turn's cached beginning is its system prompt, which tells programs apart."""
        shared = 0 if self.number else self.divergence_points[FollowUp.EDIT]
        return Kind(min(self.number, 3), self.new.bit_length() // 2, shared.bit_length() // 2)


@dataclass(eq=False)
class Conversation:
    last_turn: Turn  # the one that is waiting for a follow-up


class Forecast(Markers[Conversation], CheckpointPolicy):
    """Owns the live requests' turns, the habits, and the ranking that its predictions feed.

    A checkpoint serves the `reach` lengths before its own. Prompts are computed `batch` tokens at a
    time, and get a checkpoint at each `interval`. Lengths are in units of `unit` tokens.
    """

    def __init__(self, reach: int, batch: int, interval: int | None, unit: int) -> None:
        super().__init__()
        self._reach, self._batch, self._interval = reach, batch, interval
        self._tail, self._message, self._pass = (-(-n // unit) for n in (_TAIL, _MESSAGE, _PASS))
        self._turns: dict[Request, Turn] = {}
        self._habits, self._ranking = Habits(), Ranking()
        self._last_to_go: Checkpoint | None = None  # what a resend of the latest prompt needs
        self._requests = self._longest = 0.0
        self._dropped: deque[int] = deque(maxlen=8)  # lengths that prompts lost from their ends
        self._hints_seen: OrderedDict[bytes, bool] = OrderedDict()

    # The questions

    def plan(self, request: Request, match: PrefixCursor, hints: list[int]) -> Iterable[int]:
        resend = request.reusable_length
        self._turns[request] = turn = self._new_turn(match, resend, hints)
        self._last_to_go = None
        # Short requests that lead to nothing, such as for a title, hardly age the others.
        step = 1 if turn.number else min(resend / self._pass, 1)
        self._requests += step
        self._ranking.advance(step / self._habits.half_life)
        self._longest = max(0.99 * self._longest, resend)
        turn.hints = {at: self._hint(request.chain, at, 1 / len(hints)) for at in hints}
        for checkpoint in match.checkpoints() if hints else ():
            self._predict_hinted(turn, checkpoint)
        tail = turn.divergence_points[FollowUp.TAIL]
        needs_tail = self._reach < resend - tail and resend + 1 >= self._message
        further = turn.divergence_points[FollowUp.FURTHER] if turn.is_drifting else 0  # 0 is none
        return [*hints, resend, turn.middle, further, tail if needs_tail else 0, _missed(request)]

    def replan(self, request: Request) -> Iterable[int]:
        points = self._turn(request).divergence_points
        points[FollowUp.FURTHER] = points[FollowUp.EDIT] = request.reuse.matched
        return [_missed(request)]

    def victims(self, kept: Collection[Checkpoint]) -> Iterator[Checkpoint]:
        yield from (each for each in self._ranking.in_order() if each is not self._last_to_go)
        if self._last_to_go:
            yield self._last_to_go

    def hit_probability(self, checkpoint: Checkpoint) -> float:
        return self._ranking.hit_probability(checkpoint)

    # What happened

    def on_checkpoint(
        self, request: Request, checkpoint: Checkpoint, reason: CheckpointReason
    ) -> None:
        turn, length, ranking = self._turn(request), checkpoint.length, self._ranking
        ranking.add(checkpoint)
        is_in_passing = reason in (CheckpointReason.PERIODIC, CheckpointReason.PLANNED)
        if is_in_passing and self._interval and not length % self._interval:
            share = self._interval / max(request.prompt_length, length)  # of all places to diverge
            ranking.predict(checkpoint, _ANYWHERE * share)
        elif reason is CheckpointReason.PINNED:
            ranking.predict(checkpoint, _ANYWHERE)
        elif reason is CheckpointReason.RESTORED:
            ranking.predict(checkpoint, _SHARED)
        if length == turn.divergence_points[FollowUp.RESEND]:
            self._value_exactness(checkpoint)
            self._last_to_go = checkpoint
        elif length == turn.divergence_points[FollowUp.EDIT] and not turn.number:
            ranking.predict(checkpoint, _SHARED)
        self._predict_hinted(turn, checkpoint)
        if is_in_passing:
            self._predict_follow_ups(turn, request.cursor)

    def on_remove(self, checkpoint: Checkpoint) -> None:
        self._ranking.remove(checkpoint)
        if checkpoint is self._last_to_go:
            self._last_to_go = None

    def on_fork(self, request: Request, fork: Request) -> None:
        turn = self._turn(request)
        points = turn.divergence_points.copy()
        self._turns[fork] = replace(
            turn, divergence_points=points, hints={}, predictions=[], other_predictions=[]
        )

    def on_release(self, request: Request, is_kept: bool) -> None:
        """The turn now waits for its follow-up."""
        turn, cursor = self._turn(request), request.cursor
        del self._turns[request]
        if not is_kept:
            return
        if (last := cursor.last_checkpoint(cursor.length)) and last.length == cursor.length:
            self._value_exactness(last)
        self._predict_follow_ups(turn, cursor)
        self._habits.note_end(turn.kind)
        conversation = turn.conversation or Conversation(turn)
        conversation.last_turn, turn.ended_at = turn, self._requests
        turn.marker = self.leave(cursor.back_to(turn.marker or cursor.length), conversation)
        if turn.early_marker:
            turn.early_marker = self.leave(cursor.back_to(turn.early_marker), conversation)

    # Following a conversation

    def _turn(self, request: Request) -> Turn:
        """A sequence that was loaded from a file has no known past."""
        if request not in self._turns:
            self._turns[request] = Turn(dict.fromkeys(FollowUp, request.reusable_length))
        return self._turns[request]

    def _new_turn(self, match: PrefixCursor, resend: int, hints: list[int]) -> Turn:
        """A prompt has matched the tree. A resend of it would resume at the length `resend`."""
        matched, tail = match.length, max(resend - self._tail, 0)
        points = {FollowUp.RESEND: resend, FollowUp.TAIL: tail}
        points[FollowUp.FURTHER] = points[FollowUp.EDIT] = matched
        points[FollowUp.REWIND] = max([tail, *(at for at in hints if at <= resend + 1)])
        turn = Turn(points, new=resend - matched, loop_start=resend)
        turn.marker = min(max(tail, matched + 1), resend)  # among its own tokens, if it has any
        middle = (resend - self._message) // self._batch * self._batch  # where a chunk ends anyway
        is_hinted = any(middle - self._batch <= at < tail for at in hints)
        if matched < min(middle, resend - self._batch) and not is_hinted:
            turn.middle = middle
        if marker := self.last_before(match):
            self._follow(turn, marker, matched)
        nearest = match.last_checkpoint(matched)
        missed = matched - (nearest.length if nearest else 0) > max(self._reach, self._message)
        if (missed or turn.is_drifting) and matched + self._tail < turn.marker:
            turn.early_marker = matched + self._tail
        return turn

    def _follow(self, turn: Turn, marker: ConversationMarker[Conversation], matched: int) -> None:
        """The prompt has passed a marker. Learn from that conversation's last turn, and join it."""
        last = marker.conversation.last_turn
        served = (how for how, at in last.divergence_points.items() if at - self._reach <= matched)
        how = min(served, default=FollowUp.REWIND)
        turn.number, turn.is_drifting = last.number + 1, marker.length == last.early_marker
        begins_to_drift = turn.is_drifting and not last.is_drifting
        own = NO_TALLY if begins_to_drift else last.tally  # its habits have changed
        wait = self._requests - last.ended_at
        turn.tally = self._habits.note_follow_up(last.kind, how, wait, own)
        self._adjust_points(turn, last, how, matched)
        if begins_to_drift:  # so far it could be another user with the same document
            return
        left_over = self._ranking.withdraw([*last.predictions, *last.other_predictions], _LEFT_OVER)
        last.predictions, last.other_predictions = [], []
        if marker.length in (last.marker, last.early_marker):
            turn.other_predictions = left_over
        else:  # it went back, and the branch that it left may yet go on as a conversation
            marker.conversation = Conversation(last)
        turn.conversation = marker.conversation

    def _adjust_points(self, turn: Turn, last: Turn, how: FollowUp, matched: int) -> None:
        """Move a turn's divergence points, given `how` it diverged from the last turn."""
        points, earlier = turn.divergence_points, last.divergence_points
        is_repeat = matched == points[FollowUp.RESEND] == earlier[FollowUp.RESEND]
        if is_repeat:
            turn.marker, turn.middle = last.marker, last.middle
        if is_repeat or (how in (FollowUp.FURTHER, FollowUp.EDIT) and not last.is_drifting):
            points[FollowUp.EDIT] = min(earlier[FollowUp.EDIT], matched)  # the same message again
        if matched < earlier[FollowUp.RESEND] - self._tail:
            self._expect_reminder(turn, last, matched)
        elif is_repeat or how is FollowUp.NEXT or last.has_reminder:
            # Nothing was dropped, so a loop of tool calls may be going on from where it began.
            points[FollowUp.REWIND] = earlier[FollowUp.REWIND]
            turn.loop_start, turn.has_reminder = last.loop_start, last.has_reminder
        turn.after_answer = matched + earlier[FollowUp.NEXT] - earlier[FollowUp.RESEND] - 1
        if turn.is_drifting:
            turn.middle = 0
            if last.after_answer <= matched < turn.after_answer < turn.marker:
                points[FollowUp.FURTHER] = turn.after_answer

    def _expect_reminder(self, turn: Turn, last: Turn, matched: int) -> None:
        """An earlier prompt has lost its end. If that looks like a habit, this one will as well.

        It does if the same length was lost before, or if a whole loop of tool calls went with it.
        """
        points, dropped = turn.divergence_points, last.loop_start - matched
        if dropped > self._tail:
            is_exact = dropped in self._dropped
            self._dropped.append(dropped)
            lost_loop = last.loop_start < last.divergence_points[FollowUp.RESEND]
            tail = points[FollowUp.RESEND] - dropped - (0 if is_exact else self._pass // 2)
            if (is_exact or lost_loop or last.has_reminder) and tail > matched:
                points[FollowUp.TAIL] = points[FollowUp.REWIND] = turn.marker = tail
                turn.middle, turn.has_reminder = 0, True

    # Predicting

    def _predict_follow_ups(self, turn: Turn, cursor: PrefixCursor) -> None:
        """Predict a hit for each follow-up, at its best checkpoint on the way to `cursor`."""
        turn.divergence_points[FollowUp.NEXT] = cursor.length
        chances = self._habits.chances(turn.kind, turn.tally)
        chances[FollowUp.REWIND] += _USER_SPEAKS * sum(chances) if turn.has_reminder else 0
        hits = [(length, chances[how]) for how, length in turn.divergence_points.items()]
        if turn.middle:
            hits.append((turn.middle, chances[FollowUp.FURTHER] + chances[FollowUp.EDIT]))
        totals: dict[Checkpoint, float] = defaultdict(float)
        for length, probability in hits:
            if checkpoint := cursor.last_checkpoint(length + self._reach):
                totals[checkpoint] += probability
        outdated = turn.predictions
        turn.predictions = [self._ranking.predict(*each) for each in totals.items()]
        self._ranking.withdraw(outdated)

    def _value_exactness(self, checkpoint: Checkpoint) -> None:
        """An exact hit saves a pass and keeps the same bits, however few tokens it gains."""
        self._ranking.raise_gain(checkpoint, min(self._pass, checkpoint.length / 8))

    def _hint(self, chain: HashChain, length: int, share: float) -> Hint:
        """A hint counts as saving its whole length, whatever checkpoint lies before it.

        One that is given again counts as saving the longest prompt, so that it outranks the rest.
        """
        is_repeated, seen = False, self._hints_seen
        if length <= len(chain.tokens):
            is_repeated = seen.pop(name := chain.digest(length), False)
            seen[name] = True
            if len(seen) > _HINTS_REMEMBERED:
                seen.popitem(last=False)
        return Hint(share, self._longest) if is_repeated else Hint(_HINTED * share, length)

    def _predict_hinted(self, turn: Turn, checkpoint: Checkpoint) -> None:
        if hint := turn.hints.pop(checkpoint.length, None):
            self._ranking.raise_gain(checkpoint, hint.least_gain)
            turn.other_predictions.append(self._ranking.predict(checkpoint, hint.probability))


def _missed(request: Request) -> int:
    """Where the tokens matched but the window or the state was gone; 0 if nothing was missed."""
    is_miss = request.reuse.reason in (Reason.STATE, Reason.WINDOW)
    return min(request.reuse.matched, request.reuse_limit) if is_miss else 0
