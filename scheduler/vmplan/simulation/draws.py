"""Random numbers for a scenario. Each depends only on the seed, the VM's ID and its purpose.

So the order of events changes no draw, and any two schedulers face the same workload.
"""

import hashlib

import attrs

from vmplan.formats.scenario import Guest, Span


@attrs.frozen
class Draws:
    seed: int

    def seconds(self, guest: Guest, purpose: str) -> float:
        """A time from one of a guest's spans. `purpose` is the span's name, such as "boot"."""
        span: Span = getattr(guest, purpose)
        if span.low == span.high:
            return span.low
        return span.low + (span.high - span.low) * self._uniform(guest, purpose)

    def download(self, guest: Guest) -> float:
        """How long the VM's image takes to reach a host that lacks it."""
        if self._uniform(guest, "download_share") >= guest.download_share:
            return 0
        return self.seconds(guest, "download")

    def fails(self, guest: Guest, occasion: str, rate: float) -> bool:
        return bool(rate) and self._uniform(guest, occasion) < rate

    def _uniform(self, guest: Guest, purpose: str) -> float:
        key = f"{self.seed}\n{guest.vm.id}\n{purpose}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48
