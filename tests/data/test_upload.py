"""A copy may return early only from memory that PyTorch keeps until it is done."""

from unittest.mock import Mock

import torch

from orthores.data.batch_loader import upload


def test_cuda_gets_a_pinned_copy_without_waiting(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    values, device = Mock(), torch.device("cuda", 0)
    upload(values, device)
    values.to.assert_not_called()
    values.contiguous().pin_memory().to.assert_called_once_with(device, non_blocking=True)


def test_mps_gets_a_blocking_copy():
    values, device = Mock(), torch.device("mps")
    upload(values, device)
    values.to.assert_called_once_with(device)
