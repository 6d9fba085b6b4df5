"""Read a lesson of the guide, with pictures, to learn how a cache works."""

import argparse
import contextlib
import posixpath
import re
import sys
import textwrap

import kvcache as kv
from kvcache import lessons
from kvcache.cli import output
from kvcache.exercises.broken import FAULTS

_ALSO = {"index": "cells", "recurrent": "state", "blocks": "hashes", "block-hashes": "hashes"}
_ALSO |= {"quantization": "quantisation", "tables": "pages", "preemption": "eviction"}
_LINK = re.compile(r"\[([^]]+)\]\(([^)]+)\)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topic", nargs="?", metavar="TOPIC", help=", ".join(lessons.TOPICS))


def run(arguments: argparse.Namespace) -> int:
    if arguments.topic is None:
        _list(arguments.json)
        return 0
    topic = _topic(arguments.topic)
    title, passages = lessons.title(topic), lessons.passages(topic)
    if arguments.json:
        steps = [{"text": p.text, "code": p.code, "output": _shown(p)} for p in passages]
        output.as_json({"topic": topic, "title": title, "steps": steps})
        return 0
    print(f"{title}\n{'=' * len(title)}\n")
    for number, passage in enumerate(passages):
        if number and sys.stdin.isatty() and sys.stdout.isatty():
            with contextlib.suppress(EOFError):
                input("[Enter to go on]\n")
        for paragraph in passage.text.split("\n\n"):
            output.say(_LINK.sub(_as_path, " ".join(paragraph.split())))
            output.say()
        if passage.code:
            print(textwrap.indent(passage.code, "> ", lambda line: True), end="\n\n")
            print(_shown(passage), end="\n\n")
    if topic in lessons.CHAPTERS:
        output.say(f"Exercise: kvcache exercise start {topic}")
    for number, (step, more) in enumerate(lessons.CHAPTERS.items(), 1):
        if topic == [step, *more][-1]:
            for fault in (fault for fault in FAULTS if fault.step == number):
                output.say(f"A broken cache to mend: kvcache exercise start {fault.name}")
    if later := lessons.TOPICS[lessons.TOPICS.index(topic) + 1 :]:
        output.say(f"Next: kvcache explain {later[0]}")
    else:
        output.say("Next: the real cache, as docs/guide/README.md lists it")
    return 0


def _list(as_json: bool) -> None:
    titles = {topic: lessons.title(topic) for topic in lessons.TOPICS}
    if as_json:
        output.as_json({"topics": titles})
    else:
        steps = {topic: number for number, topic in enumerate(lessons.CHAPTERS, 1)}
        rows = [(steps.get(topic, ""), topic, title) for topic, title in titles.items()]
        output.table(["step", "topic", "what it explains"], rows, left=3)


def _as_path(link: re.Match[str]) -> str:
    """A terminal has no links, so name the file in the repository."""
    return posixpath.normpath(f"docs/guide/{link[2]}")


def _topic(given: str) -> str:
    """A topic's name, or enough of its beginning, or a step's number."""
    names = {topic: topic for topic in lessons.TOPICS} | _ALSO
    names |= {str(number): topic for number, topic in enumerate(lessons.CHAPTERS, 1)}
    found = {topic for name, topic in names.items() if name.startswith(given.lower())}
    if len(found) != 1:
        raise kv.InvalidInputError(f"unknown topic {given!r}; give {', '.join(lessons.TOPICS)}")
    return found.pop()


def _shown(passage: lessons.Passage) -> str:
    return "\n\n".join(filter(None, [passage.printed, str(passage.picture or "")]))
