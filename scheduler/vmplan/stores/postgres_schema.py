"""PostgreSQL's tables, derived from SQLite's schema, and the function that commits to them.

Each shard has all the tables, in a schema of its own. The schema `vmplan` lists the shards, with
their leases and their clusters.
"""

import json
import math
import re
from collections.abc import Iterable

from vmplan.state.persistence.tables import ALL_TABLES, Changes, Row
from vmplan.stores import queries

DEFAULT_SHARD = "default"
ROWS_AT_ONCE = 2_000
"""How many rows one call encodes or decodes. Such a call holds up every other thread."""
CLOCK = "extract(epoch FROM clock_timestamp())::float8"
DEPOSED, OUT_OF_STEP, CLUSTER_TAKEN = "VM001", "VM002", "VM003"
"""The SQLSTATEs that `commit_changes` raises."""

HAS_REGISTRY = "SELECT 1 FROM pg_tables WHERE schemaname = 'vmplan' AND tablename = 'shards'"
REGISTRY = """
SELECT pg_advisory_xact_lock(hashtext('vmplan'));
CREATE SCHEMA IF NOT EXISTS vmplan;
CREATE TABLE IF NOT EXISTS vmplan.shards (
    name text COLLATE "C" PRIMARY KEY,
    format integer NOT NULL DEFAULT 0,
    epoch bigint NOT NULL DEFAULT 0,
    process text NOT NULL DEFAULT '',
    leased_until float8 NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS vmplan.clusters (
    cluster text COLLATE "C" PRIMARY KEY,
    shard text COLLATE "C" NOT NULL
)
"""
COLUMN_TYPES = """
SELECT relname::text, attname::text, format_type(atttypid, NULL)
FROM pg_attribute JOIN pg_class ON attrelid = pg_class.oid
WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
"""

_TYPES = {"INTEGER": "bigint", "REAL": "float8", "TEXT": 'text COLLATE "C"'}
_COLUMN = re.compile(rf'"?(\w+)"?\s+({"|".join(_TYPES)})\b')
_SQLITE_ONLY = re.compile(r"\b(WITHOUT ROWID|AUTOINCREMENT)\b")

# No sequential scans: a query plan made while a table was empty is cached for the whole session.
_COMMIT = """
CREATE OR REPLACE FUNCTION commit_changes(
    _shard text, _epoch bigint, _serial bigint, _now float8, _changes jsonb
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    _part jsonb;
    _taken text;
BEGIN
    UPDATE owner SET seen_at = _now, serial = serial + 1 WHERE epoch = _epoch AND serial = _serial;
    IF NOT FOUND THEN
        PERFORM FROM owner WHERE epoch = _epoch;
        RAISE 'it is not as this process left it' USING ERRCODE =
            CASE WHEN FOUND THEN '{out_of_step}' ELSE '{deposed}' END;
    END IF;
    _part := _changes -> 'claim';
    IF _part IS NOT NULL THEN
        INSERT INTO vmplan.clusters SELECT jsonb_array_elements_text(_part), _shard
            ON CONFLICT DO NOTHING;
        SELECT 'cluster ' || cluster || ' belongs to shard ' || shard INTO _taken
            FROM vmplan.clusters WHERE shard <> _shard AND _part ? cluster;
        IF FOUND THEN
            RAISE '%', _taken USING ERRCODE = '{cluster_taken}';
        END IF;
    END IF;
{steps}
END $$
"""
_dump = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode


def schema_of(shard: str) -> str:
    return f"vmplan_{shard}"


def translated(migration: str) -> str:
    """A SQLite migration in PostgreSQL's dialect."""
    plain = _SQLITE_ONLY.sub("", migration)
    return _COLUMN.sub(lambda column: f'"{column[1]}" {_TYPES[column[2]]}', plain)


def commit_function(column_types: Iterable[Row]) -> str:
    """A function that checks the epoch and applies `payload`, so a commit is one round trip."""
    types = {(table, column): kind for table, column, kind in column_types}
    deletes, puts, trims = {}, {}, {}
    for table in ALL_TABLES:
        kinds = [types[table.name, column] for column in table.columns]
        cells = ", ".join(_cell(index, kind) for index, kind in enumerate(kinds))
        keys = f"ARRAY(SELECT jsonb_array_elements_text(_part)::{kinds[0]})"
        rows = f"SELECT {cells} FROM jsonb_array_elements(_part) _row"
        deletes[f"delete {table.name}"] = queries.delete(table, f"= ANY({keys})")
        puts[f"put {table.name}"] = queries.upsert(table, rows)
        trims[f"trim {table.name}"] = queries.delete(table, f"<= (_part ->> 0)::{kinds[0]}")
    steps = "\n".join(
        f"    _part := _changes -> '{part}'; IF _part IS NOT NULL THEN {sql}; END IF;"
        for part, sql in (deletes | puts | trims).items()
    )
    return _COMMIT.format(
        steps=steps, deposed=DEPOSED, out_of_step=OUT_OF_STEP, cluster_taken=CLUSTER_TAKEN
    )


def _cell(index: int, kind: str) -> str:
    text = f"_row ->> {index}"
    if kind == "bigint":  # As in SQLite, a bool is a number.
        text = f"CASE {text} WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE {text} END"
    return f"({text})::{kind}"


def payload(changes: Changes, claim: list[str]) -> str:
    """The JSON for `commit_changes`. `claim` has the clusters that are new to this shard."""
    parts: dict[str, object] = {"claim": claim} if claim else {}
    parts |= {f"delete {table.name}": keys for table, keys in changes.delete.items()}
    parts |= {f"trim {table.name}": [last] for table, last in changes.trim.items()}
    members = [f"{_dump(name)}:{_dump(part)}" for name, part in parts.items()]
    for table, given in changes.put.items():
        rows = list({row[0]: row for row in given}.values())  # A statement writes no row twice.
        pieces = (rows[i : i + ROWS_AT_ONCE] for i in range(0, len(rows), ROWS_AT_ONCE))
        members.append(f'"put {table.name}":[{",".join(map(_dump_rows, pieces))}]')
    return f"{{{','.join(members)}}}"


def _dump_rows(rows: list[Row]) -> str:
    """Rows as JSON lists, with commas between them."""
    try:
        return _dump(rows)[1:-1]
    except ValueError:  # JSON has no infinity, but PostgreSQL reads the word.
        return _dump([[str(c) if c in (math.inf, -math.inf) else c for c in r] for r in rows])[1:-1]
