"""Random numbers for a scenario. Each depends only on the seed, its subject and its purpose.

So the order of events changes no draw, and any two schedulers face the same workload.
"""

import bisect
import hashlib
import itertools

import attrs

from vmplan.formats.scenario import Image, ScenarioVM, Span


@attrs.frozen
class Draws:
    seed: int

    def seconds(self, guest: ScenarioVM, purpose: str) -> float:
        """A time from one of a guest's spans. `purpose` is the span's name, such as "boot"."""
        return self.time_in(getattr(guest, purpose), guest.vm.id, purpose)

    def arrival(self, guest: ScenarioVM) -> float:
        return round(self.time_in(guest.at, guest.burst, "at"), 3)

    def image(self, guest: ScenarioVM) -> Image:
        """One of the guest's images, by their popularity."""
        totals = list(itertools.accumulate(image.popularity for image in guest.images))
        drawn = totals[-1] * self._uniform(guest.vm.id, "image")
        return guest.images[bisect.bisect_left(totals, drawn)]

    def download(self, guest: ScenarioVM) -> float:
        """How long the guest's own `download` takes, on a host that lacks its image."""
        if not self.happens(guest.vm.id, "download_share", guest.download_share):
            return 0
        return self.seconds(guest, "download")

    def time_in(self, span: Span, subject: str, purpose: str) -> float:
        if span.low == span.high:
            return span.low
        return span.low + (span.high - span.low) * self._uniform(subject, purpose)

    def happens(self, subject: str, occasion: str, chance: float) -> bool:
        return bool(chance) and self._uniform(subject, occasion) < chance

    def _uniform(self, subject: str, purpose: str) -> float:
        key = f"{self.seed}\n{subject}\n{purpose}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48
