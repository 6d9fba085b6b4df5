import json

import pytest

from kvcache.cli import main
from tests import chat_traffic
from tests.engine import folders


@pytest.fixture
def model(tmp_path):
    """Makes the options for a model with a token for each byte."""

    def make(template=chat_traffic.CHATML, config=folders.CONFIG):
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        folders.write_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "chat_template.jinja").write_text(template)
        return "--model", folder

    return make


@pytest.fixture
def command(tmp_path, capsys):
    """Replays records, and gives the status, standard output and standard error."""

    def run(records, *options):
        path = chat_traffic.write(tmp_path / "requests.jsonl", records)
        return main(["replay", str(path), *map(str, options)]), *capsys.readouterr()

    return run


@pytest.fixture
def replay(command):
    """Gives the JSON, with the first run's fields at the top."""

    def run(records, *options):
        status, out, err = command(records, "--json", *options)
        assert status == 0, err
        return (result := json.loads(out)) | result["runs"][0]

    return run
