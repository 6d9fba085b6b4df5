"""Cut the file of any step, solved or not, from the one finished cache in `solutions/`.

Comments there say when each part arrives. They nest, and `# end` closes the last that was opened.

    # from step 4       is given in step 4, and is in no earlier file. It may also end a line
    # step 4: a hint    is the learner's to write in step 4. The starter has only the hint
"""

import re
import textwrap
from collections.abc import Iterable
from importlib import resources

_PART = re.compile(
    r"^(?P<indent> *)# (?:from step (?P<given>\d)\n"
    r"|step (?P<task>\d): "
    r"(?P<hint>.*\n(?:(?P=indent)# (?!step \d:|from step \d\n|end\n|TODO:).*\n)*))"
    r"(?P<body>(?:(?! *# (?:step \d:|from step \d\n)).*\n)*?) *# end\n",
    re.MULTILINE,
)
"""A part that has no other part inside it."""


def joined(modules: Iterable[str]) -> str:
    """The modules as one text with no docstring. Only the first keeps its imports."""
    folder = resources.files("kvcache.exercises.solutions")
    first, *rest = ((folder / f"{name}.py").read_text("utf-8") for name in modules)
    bodies = [first.partition("\n\n")[2], *(text.partition("\n\n\n")[2] for text in rest)]
    return "\n\n".join(bodies)


def cut(text: str, step: int, solved: bool) -> str:
    """What there is of the text at a step."""
    text = re.sub(
        r"^(.*\S)  # from step (\d)\n",
        lambda line: f"{line[1]}\n" * (int(line[2]) <= step),
        text,
        flags=re.MULTILINE,
    )

    def replacement(part: re.Match[str]) -> str:
        if int(part["given"] or part["task"]) > step:
            return ""
        if solved or part["task"] != str(step):
            return part["body"]
        hint, margin = re.sub(r"\n *# ", " ", part["hint"]), f"{part['indent']}# "
        todo = textwrap.fill(f"TODO: {hint}", 100, initial_indent=margin, subsequent_indent=margin)
        before, after = part.string[: part.start()], part.string[part.end() :]
        is_whole_method = before.endswith('"""\n') and after[:1] in ("", "\n")
        return f"{todo}\n" + f"{part['indent']}raise NotImplementedError\n" * is_whole_method

    while _PART.search(text):
        text = _PART.sub(replacement, text)
    return re.sub(r"\n{4,}", "\n\n\n", text).strip() + "\n"
