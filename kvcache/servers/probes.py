"""The probes. Each sends a few requests, and returns pairs of a cold and a warm reply.

A finding's script is made of these same functions, so they use nothing but their arguments:

- `text(n)` gives about `n` tokens that no server has seen, so a prompt's first run is cold.
- `ask(*turns)` sends a prompt and gives a short answer, or one of `tokens` tokens. With `cold` it
  has the server ignore its cache, and gives None if the server cannot.

The reuse that is measured is that of the first pair's warm reply.
"""

# mypy: disable-error-code="no-untyped-def"

from concurrent.futures import ThreadPoolExecutor


def resend(ask, text, size, answer):
    prompt = text(size)
    first = ask(prompt, tokens=answer)
    return [(first, ask(prompt))]


def resend_often(ask, text, size, answer, times):
    prompt = text(size)
    first, *_ = [ask(prompt, tokens=answer) for _ in range(times)]
    return [(first, ask(prompt))]


def next_turn(ask, text, size, answer, parts):
    parts = {name: text(size // 50) for name in parts}
    turns = [text(0), text(0)] * ("thought" in parts) + [text(size)]
    turns += [ask(*turns, tokens=answer, **parts).text or "Yes.", " " + text(12)]
    warm = ask(*turns, **parts)
    return [(ask(*turns, cold=True, **parts), warm)]


def shuffle(ask, text, size):
    turns = text.task("Shuffle", size)
    first = ask(*turns)
    return [(first, ask(*turns))]


def recital(ask, text, size, answer):
    turns = text.task("Repeat", size)
    first = ask(*turns, tokens=answer)
    return [(first, ask(*turns, tokens=answer))]


def parting(ask, text, size, ending):
    shared, old, new = text(size) + " ", text(ending), text(ending)
    first, warm = ask(shared + old), ask(shared + new)
    again = ask(shared + old)
    return [(ask(shared + new, cold=True), warm), (first, again)]


def lost_middle(ask, text, size):
    start, middle, end = text(size // 8), text(size // 8), text(size * 3 // 4)
    ask(f"{start} {middle} {end}")
    return [(None, ask(f"{start} {end}"))]


def return_after_another(ask, text, size):
    prompt, other = text(size), text(size - 7)
    first = ask(prompt)
    ask(other)
    return [(first, ask(prompt))]


def pushed_out(ask, text, size, others):
    timed, *prompts = [text(size) for _ in range(4)]
    firsts = [ask(timed, tokens=1), *map(ask, prompts)]
    for _ in range(others):
        ask(text(size), tokens=1)
    return list(zip(firsts, [ask(timed, tokens=1), *map(ask, prompts)], strict=True))


def repeats(ask, text, size, answer):
    prompt = text(size)
    first = ask(prompt, tokens=answer)
    return [(first, ask(prompt, tokens=answer)), (first, ask(prompt))]


def side_by_side(ask, text, size):
    prompts = [text(size - 9 * number) for number in range(3)]
    alone = [ask(prompt) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        return list(zip(alone, pool.map(ask, prompts), strict=True))
