import pytest

from tests.stores.postgres_rig import Database


@pytest.fixture(autouse=True)
def _patient_release(monkeypatch):
    """On a slow machine, a release that gave up would leave a long lease running."""
    monkeypatch.setattr("vmplan.stores.postgres._RELEASE_TIMEOUT", 100)


@pytest.fixture
def postgres():
    return Database.empty()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def location(request, tmp_path):
    """An unused database of each durable kind."""
    return Database.empty().url if request.param == "postgres" else str(tmp_path / "state.db")
