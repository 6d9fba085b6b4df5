"""Whether replaying chat requests takes time and memory in line with the size of the file."""

import json
import random
import string
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Table, duration, peer, times
from benchmarks.traces import REPLAY, measured

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, WORDS = 100, 140  # of a chat, and of a message: about 30,000 tokens in the end
PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def chats(counts=(1_000, 10_000)):
    tokenizer = peer("kvcache.engine").Tokenizer(MODEL)
    vocabulary = (tokenizer.decode([each]) for each in range(1_000, 9_000))
    words = [w for w in vocabulary if w[0] == " " and set(w[1:]) <= set(string.ascii_lowercase)]
    table = Table(
        "Replay of chats",
        "`kvcache replay --model` with SmolLM2, on interleaved chats that each grow to 30,000 "
        "tokens in 100 turns. A time in the system prompt breaks every prefix. One run each, with "
        "its peak resident size, beside Python only parsing the file's JSON.",
        ["requests", "system prompt", "file", "memory", "time", "parsing", "ratio"],
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "requests.jsonl")
        for has_time in (False, True):
            for count in counts:
                _write(path, count, words, has_time)
                seconds, peak = measured([*REPLAY, path, "--model", MODEL])
                parsing, _ = measured([sys.executable, "-c", PARSE, path])
                sizes = (f"{each >> 20} MiB" for each in (path.stat().st_size, peak))
                taken = duration(seconds), duration(parsing), times(seconds / parsing)
                table.add(count, "with a time" if has_time else "fixed", *sizes, *taken)
    return table


def _write(path, count, words, has_time):
    rng = random.Random(0)

    def message(role):
        return json.dumps({"role": role, "content": "".join(rng.choices(words, k=WORDS))})

    rules = "".join(rng.choices(words, k=1_000))
    histories = [[] for _ in range(max(count // TURNS, 1))]
    with path.open("w") as file:
        for number in range(count):
            history = histories[number % len(histories)]
            history += [message("assistant")] * bool(history) + [message("user")]
            time = f"It is {number // 3600:02}:{number // 60 % 60:02}:{number % 60:02}.\n"
            system = json.dumps({"role": "system", "content": f"{time * has_time}Rules:{rules}"})
            file.write(f'{{"messages": [{system}, {", ".join(history)}]}}\n')
