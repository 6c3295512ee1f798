import pytest

from vmplan.formats.scenario_file import read_scenario


@pytest.fixture
def scenario(tmp_path):
    """Makes a scenario from its text."""

    def read(text):
        (path := tmp_path / "scenario.toml").write_text(text, encoding="utf-8")
        return read_scenario(path)

    return read
