import pytest

from kvcache.cli import main


@pytest.fixture
def cli(capsys):
    """Run the command, and return its status, standard output and standard error."""
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
