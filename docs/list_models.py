"""Write the lists at the end of models.md from the planner's tables."""

import textwrap
from pathlib import Path

from kvcache.models.families import FAMILIES
from kvcache.models.gguf_families import GGUF_FAMILIES
from kvcache.models.refusals import REFUSED

PAGE, HEADING = Path(__file__).with_name("models.md"), "## The types\n\n"


def page():
    def listed(lead, names):
        quoted = ", ".join(f"`{name}`" for name in sorted(names))
        return textwrap.fill(f"{lead} {quoted}.", 100, break_on_hyphens=False)

    parts = [
        listed("**`model_type`:**", (name.removesuffix("_text") for name in FAMILIES)),
        listed("**GGUF architecture:**", GGUF_FAMILIES),
        "Encoder-decoders are refused. So is a model that:",
    ]
    rows = (
        f"| {reason} | {', '.join(f'`{name}`' for name in REFUSED if REFUSED[name] == reason)} |"
        for reason in dict.fromkeys(REFUSED.values())
    )
    parts.append("\n".join(["| reason | types |", "| --- | --- |", *rows]))
    return PAGE.read_text("utf-8").partition(HEADING)[0] + HEADING + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
