import pytest

from tests.stores.postgres_rig import Database


@pytest.fixture
def postgres():
    return Database.empty()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def location(request, tmp_path):
    """An unused database of each durable kind."""
    return Database.empty().url if request.param == "postgres" else str(tmp_path / "state.db")
