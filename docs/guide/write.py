"""Write the guide's chapters from `kvcache/lessons/`: python docs/guide/write.py"""

from pathlib import Path

from kvcache import lessons


def files():
    """The text of each chapter and picture, by name."""
    made = {}
    for topic, later in zip(lessons.TOPICS, [*lessons.TOPICS[1:], None], strict=True):
        parts = [f"<!-- Written by write.py from kvcache/lessons/{topic}.md -->"]
        parts.append(f"# {lessons.title(topic)}")
        for number, passage in enumerate(lessons.passages(topic), 1):
            parts += [passage.text, f"```python\n{passage.code}\n```"]
            if passage.printed:
                parts.append(f"```text\n{passage.printed}\n```")
            if passage.picture:
                made[name := f"pictures/{topic}-{number}.svg"] = passage.picture.svg()
                parts.append(f"![{str(passage.picture).splitlines()[0]}]({name})")
        onward = (
            f"[{lessons.title(later)}]({later}.md)" if later else "[In an engine](../engine.md)"
        )
        made[f"{topic}.md"] = "\n\n".join([*parts, f"Next: {onward}\n"])
    return made


if __name__ == "__main__":
    for name, text in files().items():
        (path := Path(__file__).parent / name).parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
