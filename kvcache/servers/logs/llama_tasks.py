"""From the counts in a llama-server task's lines, work out what its request matched and reused.

Which counts there are depends on the build and the verbosity. At the default, a log has only the
tokens computed, the tokens generated, the slot's final length, and a similarity of three decimals.
"""

from dataclasses import dataclass

from kvcache.servers.logs.record import Request

ROUNDING = 0.0005  # of a ratio with three decimals
_LONGEST_DRAFT = 64


@dataclass(slots=True)
class Choice:
    """What the server said as it chose a slot, and perhaps filled it from its prompt cache."""

    slot: str | None = None
    matched: int | None = None
    held: int | None = None
    similarity: float | None = None
    """The matched tokens as a share of the new prompt."""
    kept: float = 0
    """And as a share of the tokens held."""
    other_slot: tuple[int, int | None] | None = None
    """If a slot that was not chosen matched more: how much, and of how long a prompt."""
    is_from_host: bool = False
    is_unrestored: bool = False
    lacks_cells: bool = False
    changes_lora: bool = False


@dataclass(slots=True)
class Task:
    key: tuple[str, str]
    request: Request
    choice: Choice
    prompt: int | None = None
    held: int | None = None
    """The slot's length before this task."""
    earlier_prompt: int | None = None
    matched: int | None = None
    least_matched: int = 0
    resumed_at: int | None = None
    computed: int | None = None
    generated: int | None = None
    accepted_drafts: int = 0
    discarded: int = 0
    """By context shifts."""
    final_tokens: int | None = None
    is_cut: bool = False
    is_child: bool = False
    """One of several answers to a prompt, which another task has computed."""
    is_explained: bool = False
    """Whether a line gave a reason for computing matched tokens again."""

    @property
    def has_ended(self) -> bool:
        return self.final_tokens is not None

    def follow(self, earlier: "Task | None") -> None:
        """`earlier` had the slot before. Its tokens are there, unless others were restored."""
        if self.choice.is_from_host:
            self.held = self.choice.held
        elif earlier:
            self.held, self.earlier_prompt = earlier.final_tokens, earlier.request.prompt_tokens

    def complete(self) -> None:
        """Fill in the request."""
        request, reused = self.request, None if self.is_child else self._reused()
        if reused is None:
            return
        prompt = self.prompt
        if prompt is None and self.computed is not None:
            prompt = reused + self.computed
        request.prompt_tokens, request.reused_tokens = prompt, reused
        if self.computed is None and prompt and self.final_tokens == prompt:
            return  # an embedding or a reranking, which never reuses anything
        matched = self._matched(prompt)
        request.has_lost_match = self.choice.is_unrestored
        request.matched_tokens = None if matched is None else max(matched, reused)
        request.parts_at = request.matched_tokens or reused
        request.earlier_tokens = self.earlier_prompt or self.held
        if not request.earlier_tokens and self.choice.kept > 0:
            request.earlier_tokens = round(request.parts_at / self.choice.kept)
        if self.choice.other_slot:
            request.parts_at, request.earlier_tokens = self.choice.other_slot

    def _reused(self) -> int | None:
        if self.prompt is not None and self.computed is not None and self.computed <= self.prompt:
            return self.prompt - self.computed
        if self.resumed_at is not None:
            return self.resumed_at
        if self.final_tokens is None or self.computed is None or not self.generated:
            return None
        fed = self.generated - 1  # the last token is never fed
        most = self.final_tokens + self.discarded - fed - self.computed
        if most < -1:  # tokens went missing in a way that the log does not show
            return None
        return self._without_drafts(most, self.computed) if most > 0 else 0

    def _without_drafts(self, most: int, computed: int) -> int:
        """Drafts that were accepted past the answer's end are in the slot, yet in no count."""
        if not self.accepted_drafts:
            return most
        self.request.is_estimate = True
        least = most - min(self.accepted_drafts, _LONGEST_DRAFT)
        similarity, kept = self.choice.similarity, self.choice.kept
        if similarity is None:
            return most if least > 0 else 0
        bounds = [most]
        if (share := similarity + ROUNDING) < 1:
            bounds.append(int(computed * share / (1 - share)))
        if self.held and kept > 0:
            bounds.append(int(self.held * min(kept + ROUNDING, 1)))
        # A bound below `least` is of the slot's old prompt, which was replaced without a word.
        return min(bound for bound in bounds if bound >= least)

    def _matched(self, prompt: int | None) -> int | None:
        for exact in (self.matched, self.choice.matched):
            if exact is not None:
                return exact
        estimates = [self.least_matched] if self.least_matched else []
        if prompt and self.choice.similarity is not None:
            estimates.append(round(self.choice.similarity * prompt))
        self.request.match_is_rounded = bool(estimates)
        return max(estimates, default=None)
