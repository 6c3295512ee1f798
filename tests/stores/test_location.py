import sys
import traceback
from pathlib import Path

import pytest

from vmplan import InputError
from vmplan.stores.location import client_at, store_at

SECRET = "hunter2"


@pytest.mark.parametrize("reach", [store_at, client_at])
@pytest.mark.parametrize(
    ("url", "name"),
    [
        (f"postgresql://me:{SECRET}@db:5433/cloud", "postgresql://me@db:5433/cloud"),
        (f"postgres://db/cloud?user=me&password={SECRET}", "postgresql://me@db/cloud"),
        (f"postgresql://me:a%40{SECRET}@db1,db2/cloud", "postgresql://me@db1,db2/cloud"),
        (
            f"postgresql:///cloud?host=/run/db&sslpassword={SECRET}",
            "postgresql:///cloud?host=/run/db",
        ),
    ],
)
def test_a_url_is_named_without_its_password(reach, url, name):
    assert reach(url).name == name


@pytest.mark.parametrize("reach", [store_at, client_at])
@pytest.mark.parametrize(
    "location",
    [
        f"postgresql://me:a@{SECRET}@db/cloud",
        f"postgresql://me:a/{SECRET}@db/cloud",
        f"postgresql://me:12/{SECRET}@db/cloud",
        f"postgresql://me:{SECRET}%zz@db/cloud",
        f"postgresql://me:{SECRET}%ff@db/cloud",
        f"postgresql://me:{SECRET}/cloud",
        f"postgresql://me:{SECRET}@db..invalid/cloud",
        f"postgresql://me:{SECRET}@[::1/cloud",
        f"postgresql://me:{SECRET}@db/cloud?colour=red",
        f"postgresql://db?password={SECRET}@a",
        f"postgresql://me:{SECRET}\0@db/cloud",
        f"postgresql+asyncpg://me:{SECRET}@db/cloud",
        f" postgresql://me:{SECRET}@db/cloud",
        f"mysql://me:{SECRET}@db/cloud",
        f"host=db password={SECRET}",
        Path(f"postgresql://me:{SECRET}@db/cloud"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(reach, location):
    with pytest.raises(InputError, match="postgresql://") as caught:
        reach(location)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_a_url_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InputError, match=r"checkout: pip install '\.\[postgres\]'"):
        store_at("postgresql://db/cloud")
