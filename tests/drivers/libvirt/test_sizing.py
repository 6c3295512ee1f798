import pytest

from vmplan import InputError
from vmplan.drivers.libvirt import definitions, sizing

MEMORY = "<memory unit='MiB'>1024</memory>"
CELLS = (
    "<cpu><numa><cell cpus='0' memory='768' unit='MiB'/>"
    "<cell cpus='1' memory='256' unit='MiB'/></numa></cpu>"
)
SLOTS = "<maxMemory slots='3' unit='MiB'>4096</maxMemory>"


def defined(body):
    return definitions.complete(f"<domain>{MEMORY}{body}</domain>", "a")


def modules(*sizes):
    each = (
        f"<memory model='dimm'><target><size unit='MiB'>{size}</size></target>"
        f"<address type='dimm' slot='{slot}'/></memory>"
        for slot, size in enumerate(sizes)
    )
    return f"<vcpu>2</vcpu>{SLOTS}{CELLS}<devices>{''.join(each)}</devices>"


@pytest.mark.parametrize(
    ("body", "cpu", "memory", "shown"),
    [
        ("<vcpu>4</vcpu>", 2, 512, '<vcpu current="2">2</vcpu>'),
        ("<vcpu current='1'>8</vcpu>", 2, 1024, '<vcpu current="2">8</vcpu>'),
        ("<vcpu>4</vcpu><cpu><topology sockets='1' cores='4'/></cpu>", 6, 1024, 'sockets="2"'),
        ("<currentMemory>1</currentMemory>", 1, 2048, '<currentMemory unit="MiB">2048<'),
        (f"<vcpu>2</vcpu>{CELLS}", 1, 2049, 'cpus="0" memory="1537"'),
        (modules(512), 2, 2560, 'cpus="1" memory="512"'),
        (SLOTS, 1, 8192, 'unit="MiB">11264</maxMemory>'),
    ],
)
def test_a_definition_gets_the_size_and_keeps_its_shape(body, cpu, memory, shown):
    size = {"cpu": cpu, "memory": memory}
    text = sizing.resized(defined(body), size)
    assert (definitions.parse(text).resources, shown in text) == (size, True)


@pytest.mark.parametrize(
    ("body", "size", "why"),
    [
        ("", {"cpu": 1.5}, "cpu must be a whole number"),
        (f"<vcpu>2</vcpu>{CELLS}", {"cpu": 3}, "pinned or in NUMA cells"),
        ("<cputune><vcpupin vcpu='0' cpuset='1'/></cputune>", {"cpu": 2}, "pinned"),
        ("<memtune><hard_limit unit='G'>2</hard_limit></memtune>", {"memory": 2048}, "hard_limit"),
        ("<memoryBacking><hugepages/></memoryBacking>", {"memory": 1025}, "multiple of 2 MiB"),
        (modules(512), {"memory": 512}, "memory devices have 512 MiB"),
    ],
)
def test_a_size_that_would_not_start_or_takes_a_guess_is_refused(body, size, why):
    definition = defined(body)
    with pytest.raises(InputError, match=why):
        sizing.resized(definition, sizing.whole_size(size, definition.resources))


def test_the_modules_that_add_up_are_unplugged_before_anything_grows():
    live = defined(modules(256, 128, 512).replace("<vcpu>2", "<vcpu current='1'>2"))
    *unplugs, last = sizing.live_steps(live, {"cpu": 2, "memory": 1024 + 128})
    assert ({(step.slot, step.grows) for step in unplugs}) == {("0", False), ("2", False)}
    assert last == sizing.SetCpus(1, 2)


@pytest.mark.parametrize(
    ("body", "cpu", "memory", "why"),
    [
        ("<vcpu>2</vcpu>", 3, 1024, "room for 2 vCPUs"),
        ("<vcpu>2</vcpu>", 1, 1024, "2 of its vCPUs cannot be unplugged"),
        ("<vcpu>2</vcpu>", 2, 2048, "without <maxMemory>"),
        (modules(), 2, 8192, "room for 4096 MiB"),
        (modules(1, 1, 1), 2, 2048, "no free slot"),
        (modules(512), 2, 1280, "no memory modules of 256 MiB"),
    ],
)
def test_what_a_running_guest_cannot_do_is_refused_before_any_step(body, cpu, memory, why):
    with pytest.raises(InputError, match=why):
        sizing.live_steps(defined(body), {"cpu": cpu, "memory": memory})
