"""Each GPU's dense bf16 peak, which `mfu` is a share of."""

import re

# TFLOP/s with fp32 sums and without sparsity, by the words that a device's name must hold.
_PEAK_TFLOPS = {
    "A10": 125,
    "A30": 165,
    "A40": 149.7,
    "A100": 312,
    "A800": 312,
    "L4": 121,
    "L40": 181,
    "L40S": 362,
    "H20": 148,
    "H100": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200": 989,
    "H200 NVL": 835,
    "H800": 989,
    "H800 PCIe": 756,
    "GH200": 989,
    "B200": 2250,
    "B300": 2250,
    "GB200": 2500,
    "GB300": 2500,
    "RTX A6000": 154.8,
    "RTX 4090": 165.2,
    "RTX 5090": 209.5,
    "RTX PRO 6000 Server": 500,
    "RTX PRO 6000 Workstation": 503.8,
    # These cards have two dies, and each die is a device. An MI250 may call itself "MI250X/MI250".
    "MI250": 181,
    "MI250X MI250": 181,
    "MI250X": 191.5,
    "MI300A": 980.6,
    "MI300X": 1307,
    "MI325X": 1307,
    "MI350X": 2300,
    "MI355X": 2500,
}
# A slice of a card, a virtual one such as "L40S-12Q", or another product that shares a card's name.
_OTHER_DEVICE = re.compile(r"\b(MIG|\d+[CQ]|Laptop|Max-Q|D|H800 NVL)\b")


def peak_tflops(device_name: str) -> float | None:
    """Return the peak of the card that `torch.cuda.get_device_name` names so, or None if it is not known.

    Only whole words count, so an L40S is no L4. Of the entries that match, the one with most words wins.
    """
    if _OTHER_DEVICE.search(device_name):
        return None
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    matches = [card for card in _PEAK_TFLOPS if words.issuperset(card.upper().split())]
    if not matches:
        return None
    return _PEAK_TFLOPS[max(matches, key=lambda card: len(card.split()))]
