"""Makes one entry of an error that the kernel logs as several messages. No I/O."""

from msgspec.structs import replace

from gpubus_node_agent.kernel_log.parser import Entry


class ErrorAssembler:
    """Takes a log's entries in order, and passes on those that are news."""

    def __init__(self) -> None:
        self._fatal_sxids: dict[str, int] = {}  # by switch, the last that was passed on
        self._recovering: str | None = None  # the card whose PCIe error the kernel is handling

    def add(self, entry: Entry) -> Entry | None:
        match entry.kind:
            case "sxid" | "sxid_detail":
                return self._switch_error(entry)
            case "pcie_error":
                self._recovering = entry.pci
                return None
            case "pcie_failed" if entry.pci == self._recovering:
                self._recovering = None
            case "driver_loaded":
                self._fatal_sxids.clear()
                self._recovering = None
            case "port_recovered" | "port_failed":
                # A driver that takes part in recovery is not named again when it fails.
                card, self._recovering = self._recovering, None
                if card is None or entry.kind == "port_recovered":
                    return None
                return Entry("pcie_failed", card, text=entry.text)
        return entry

    def _switch_error(self, entry: Entry) -> Entry | None:
        if entry.kind == "sxid_detail":
            # Its severity is news only where no line before it called the error fatal.
            if not entry.fatal or self._fatal_sxids.get(entry.pci) == entry.code:
                return None
            entry = replace(entry, kind="sxid")
        if entry.fatal:
            self._fatal_sxids[entry.pci] = entry.code
        return entry
