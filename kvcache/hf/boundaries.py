"""Where a chat's messages begin, as far as its token ids show. Later prompts often part there."""

from typing import Any

import numpy as np

_WORTH_A_PASS = 128  # the tokens that a checkpoint must save, to pay for cutting the prompt


def end_tokens(model: Any) -> list[int]:
    """A chat template closes each message with a token that also stops generation."""
    configs = getattr(model, "generation_config", None), model.config.get_text_config(decoder=True)
    stated = [getattr(config, "eos_token_id", None) for config in configs]
    return sorted({int(token) for each in stated if each is not None for token in np.ravel(each)})


def boundaries(prompt: list[int], ends: list[int], matched: int) -> list[int]:
    """Where the system prompt ends, and where the last message begins, if those are new."""
    starts = (np.flatnonzero(np.isin(prompt, ends)) + 1).tolist()
    chosen = [matched]
    for start in [*starts[:-1][:1], *starts[-2:-1]]:  # after the last one, the answer begins
        if start >= chosen[-1] + _WORTH_A_PASS:
            chosen.append(start)
    return chosen[1:]
