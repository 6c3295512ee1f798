import attrs
import pytest

from vmplan import InputError
from vmplan.drivers.opennebula.model.rank_conf import RankConf, find_conf, read_conf

TEXT = """# Réglages
MAX_HOST = 4   # a round
memory_system_ds_scale = "0.5"
DIFFERENT_VNETS = no
DEFAULT_SCHED = [
   POLICY = 3,  # custom
   RANK   = "- (RUNNING_VMS * 50 + FREE_CPU)"
]
DEFAULT_DS_SCHED=[policy=0]
LOG = [ SYSTEM = "file", DEBUG_LEVEL = 3 ]"""
CONF = RankConf(
    max_host=4,
    memory_scale=0.5,
    different_vnets=False,
    host_rank="- (RUNNING_VMS * 50 + FREE_CPU)",
    datastore_rank="- FREE_MB",
)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "rank.conf").write_bytes(text.encode(encoding))
    return read_conf(tmp_path / "rank.conf")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, newline, encoding):
    assert read(tmp_path, TEXT.replace("\n", newline), encoding) == CONF


@pytest.mark.parametrize(
    ("name", "field", "ranks"),
    [
        ("SCHED", "host_rank", ["RUNNING_VMS", "- RUNNING_VMS", "FREE_CPU", "X", "PRIORITY"]),
        ("DS_SCHED", "datastore_rank", ["- FREE_MB", "FREE_MB", "X", "PRIORITY"]),
        ("NIC_SCHED", "network_rank", ["USED_LEASES", "- USED_LEASES", "X", "PRIORITY"]),
    ],
)
def test_each_policy_is_a_rank(tmp_path, name, field, ranks):
    texts = (f"DEFAULT_{name} = [POLICY = {policy}, RANK = X]" for policy in range(len(ranks)))
    assert [getattr(read(tmp_path, text), field) for text in texts] == ranks


def test_without_a_file_the_shipped_settings_hold_and_a_file_need_set_no_limit(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ONE_LOCATION", str(tmp_path))
    assert find_conf().max_host == 1
    (tmp_path / "etc/schedulers").mkdir(parents=True)
    (tmp_path / "etc/schedulers/rank.conf").write_text("# nothing\n")
    assert find_conf() == attrs.evolve(RankConf(), max_host=0)
    with pytest.raises(InputError, match=r"absent\.conf: cannot be read"):
        find_conf(tmp_path / "absent.conf")


def test_what_rank_passes_over_in_silence_gets_a_warning(tmp_path):
    conf = read(tmp_path, "MAX_HOST = 2\nMAX_HOSTS = 3\n\nMAX_HOST = 4\n")
    assert conf.max_host == 2
    assert [warning.partition(", ")[2] for warning in conf.warnings] == [
        "line 2: 'MAX_HOSTS' is not a setting",
        "line 4: MAX_HOST is set again; the first counts",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MAX_HOST = -1", "line 2: MAX_HOST must be a whole number, zero or more, not '-1'"),
        ("MAX_HOST =\nLOG = x", "line 2: MAX_HOST must be a whole number"),
        ("MAX_HOST = [A = 1]", "line 2: MAX_HOST takes one value"),
        ("MAX_HOST 1", "line 2: expected NAME = value, not 'MAX_HOST 1'"),
        ("MEMORY_SYSTEM_DS_SCALE = 0,5", "line 2: expected NAME = value, not ',5'"),
        ("MEMORY_SYSTEM_DS_SCALE = nan", "must be a number such as 0.5"),
        ("DIFFERENT_VNETS = maybe", "must be YES or NO"),
        ("DEFAULT_SCHED = 1", "DEFAULT_SCHED: it must have a POLICY in brackets"),
        ("DEFAULT_SCHED = [POLICY = 5]", "POLICY must be from 0 to 4, not 5"),
        ("DEFAULT_SCHED = [POLICY = 3]", "POLICY 3 needs a RANK"),
        ('DEFAULT_SCHED = [POLICY = 3, RANK = "A +"]', "is not a valid rank"),
        ("DEFAULT_SCHED = [POLICY = 3\nRANK = A]", "line 3: expected a comma or ]"),
        ("DEFAULT_SCHED = [", "expected NAME = value, or ], not the end"),
        ('LOG = "open', "line 2: expected NAME = value, not '\"open'"),
        pytest.param("A=1\n" * 1001, "more than the limit of 1,000 settings", id="long"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=r"rank\.conf: ") as refusal:
        read(tmp_path, f"# first\n{text}")
    assert message in str(refusal.value)
