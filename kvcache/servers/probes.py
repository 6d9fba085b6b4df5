"""The probes. Each sends a few requests, and returns pairs of a reference and a warm reply.

A finding's script is made of these same functions, so they use nothing but their arguments:

- `text(n)` gives about `n` tokens that no server has seen.
- `ask(*turns)` sends a prompt and gives a short answer, or one of `tokens` tokens. With `cold` it
  asks the server to ignore its cache.

The reuse that is measured is that of the first pair's warm reply.
"""

# mypy: disable-error-code="no-untyped-def"

from concurrent.futures import ThreadPoolExecutor


def resend(ask, text, size, answer):
    prompt = text(size)
    first = ask(prompt, tokens=answer)
    return [(first, ask(prompt))]


def next_turn(ask, text, size, answer):
    prompt, question = text(size), text(16)
    said = ask(prompt, tokens=answer).text
    warm = ask(prompt, said, question)
    return [(ask(prompt, said, question, cold=True), warm)]


def parting(ask, text, size, ending):
    shared, old, new = text(size), text(ending), text(ending)
    first, warm = ask(shared + old), ask(shared + new)
    again = ask(shared + old)
    return [(ask(shared + new, cold=True), warm), (first, again)]


def return_after_another(ask, text, size):
    prompt, other = text(size), text(size - 7)
    first = ask(prompt)
    ask(other)
    return [(first, ask(prompt))]


def repeats(ask, text, size, answer):
    prompt = text(size)
    first = ask(prompt, tokens=answer)
    return [(first, ask(prompt, tokens=answer)), (first, ask(prompt))]


def side_by_side(ask, text, size):
    prompts = [text(size - 9 * number) for number in range(3)]
    alone = [ask(prompt) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        return list(zip(alone, pool.map(ask, prompts), strict=True))
