"""Random numbers for a scenario. Each depends only on the seed, the VM's ID and its purpose.

So the order of events changes no draw, and any two schedulers face the same workload.
"""

import hashlib

import attrs

from vmplan.formats.scenario import Guest, Span


@attrs.frozen
class Draws:
    seed: int

    def arrival(self, guest: Guest) -> float:
        return self._seconds(guest, "at", guest.at)

    def boot(self, guest: Guest) -> float:
        return self._seconds(guest, "boot", guest.boot)

    def download(self, guest: Guest) -> float:
        """How long the VM's image takes to reach a host that lacks it."""
        if self._uniform(guest, "download_share") >= guest.download_share:
            return 0
        return self._seconds(guest, "download", guest.download)

    def fails(self, guest: Guest, occasion: str, rate: float) -> bool:
        return bool(rate) and self._uniform(guest, occasion) < rate

    def migration(self, guest: Guest) -> float:
        return self._seconds(guest, "migration", guest.migration)

    def lifetime(self, guest: Guest) -> float | None:
        return None if guest.lifetime is None else self._seconds(guest, "lifetime", guest.lifetime)

    def shutdown(self, guest: Guest) -> float:
        return self._seconds(guest, "shutdown", guest.shutdown)

    def _seconds(self, guest: Guest, purpose: str, span: Span) -> float:
        if span.low == span.high:
            return span.low
        return span.low + (span.high - span.low) * self._uniform(guest, purpose)

    def _uniform(self, guest: Guest, purpose: str) -> float:
        key = f"{self.seed}\n{guest.vm.id}\n{purpose}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48
