"""A large cloud must not lengthen the embedder's garbage collections, nor leak."""

import asyncio
import gc
import weakref

from tests.runtime.small_cloud import cloud, vm
from vmplan import Facts, Outcome
from vmplan.collector import untrack
from vmplan.testing import FakeDriver


def tracked():
    gc.collect()
    gc.collect()  # A tuple in a tuple takes a second look.
    return len(gc.get_objects())


async def test_vms_and_their_unsent_deploys_add_next_to_nothing_to_a_collection():
    async with cloud(FakeDriver(), {"h0": 2000}) as controller:
        await controller.pause()
        await controller.request([vm("first")])
        await controller.tick()
        before = tracked()
        await controller.request([vm(f"v{i}", data={"disks": [{"size": i}]}) for i in range(900)])
        await controller.record_facts({f"v{i}": Facts(data=[[i]]) for i in range(900)})
        await asyncio.sleep(2)
        assert controller.status().counts["vms_starting"] == 901
        assert tracked() - before < 200


class Forgetful:
    async def apply(self, action):
        return Outcome.DONE


async def test_a_hidden_vm_is_freed_once_it_is_gone():
    async with cloud(Forgetful(), {"h0": 8}) as controller:
        await controller.request([web := vm("web")])
        held, hidden = weakref.ref(web), not gc.is_tracked(web)
        del web
        await controller.wait_for("web")
        await controller.release(["web"])
        await controller.idle()
        await controller.request([vm("next")])
        await controller.idle()
        gc.collect()
        assert hidden
        assert held() is None


def test_what_the_collector_never_tracks_is_left_alone():
    for value in 1, "text", None, (1, 2), (once := [1]), once:
        untrack(value)
        assert not gc.is_tracked(value)
