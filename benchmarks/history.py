"""Which of other engines' past faults the oracle finds.

Releases are installed in a temporary folder, beside the packages of .ci/peers.txt and .ci/vllm.txt.
Name a folder in KVCACHE_HISTORY to keep them and their reports. The work can then be done in parts,
as by `python -m benchmarks.history vllm==0.17.1`. Delete its `reports` when the oracle changes.
"""

import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Table
from benchmarks.past_faults import FAULTS, Fault
from kvcache.conformance import Finding, Report
from tests.integration import vllm_install

MISSES = """\
Why it misses:

- 51694 needs two images in a prompt's last block, an answer that fills it, and a set-up that \
promises reuse. The scenarios seldom bring all three together.
- 503 is in no release: it came with [487](https://github.com/ml-explore/mlx-lm/pull/487), after \
0.28.0. It was listed by mistake, and counts as a miss.
- 3489, to judge by its fix, needs the later of two equal blocks to be freed first, and the \
adapter gives all requests of a batch answers of one length. One finding fits it, but that fails \
alike on both releases, so it is probably another fault.
- 3854 is hidden by [faults that are still open](findings.md#openvino-genai), which end most \
examples early."""


class Release:
    """One version of an engine, in a folder of its own."""

    def __init__(self, home: Path, engine: str, version: str) -> None:
        self._home, self._engine, self._version = home, engine, version
        self._folder = home / "releases" / f"{engine}-{version}"

    def check(self, target: str) -> Report:
        return self._call("default_run", target)

    def passes(self, target: str, finding: Finding) -> bool:
        return self._call("passes", target, finding.setup, finding.operations)

    def _call(self, *call):
        """Call a function of `past_run` in a process that has this release, only once."""
        name = hashlib.sha256(repr(call).encode()).hexdigest()[:16]
        path = self._home / "reports" / f"{self._folder.name}-{name}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._python("-m", "benchmarks.past_run", path, input=pickle.dumps(call), check=True)
        return pickle.loads(path.read_bytes())

    def _python(self, *arguments, **options) -> subprocess.CompletedProcess:
        if not self._folder.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", self._folder, *self._requirements()], check=True)
        paths = [vllm_install.ROOT, self._folder]
        paths += [vllm_install.FOLDER] if self._engine == "vllm" else []
        settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONHASHSEED": "0"}
        settings |= vllm_install.SETTINGS | {"VLLM_LOGGING_LEVEL": "ERROR"}
        return subprocess.run([sys.executable, *arguments], env=os.environ | settings, **options)

    def _requirements(self) -> list[str]:
        """The release, and what it needs in another version than today's."""
        engine, version = self._engine, self._version
        others = []
        if engine == "openvino-genai":
            others = [f"openvino=={version.removesuffix('.0')}", f"openvino-tokenizers=={version}"]
        elif engine == "vllm":
            others = ["openai-harmony==0.0.8", "partial-json-parser==0.2.1.1.post7"]
        elif engine == "transformers":
            others = ["huggingface-hub==1.31.0", *["tokenizers==0.22.2"] * (version == "5.14.1")]
        return [f"{engine}=={version}", *others]


class Verdict(NamedTuple):
    """The table's cells."""

    found: str
    clean: str
    is_found: bool = False


def verdict(home: Path, fault: Fault) -> Verdict:
    old, fixed = (Release(home, fault.engine, version) for version in (fault.old, fault.fixed))
    clean = "**no**" if any(map(fault.fits, fixed.check(fault.target).findings)) else "yes"
    for finding in filter(fault.fits, old.check(fault.target).findings):
        if fixed.passes(fault.target, finding):
            return Verdict(
                f"`{finding.rule}`, in {len(finding.operations)} operations", clean, True
            )
    return Verdict("**no**", clean)


def history() -> Table:
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(os.environ.get("KVCACHE_HISTORY", temporary))
        verdicts = [verdict(home, fault) for fault in FAULTS]
    found = sum(each.is_found for each in verdicts)
    table = Table(
        "Past faults that the oracle finds",
        f"The default run finds {found} of these {len(FAULTS)} ({found / len(FAULTS):.0%}). A "
        "finding counts if its operations pass on the first fixed release and "
        "[fit the report](../benchmarks/past_faults.py), as a model read it. A release is clean if "
        "no finding of its own default run fits. [The adapters](../benchmarks/past_adapters) are "
        "fitted to old interfaces, and have no hints. The list was fixed before the run and mostly "
        "comes from the parts that an adapter can drive, so it is no random sample. The oracle was "
        "improved with these faults known. It gained moved and several images, and after misses it "
        "gained new requests in a batch, examples without reuse, and errors told apart by their "
        "line. Of the two faults that 738 mends, the one that counts was chosen after the run, "
        "and the tests for 3489 and 45357 were made stricter then. The scheduler of vLLM 0.23 and "
        "0.24 runs without offloading, and without hashes of part of a block. Findings that fit "
        "no row were not examined."
        f"\n\n{MISSES}",
        ["engine", "fault", "release", "found", "fixed in", "clean there"],
    )
    for fault, each in zip(FAULTS, verdicts, strict=True):
        link = f"[{fault.report.rpartition('/')[2]}]({fault.report}): {fault.summary}"
        table.add(fault.engine, link, fault.old, each.found, fault.fixed, each.clean)
    return table


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        name, _, wanted = argument.partition("==")
        release = Release(Path(os.environ["KVCACHE_HISTORY"]), name, wanted)
        faults = [f for f in FAULTS if f.engine == name and wanted in (f.old, f.fixed)]
        for each in {fault.target for fault in faults}:
            print(release.check(each))
