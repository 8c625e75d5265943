"""`mfu`, for the names that drivers give their cards."""

from types import SimpleNamespace

import pytest
import torch

from ambilm.runs.checkpoints import Counters
from ambilm.training.engine.engine import StepResult
from ambilm.training.metrics import Meter
from ambilm.training.peaks import peak_tflops


@pytest.mark.parametrize(
    ("name", "with_sparsity"),
    [
        ("NVIDIA A10", 250),
        ("NVIDIA A100-SXM4-80GB", 624),
        ("NVIDIA A100 80GB PCIe", 624),
        ("NVIDIA L4", 242),
        ("NVIDIA L40", 362),
        ("NVIDIA L40S", 733),
        ("NVIDIA H20-3e", 296),
        ("NVIDIA H100 80GB HBM3", 1979),
        ("Simulated H100", 1979),
        ("NVIDIA H100 PCIe", 1513),
        ("NVIDIA H100 NVL", 1671),
        ("NVIDIA H200", 1979),
        ("NVIDIA H200 NVL", 1671),
        ("NVIDIA GH200 144G HBM3e", 1979),
        ("NVIDIA B200", 4500),
        ("NVIDIA GB200", 5000),
        ("NVIDIA B300 SXM6 AC", 4500),
        ("NVIDIA RTX A6000", 309.7),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1007.6),
        ("AMD Instinct MI300X", 2615),
        ("AMD Instinct MI355X", 5000),
    ],
)
def test_the_peak_is_half_of_the_data_sheets_figure_with_sparsity(name, with_sparsity):
    assert peak_tflops(name) == pytest.approx(with_sparsity / 2, rel=0.015)


@pytest.mark.parametrize(
    ("name", "whole_card"), [("AMD Instinct MI250X", 383), ("AMD Instinct MI250X/MI250", 362.1)]
)
def test_a_device_is_half_of_a_card_with_two_dies(name, whole_card):
    assert peak_tflops(name) == pytest.approx(whole_card / 2, rel=0.001)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA A10G",
        "NVIDIA RTX A1000",
        "NVIDIA RTX A4000",
        "NVIDIA A100-SXM4-80GB MIG 1g.10gb",
        "NVIDIA L40S-12Q",
        "NVIDIA GeForce RTX 4090 D",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
        "AMD Radeon Graphics",
        "Tesla T4",
    ],
)
def test_a_device_that_only_resembles_a_known_card_has_no_peak(name):
    assert peak_tflops(name) is None


def first_line(monkeypatch, card):
    """Return what a job on four such cards tells its log at the start, and its first line of metrics."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 0)
    meter, said = Meter(SimpleNamespace(device=torch.device("cuda"), size=4), Counters()), []
    meter.explain_missing_mfu(said.append)
    outcome = StepResult(1.0, {"token": 1.0}, tokens=10, flops=10**12)
    meter.count(outcome, skipped=False)
    return said, meter.line(1, outcome, 1.0, 1e-3)


def test_mfu_is_a_share_of_all_the_cards(monkeypatch):
    said, line = first_line(monkeypatch, "NVIDIA B200")
    assert line["mfu"] == pytest.approx(line["flops_per_s"] / 9e15)
    assert not said


def test_an_unknown_card_is_named_and_keeps_its_flops_per_s(monkeypatch):
    [said], line = first_line(monkeypatch, "NVIDIA Z9000")
    assert "NVIDIA Z9000" in said
    assert "mfu" not in line and line["flops_per_s"] > 0
