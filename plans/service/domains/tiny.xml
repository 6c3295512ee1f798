<!-- A guest with no disk, which runs only its BIOS. It starts on any x86 host with QEMU. -->
<domain type="qemu">
  <name>tiny</name>
  <memory unit="MiB">32</memory>
  <vcpu>1</vcpu>
  <os><type arch="x86_64" machine="pc">hvm</type></os>
</domain>
