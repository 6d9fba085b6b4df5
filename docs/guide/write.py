"""Write the guide's chapters from `kvcache/lessons/`: python docs/guide/write.py"""

from pathlib import Path

from kvcache import lessons
from kvcache.exercises.broken import FAULTS


def files():
    """The text of each chapter and picture, by name."""
    made, steps = {}, list(lessons.CHAPTERS)
    for number, step in enumerate(steps, 1):
        parts = ["<!-- Written by write.py from kvcache/lessons/ -->"]
        parts += [f"# {number}. {lessons.title(step)}", *lesson(step, made)]
        parts.append(f"```sh\nkvcache exercise start {step}\nkvcache exercise check {step}\n```")
        for topic in lessons.CHAPTERS[step]:
            parts += [f"## {lessons.title(topic)}", *lesson(topic, made)]
        later = steps[number:]
        onward = (
            f"[{lessons.title(later[0])}]({later[0]}.md)"
            if later
            else "[the real cache](README.md#the-real-cache)"
        )
        broken = [f"`{fault.name}`" for fault in FAULTS if fault.step == number]
        mend = f"[mend](README.md#broken-caches) {' and '.join(broken)}, then " * bool(broken)
        made[f"{step}.md"] = "\n\n".join([*parts, f"Next: {mend}{onward}\n"])
    return made


def lesson(topic, made):
    """Yield a lesson's paragraphs, and add its pictures to `made`."""
    for number, passage in enumerate(lessons.passages(topic), 1):
        yield passage.text
        if passage.code:
            yield f"```python\n{passage.code}\n```"
        if passage.printed:
            yield f"```text\n{passage.printed}\n```"
        if passage.picture:
            made[name := f"pictures/{topic}-{number}.svg"] = passage.picture.svg()
            yield f"![{lessons.title(topic)}, picture {number}]({name})"


if __name__ == "__main__":
    for name, text in files().items():
        (path := Path(__file__).parent / name).parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
