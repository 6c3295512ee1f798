from hypothesis import given
from hypothesis import strategies as st

from vmplan.console.names import natural
from vmplan.console.sections import Subject
from vmplan.console.top.index import Index
from vmplan.console.top.tables import CellType, Column, DeltaEncoder, entry

COLUMNS = Column("vm", CellType.NAME), Column("host", CellType.NAME), Column("cpu", CellType.NUMBER)
CLOUDS = st.dictionaries(
    st.integers(0, 12), st.tuples(st.integers(8, 11), st.sampled_from([None, 1, 2.5]))
)
ORDERS = {
    None: lambda vm, host, cpu: vm,
    "vm": lambda vm, host, cpu: vm,
    "host": lambda vm, host, cpu: (host, vm),
    "cpu": lambda vm, host, cpu: (-(cpu or 0), vm),
}


@given(st.lists(CLOUDS, max_size=5), st.sampled_from(list(ORDERS)))
def test_rows_stay_in_order_while_they_change(clouds, head):
    sent, index = DeltaEncoder(), Index()
    index.sort_by(head)
    for cloud in clouds:
        rows = {
            vm: entry((f"vm{vm}", f"h{host}", cpu), Subject(), natural(f"vm{vm}"))
            for vm, (host, cpu) in cloud.items()
        }
        index.apply(sent.replace(COLUMNS, rows))
        expected = sorted(cloud, key=lambda vm: ORDERS[head](vm, *cloud[vm]))
        assert [vm for vm, _ in index.found("")] == expected
        assert [vm for vm, _ in index.found("!host=H9")] == [
            v for v in expected if cloud[v][0] != 9
        ]
