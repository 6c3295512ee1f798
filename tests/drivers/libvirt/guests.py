"""Real guests that each have one kind of state, and checksums of that state while they run."""

import contextlib
import hashlib
import os
import re
import shutil
import socket
import struct
import subprocess
import uuid
from pathlib import Path

from tests.drivers.libvirt.daemons import GUEST, LOCAL, hand_over
from tests.service.process import until

_BOOT_CODE = bytes.fromhex("31c0 8ed8 0f31 66a3007e f4 ebfd")
"""Zero DS, write the time stamp counter just after the boot sector in memory, and halt."""
POWER_OFF = "ba0406 b80020 ef"
SLEEP = "ba0406 b80024 ef"
PANIC = "ba0505 b80100 ee"
_OBLIGING_CODE = (
    "ba0206 b80001 ef"  # Enable ACPI's power button,
    "ba00af 6631c0 66ef"  # and QEMU's newer registers for unplugging CPUs.
    "8ed8 0f31 66a3007e fb"  # Write the time stamp, as above.
    "f4 ba0006 ed f6c401 7407 {button}"  # At each timer tick, look at the button.
    "66b903000000 ba00af b304 e80d00 ba000a b314 e80500 49 79ed ebd4"  # For 4 CPUs and modules:
    "6689c8 66ef 88da ec a804 7406"  # select it, and if it is asked for,
    "b004 ee b0{eject} ee c3"  # acknowledge that and eject it.
)
_SECTOR, _STAMP = 0x7C00, 0x7E00
_OVMF = Path("/usr/share/OVMF/OVMF_CODE_4M.fd"), Path("/usr/share/OVMF/OVMF_VARS_4M.fd")
_FIRST_VARIABLE = 100
_TPM = "<tpm model='tpm-tis'><backend type='emulator' version='2.0'/></tpm>"


def file_disk(path, device="hda", form="raw"):
    source = f"<driver name='qemu' type='{form}'/><source file='{path}'/>"
    return f"<disk type='file'>{source}<target dev='{device}'/></disk>"


def checksum(data):
    return hashlib.sha256(data).hexdigest()


class Guests:
    """Each method defines the guest of its name on the first host, with random state."""

    def __init__(self, hosts):
        self.hosts = hosts
        self.folder = hosts[0].folder.parent / "shared"
        self.expected = {}
        """By guest, the checksum of each piece of its state."""
        self._servers = []
        self.folder.mkdir()
        hand_over(self.folder)

    def close(self):
        for host in self.hosts:
            host.clear()
        self.lose_storage()
        shutil.rmtree(self.folder)

    def lose_storage(self):
        """End the servers of the network disks."""
        for server in self._servers:
            server.kill()
            server.wait()

    def local(self, name="local"):
        self._boot_disk(name, self.hosts[0].folder / f"local/{name}.img")
        # The other host has a file of that name too, which it would gladly boot with.
        (other := self.hosts[1].folder / f"local/{name}.img").write_bytes(bytes(2**20))
        hand_over(other)
        return self._define(name, file_disk(f"{LOCAL}/{name}.img"))

    def copied(self):
        """It has a network disk as well, which must not be copied onto itself."""
        domain = self.local("copied")
        (self.hosts[1].folder / "local/copied.img").unlink()
        for host in self.hosts:
            host.add_pool()
        (path := self.folder / "data.img").write_bytes(bytes(2**20))
        self.attach(domain, self.network_disk(path, "hdb"))
        return domain

    def network(self, name="network"):
        self._boot_disk(name, path := self.folder / f"{name}.img")
        return self._define(name, self.network_disk(path))

    def obliging(self, name, edits=(), *, button=POWER_OFF, unplugs=True):
        """It runs, heeds its power button, and gives up CPUs and memory when it is asked to."""
        code = _OBLIGING_CODE.format(button=button, eject="08" if unplugs else "00")
        self._boot_disk(name, path := self.folder / f"{name}.img", bytes.fromhex(code))
        text = GUEST.format(
            f"<name>{name}</name><features><acpi/></features>", self.network_disk(path)
        )
        for old, new in dict(edits).items():
            text = text.replace(old, new)
        domain = self.hosts[0].ready().defineXML(text)
        self.boot(name)
        return domain

    def booted_at(self, name):
        """A stamp that differs from boot to boot. None until it has booted."""
        stamp = self.host_of(name).peek(name, _STAMP, 4)
        return stamp if any(stamp) else None

    def filed(self):
        """Its disk is a file in the folder that both hosts have."""
        self._boot_disk("filed", path := self.folder / "filed.img")
        return self._define("filed", file_disk(path))

    def saved(self):
        domain = self.network("saved")
        self.boot("saved")
        self.expected["saved"]["memory"] = self.state("saved", {"memory"})["memory"]
        domain.managedSave()
        return domain

    def snapshot(self):
        self._boot_disk("snapshot", raw := self.folder / "snapshot.img")
        image = raw.with_suffix(".qcow2")
        subprocess.run(["qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, image], check=True)
        hand_over(image)
        domain = self._define("snapshot", file_disk(image, form="qcow2"))
        domain.snapshotCreateXML("<domainsnapshot><name>monday</name></domainsnapshot>")
        self.expected["snapshot"]["snapshots"] = checksum(b"monday")
        return domain

    def overlay(self, name, base):
        """Its disk is in the shared folder, and has nothing but a backing file, in `base`."""
        image = self.folder / f"{name}.qcow2"
        self._boot_disk(name, Path(str(base).replace(LOCAL, f"{self.hosts[0].folder}/local"), name))
        command = ["qemu-img", "create", "-qu", "-f", "qcow2", "-F", "raw", "-b", f"{base}/{name}"]
        subprocess.run([*command, image, "1M"], check=True)
        hand_over(image)
        return self._define(name, file_disk(image, form="qcow2"))

    def uefi(self):
        """Its NVRAM has a variable of its own."""
        name, secret = "vmplan\0".encode("utf-16-le"), os.urandom(30)
        header = struct.pack("<HBxI28xII16s", 0x55AA, 0x3F, 7, len(name), 30, uuid.uuid4().bytes)
        variable, store = header + name + secret, bytearray(_OVMF[1].read_bytes())
        store[_FIRST_VARIABLE : _FIRST_VARIABLE + len(variable)] = variable
        (path := self.hosts[0].folder / "local/uefi.fd").write_bytes(store)
        hand_over(path)
        self.expected["uefi"] = {"nvram": checksum(variable)}
        firmware = f"<loader readonly='yes' type='pflash'>{_OVMF[0]}</loader>"
        firmware += f"<nvram template='{_OVMF[1]}'>{LOCAL}/uefi.fd</nvram></os>"
        firmware += "<features><acpi/></features>"
        text = GUEST.format("<name>uefi</name>", "").replace("</os>", firmware)
        return self.hosts[0].ready().defineXML(text.replace(">32<", ">128<"))

    def tpm(self, *, shared=False):
        """Its TPM has an NV index with a password of its own."""
        domain = self._define("tpm", _TPM)
        folders = [self._tpm_folder(host, domain.UUIDString()) for host in self.hosts]
        # Where the folder exists, libvirt makes no certificates, which would take a CA.
        for folder in folders:
            folder.parent.mkdir(parents=True, exist_ok=True)
            if shared and folder is not folders[0]:
                folder.symlink_to(folders[0])
            else:
                (folder / "tpm2").mkdir(parents=True)
        secret = b"vmplan:" + os.urandom(12).hex().encode()
        self._define_index(folders[0] / "tpm2", secret)
        for folder in folders:
            hand_over(folder.parent)
        self.expected["tpm"] = {"tpm": checksum(secret)}
        return domain

    def replace_tpm(self, host):
        """Give the files that the guest `tpm` has left on a host another password."""
        domain = self.host_of("tpm").ready().lookupByName("tpm")
        folder = self._tpm_folder(host, domain.UUIDString()) / "tpm2"
        (folder / "tpm2-00.permall").unlink()
        self._define_index(folder, b"vmplan:" + b"0" * 24)
        hand_over(folder)

    def network_disk(self, path, device="hda"):
        hand_over(path)
        address = path.with_suffix(".sock")
        command = ["qemu-nbd", "--persistent", "--shared=4", "-f", "raw", "-k", address, path]
        self._servers.append(subprocess.Popen([*self.hosts[0].as_user, *command], cwd="/"))
        until(address.exists)
        source = f"<source protocol='nbd'><host transport='unix' socket='{address}'/></source>"
        return f"<disk type='network'><driver type='raw'/>{source}<target dev='{device}'/></disk>"

    def attach(self, domain, device):
        import libvirt

        domain.attachDeviceFlags(device, libvirt.VIR_DOMAIN_AFFECT_CONFIG)

    def host_of(self, name):
        """The host that runs it, or else the only one that has it."""
        found = {host: host.domains().get(name) for host in self.hosts if host.process}
        running = [host for host, state in found.items() if state == "running"]
        [host] = running or [host for host, state in found.items() if state]
        return host

    def boot(self, name, host=None):
        host = host or self.host_of(name)
        if host.domains()[name] == "off":
            host.ready().lookupByName(name).create()
        if "disk" in self.expected[name]:
            until(lambda: any(host.peek(name, _STAMP, 4)))

    def state(self, name, pieces):
        """What the running guest has: read from its own memory, but for the TPM and snapshots."""
        host = self.host_of(name)
        domain = host.ready().lookupByName(name)

        def nvram():
            # While the firmware writes to the flash, reading it gives a status byte.
            base = 2**32 - sum(path.stat().st_size for path in _OVMF)
            for _ in range(1000):
                if (flash := host.peek(name, base, _FIRST_VARIABLE + 104))[40:44] == b"_FVH":
                    break
            return flash[_FIRST_VARIABLE:]

        def tpm():
            path = self._tpm_folder(host, domain.UUIDString()) / "tpm2/tpm2-00.permall"
            return b"".join(set(re.findall(rb"vmplan:\w{24}", path.read_bytes())))

        readers = {
            "disk": lambda: host.peek(name, _SECTOR, 512),
            "memory": lambda: host.peek(name, _STAMP, 4),
            "nvram": nvram,
            "tpm": tpm,
            "snapshots": lambda: " ".join(domain.snapshotListNames()).encode(),
        }
        return {piece: checksum(readers[piece]()) for piece in pieces}

    def assert_whole(self):
        """Each runs with its state where it is now. That ends it."""
        import libvirt

        for name, expected in sorted(self.expected.items(), reverse=True):
            host = self.host_of(name)
            domain = host.ready().lookupByName(name)
            migrated = (
                domain.state()[1] == libvirt.VIR_DOMAIN_RUNNING_MIGRATED and domain.isActive()
            )
            self.boot(name, host)
            assert self.state(name, expected) == expected, name
            if migrated:  # What it has in memory must have reached its new host's files too.
                expected.pop("memory", None)
                domain.destroy()
                self.boot(name, host)
                assert self.state(name, expected) == expected, name
            domain.destroy()

    def _define(self, name, devices):
        return self.hosts[0].ready().defineXML(GUEST.format(f"<name>{name}</name>", devices))

    def _boot_disk(self, name, path, code=_BOOT_CODE):
        sector = code + os.urandom(446 - len(code)) + bytes(64) + b"\x55\xaa"
        path.write_bytes(sector.ljust(2**20, b"\0"))
        hand_over(path)
        self.expected[name] = {"disk": checksum(sector)}

    def _tpm_folder(self, host, domain_uuid):
        return host.folder / "cfg/libvirt/qemu/swtpm" / domain_uuid

    def _define_index(self, folder, password):
        """TPM2_NV_DefineSpace, as the owner, whose password is empty."""
        body = struct.pack(">IIIIHBHH", 0x12A, 0x40000001, 9, 0x40000009, 0, 0, 0, len(password))
        body += password + struct.pack(">HIHIHH", 14, 0x01500000, 0xB, 0x00040004, 0, 8)
        address = self.folder / "tpm.sock"
        command = ["swtpm", "socket", "--tpm2", "--tpmstate", f"dir={folder}"]
        command += ["--server", f"type=unixio,path={address}"]
        command += ["--flags", "not-need-init,startup-clear"]
        with subprocess.Popen(command) as process, contextlib.ExitStack() as stack:
            stack.callback(process.terminate)
            channel = stack.enter_context(socket.socket(socket.AF_UNIX))
            until(lambda: channel.connect_ex(str(address)) == 0)
            channel.sendall(struct.pack(">HI", 0x8002, 6 + len(body)) + body)
            assert channel.recv(64)[6:10] == bytes(4)
