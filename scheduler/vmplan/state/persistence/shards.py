"""A cluster belongs to the first shard that uses it.

The store enforces that at each commit. The check here refuses a call early, with a clear message.
"""

from collections.abc import Iterable

from vmplan.errors import Conflict
from vmplan.state.persistence.tables import Row, Table

ELSEWHERE = Table("clusters", ("cluster", "shard"))
"""The other shards' clusters. A store that has shards loads them with the live tables."""


def check_clusters(elsewhere: Iterable[Row], clusters: Iterable[str]) -> None:
    """Refuse clusters that other shards own."""
    shards: dict[str, str] = dict(elsewhere)
    if shards:
        for cluster in clusters:
            if cluster in shards:
                raise Conflict(f"cluster {cluster} belongs to shard {shards[cluster]}")
