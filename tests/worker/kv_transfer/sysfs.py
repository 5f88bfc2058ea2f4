"""Builds the parts of /sys and /dev that describe GPUs and RDMA cards."""


class Machine:
    def __init__(self, root):
        self.root = root
        for folder in ("dev/infiniband", "sys/bus/pci/devices", "sys/bus/pci/drivers"):
            (root / folder).mkdir(parents=True)
        self._verbs = {}

    def _device(self, place, numa, vendor, kind):
        device = self.root / "sys/devices" / place
        _fill(device, {"numa_node": numa, "vendor": vendor, "class": kind})
        (self.root / "sys/bus/pci/devices" / device.name).symlink_to(device)
        return device

    def gpu(self, place, numa=0):
        """Returns its bus id."""
        return self._device(place, numa, "0x10de", "0x030200").name

    def nvswitch(self, place):
        self._device(place, 0, "0x10de", "0x068000")

    def card(self, name, place, numa=0, driver="mlx5_core", state="4: ACTIVE", gbits=400, layer="InfiniBand"):
        device, verbs = self._device(place, numa, "0x15b3", "0x020700"), f"uverbs{len(self._verbs)}"
        port = self.root / "sys/class/infiniband" / name / "ports/1"
        _fill(port, {"state": state, "rate": f"{gbits} Gb/sec (4X NDR)", "link_layer": layer})
        (port.parents[1] / "device").symlink_to(device)
        (self.root / "sys/bus/pci/drivers" / driver).mkdir(exist_ok=True)
        (device / "driver").symlink_to(self.root / "sys/bus/pci/drivers" / driver)
        (device / "infiniband_verbs" / verbs).mkdir(parents=True)
        self._verbs[name] = self.root / "dev/infiniband" / verbs
        self._verbs[name].touch()

    def withhold(self, name):
        """As from a container that was not given the card."""
        self._verbs[name].unlink()


def _fill(folder, attributes):
    folder.mkdir(parents=True)
    for name, value in attributes.items():
        (folder / name).write_text(f"{value}\n")
