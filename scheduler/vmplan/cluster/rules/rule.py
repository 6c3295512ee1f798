"""What a placement rule is. To add one, subclass `Rule` and list it in `ruleset.RULES`."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import ClassVar, Literal, NamedTuple

from vmplan.cluster.columns import Columns, Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import AffinityIndex, Layer, Term
from vmplan.cluster.rules.attributes import Attributes
from vmplan.plan.submission import Reason

RuleKind = Literal[
    "apart", "beside", "cluster", "conflicts", "draining", "facts", "hosts", "immobile", "pin",
    "prefers", "replaced", "replaces", "requirement", "requires", "together", "twin",
]  # fmt: skip


class Moment(Enum):
    """When a rule is asked. That decides where the other VMs count as being."""

    PLAN = Layer.PLANNED
    """An action is being planned or admitted."""
    SEND = Layer.PRESENT
    """An action is about to be sent."""
    STAY = Layer.STAYING
    """A VM is checked on the host where it already is."""


class EasedBy(Enum):
    """What can make a rule allow a host that it refuses now."""

    DESCRIPTION = auto()
    """Only a change to the VM, or to the host's labels, capacity, cluster or schedulability."""
    DEPARTURE = auto()
    """Also the departure of a rival VM, so a planner may try to move the rival away."""
    LEADER = auto()
    """Only a host for the VM's leader. Followers are tried whenever their leader is."""
    ANYTHING = auto()
    """Also other things, such as an arrival. A VM that it holds back is tried in every cycle."""


class Blame(NamedTuple):
    """Why a rule refuses a host."""

    text: str
    rival: str | None = None
    """The VM that is in the way."""


class Rivalry(NamedTuple):
    """What a rule that keeps VMs apart has counted. It tells whose departure would satisfy it."""

    counts: Floats
    """The rivals in each host's place. Read-only."""
    limit: int
    """The number of rivals that rules a host out."""
    terms: Sequence[Term]
    """A VM counts once for each of these terms that it has."""
    exempt: Term | None = None
    """A VM that has this term does not count."""
    by: str | None = None
    """The label that makes a place. None is the host."""


class Check(NamedTuple):
    """One rule's verdict on every host, for one VM."""

    rule: "Rule"
    hard: bool
    allows: Mask
    """Read-only: it may be shared with other checks."""
    blame: Callable[[int], Blame]
    """Takes the row of a host that is not allowed."""
    eased_by: EasedBy
    degree: Floats | None = None
    """Of a soft check: how badly the VM breaks it on each host, once the open actions have ended.
    Read-only. None is 1 on each host that is not allowed."""
    rivalry: Rivalry | None = None
    """For speed alone: without it, a drain tries the departure of each VM of a refused host."""


class Context:
    """What a rule may look at."""

    def __init__(
        self, columns: Callable[[], Columns], affinity: AffinityIndex, vms: Mapping[str, VMRecord]
    ) -> None:
        self._columns = columns
        self.affinity = affinity
        self.vms = vms

    @functools.cached_property
    def hosts(self) -> Columns:
        # Fetched on first use, since live columns need refreshing and most VMs have no rules.
        return self._columns()

    @property
    def attributes(self) -> Attributes:
        # Not cached: the reference cycle would keep the columns until a full garbage collection.
        return Attributes(self.hosts, self._hosts_of)

    def _hosts_of(self, vm: str) -> list[str]:
        record = self.vms.get(vm)
        return [record.host] if record and record.host else []


class Rule(abc.ABC):
    kind: ClassVar[RuleKind]
    """Its name in `explain`, and in `VM.soft` if it can be soft."""
    eased_by: ClassVar[EasedBy] = EasedBy.ANYTHING
    binds_residents: ClassVar[bool] = True
    """Whether a VM must also leave a host that the rule refuses, and not only keep off it."""
    is_preference: ClassVar[bool] = False
    """Whether it yields to every soft rule. A VM that goes against it is then in no breach."""
    refusal: ClassVar[Reason] = Reason.RULE
    """The reason given for a submitted action that breaks it."""
    only_with: ClassVar[tuple[str, ...] | None] = None
    """For speed alone: fields of `VMRecord`, such as "vm.pin". If given, `applies` is not asked
    of a VM that has these at their defaults and has no affinity terms."""

    @abc.abstractmethod
    def applies(self, context: Context, record: VMRecord) -> bool:
        """False if the rule allows this VM on every host. Asked often, so keep it quick."""

    @abc.abstractmethod
    def checks(self, context: Context, record: VMRecord, moment: Moment) -> Iterator[Check]:
        """Its verdicts on a VM that it applies to.

        At `SEND` and `STAY`, the hosts' free room and VM counts already include this VM.
        """

    def check(
        self,
        allows: Mask,
        blame: str | Callable[[int], Blame],
        *,
        hard: bool = True,
        degree: Floats | None = None,
        rivalry: Rivalry | None = None,
    ) -> Check:
        """Make a verdict. `blame` is one text for all refused hosts, or a function of the row."""
        explain = (lambda row: Blame(blame)) if isinstance(blame, str) else blame
        return Check(self, hard, allows, explain, self.eased_by, degree, rivalry)

    def is_hard(self, record: VMRecord) -> bool:
        return self.kind not in record.vm.soft
