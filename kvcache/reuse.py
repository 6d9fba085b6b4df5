"""How much of a prompt was reused, and why not more."""

from dataclasses import dataclass, field
from enum import StrEnum


class Reason(StrEnum):
    COMPLETE = "complete"
    """All of the prompt but its last token."""
    PARTIAL = "partial"
    """All that matched."""
    COLD = "cold"
    """Nothing matched."""
    STATE = "state"
    """More matched, but a recurrent layer had no state at that length."""
    WINDOW = "window"
    """More matched, but a window or chunk layer no longer had its rows there."""
    DISABLED = "disabled"
    """Prefix caching is off."""
    LIMITED = "limited"
    """More matched than `reuse_at_most` allows."""


@dataclass(frozen=True)
class Reuse:
    """`length` tokens were taken over, of the `matched` that equal a cached prefix."""

    length: int
    matched: int
    reason: Reason
    from_store: int = 0
    """The part of `length` that memory alone would have missed."""

    store_fault: str = field(default="", compare=False, repr=False)
    """What went wrong with the store in this lookup or in a write since the last one."""

    def __str__(self) -> str:
        stored = f" ({self.from_store:,} from the store)" if self.from_store else ""
        reused = f"Reused {self.length:,} token{'s' * (self.length != 1)}{stored}"
        short = f"Reused {self.length:,} of the {self.matched:,} tokens that matched{stored}"
        if self.length < self.matched and self.reason in (Reason.COMPLETE, Reason.PARTIAL):
            return f"{short}: the sequence had computed the others before it caught up."
        if self.store_fault and self.reason is not Reason.COMPLETE:
            return f"{reused}. More may be stored, but the store failed ({self.store_fault})."
        remedy = f"lower checkpoint_interval, or pass checkpoint_at=[{self.matched}]"
        return {
            Reason.COMPLETE: f"{reused}: all but the last, which is computed for its logits.",
            Reason.PARTIAL: f"{reused}: all that matched. If more of this prompt was sent before, "
            "a larger capacity would have kept it.",
            Reason.COLD: "Reused nothing: no cached prefix has this start, salt and adapter. "
            "If it was sent before, a larger capacity would have kept it.",
            Reason.STATE: f"{short}: no recurrent state was kept at that length. "
            f"To keep one, raise checkpoints, {remedy}.",
            Reason.WINDOW: f"{short}: the window had moved on from there. "
            f"To keep it, raise checkpoints or rewind, {remedy}.",
            Reason.LIMITED: f"{short}: reuse_at_most allows no more.",
            Reason.DISABLED: "Reused nothing: prefix_caching is False.",
        }[self.reason]
