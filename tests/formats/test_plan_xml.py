import pytest

from vmplan import Action, InputError, Operation, Plan
from vmplan.drivers.opennebula.model.tracker import Decision
from vmplan.drivers.opennebula.plugin.plan_xml import plan_xml
from vmplan.formats.plan_file import read_plan

PLAN = """<?xml version="1.0" encoding="UTF-8"?>
<PLAN>
  <ID>-1</ID>
  <ACTION>
    <VM_ID>4</VM_ID><HOST_ID>1</HOST_ID><DS_ID>100</DS_ID><OPERATION>deploy</OPERATION>
    <NIC><NIC_ID>0</NIC_ID><NETWORK_ID>2</NETWORK_ID></NIC>
    <NIC><NIC_ID>1</NIC_ID><NETWORK_ID>3</NETWORK_ID></NIC>
  </ACTION>
  <ACTION><VM_ID> 5 </VM_ID><OPERATION>migrate</OPERATION><HOST_ID>2</HOST_ID></ACTION>
</PLAN>
"""
ACTIONS = [Action.deploy("4", host="1"), Action.migrate("5", source="0", host="2")]


def read(tmp_path, text, name="plan.xml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_plan(tmp_path / name, {"5": "0"}.get)


@pytest.mark.parametrize("name", ["plan.xml", "PLAN.XML", "plan"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    assert read(tmp_path, PLAN.replace("\n", "\r\n"), name, encoding) == Plan(ACTIONS)


def test_a_plan_with_a_clusters_id_optimizes_that_cluster(tmp_path):
    assert read(tmp_path, PLAN.replace("-1", "100")) == Plan(ACTIONS, optimizes="100")


def test_a_prefetch_is_never_written():
    with pytest.raises(InputError, match="PLAN XML has no prefetch"):
        plan_xml([Decision(Operation.PREFETCH, vm=4, host=1, datastore=0)])


def test_an_action_that_oned_has_done_is_left_out(tmp_path):
    text = PLAN.replace("<DS_ID>", "<STATE>2</STATE><DS_ID>")
    assert read(tmp_path, text) == Plan(ACTIONS[1:])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" 5 ", "6", "ACTION 2: the controller does not know where VM 6 is"),
        (" 5 ", "web", "ACTION 2: VM_ID must be a whole number, not 'web'"),
        ("<HOST_ID>1</HOST_ID>", "", "ACTION 1: HOST_ID is missing"),
        ("<HOST_ID>1", "<HOST_ID>-1", "ACTION 1: HOST_ID must be at least 0"),
        ("DS_ID", "HOST_ID", "ACTION 1: HOST_ID is given twice"),
        ("ACTION", "ACTIONS", "unknown element 'ACTIONS'; did you mean 'ACTION'"),
        ("deploy", "reboot", "ACTION 1: OPERATION must be one of deploy, .*, resume, not"),
        ("deploy", "Prefetch", "ACTION 1: PLAN XML has no prefetch; use a JSON or TOML plan"),
        ("<PLAN>", "<!DOCTYPE PLAN><PLAN>", "line 2: a DOCTYPE is not accepted"),
        ("</PLAN>", "", "not valid XML"),
    ],
)
def test_a_bad_plan_is_refused_with_the_place_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"plan\.xml: .*{message}"):
        read(tmp_path, PLAN.replace(old, new))
