"""Follows oned's requests in the spool, and lets an action wait for its VM's candidates."""

from collections.abc import Callable

import anyio

from vmplan.drivers.opennebula.controller import mobility, queries
from vmplan.drivers.opennebula.controller.candidate_cache import CandidateCache
from vmplan.drivers.opennebula.controller.disk_space import DiskCharges
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import (
    Observation,
)
from vmplan.drivers.opennebula.controller.preconditions import (
    blameless,
    fresh_host,
)
from vmplan.drivers.opennebula.controller.rpc import CallRefused, Oned, Unreadable
from vmplan.drivers.opennebula.controller.spool import RequestSpool
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import SchedulerRequest
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Operation

CANDIDATES_TIMEOUT = 90.0
"""Seconds that an action waits for candidates. By default, oned repeats a request every 60 s."""

_NO_REQUEST = SchedulerRequest()


class OfferSource:
    def __init__(
        self,
        oned: Oned,
        spool: RequestSpool,
        conf: RankConf,
        charges: DiskCharges,
        check_vm: Callable[[Action, Observation], None],
    ) -> None:
        """`check_vm` is called throughout a wait, and raises to end it."""
        self.conf = conf
        self.cache = CandidateCache()
        self.current = Offers(_NO_REQUEST, conf, charges)
        """What `latest` last returned."""
        self._oned, self._spool, self._charges, self._check_vm = oned, spool, charges, check_vm

    async def latest(self) -> Offers:
        """The offers of oned's last request. The same object until that is replaced or expires."""
        request = await self._spool.latest() or _NO_REQUEST
        if request is not self.current.request:
            latest = Offers(request, self.conf, self._charges)
            latest.carry_over(self.current)
            self.current = latest
        return self.current

    async def wait_to_move(
        self, action: Action, observed: Observation
    ) -> tuple[Offers, Offer, Observation]:
        """Like `wait`, but fails the action if no host can take the VM."""
        while True:
            offers, offer, observed = await self.wait(action, observed)
            if why := await self._why_stranded(observed, offers) or offer.shortage:
                raise self._no_host(observed, why)
            if offers is self.current:  # Claims must be made against the latest request.
                return offers, offer, observed

    async def wait(self, action: Action, first: Observation) -> tuple[Offers, Offer, Observation]:
        """Wait for oned to list the VM's candidates. Also returns the latest observation."""
        observed, began = first, anyio.current_time()
        if action.operation is Operation.MIGRATE:  # The VM may have become UNKNOWN meanwhile.
            observed = await self._observe_again(first)
        while True:
            self._check_vm(action, observed)
            offers = await self.latest()
            if fault := offers.request.unreadable.get(observed.vm.id):
                raise self._no_host(observed, fault)
            if (offer := offers.of(observed.vm)) is not None:
                return offers, offer, observed
            if observed.message not in ("", first.message):
                raise self._no_host(observed, f"oned lists no host for it: {observed.message}")
            if (waited := anyio.current_time() - began) >= CANDIDATES_TIMEOUT:
                hint = self._spool.fault or f"does its `place` write into {self._spool.folder}?"
                why = f"oned listed no hosts for it in {CANDIDATES_TIMEOUT:g}s: {hint}"
                raise self._no_host(observed, why)
            await anyio.sleep(min(max(waited / 4, 0.05), 1))
            observed = await self._observe_again(observed)

    def _no_host(self, observed: Observation, why: str) -> ActionFailed:
        self.cache.put_none(observed.vm, why)
        return blameless(why)

    async def _observe_again(self, before: Observation) -> Observation:
        try:
            now = await queries.read_vm(self._oned, before.vm.id)
        except Unreadable as error:
            raise blameless(str(error)) from None
        if now is None or now.history_size != before.history_size:
            raise CallRefused(f"VM {before.vm.id} was moved by someone else", 0)
        return now

    async def _why_stranded(self, observed: Observation, offers: Offers) -> str:
        why = mobility.why_stranded(observed, offers.request.datastores)
        if not why or observed.unreachable:
            return why
        # A powered-off VM does not become UNKNOWN when its host dies, so check the host.
        down = observed.off and (await fresh_host(self._oned, str(observed.vm.host))).down
        return why if down else ""
