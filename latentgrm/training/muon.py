"""Muon for the layers' matrices and AdamW for the rest, as the one optimiser that `Trainer` expects."""

from typing import Any

import torch


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's updates are scaled to AdamW's size, so one learning rate serves both."""

    def __init__(self, model: torch.nn.Module, learning_rate: float, weight_decay: float) -> None:
        matrices: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                (matrices if weight.dim() == 2 and ".layers." in name else others).append(weight)
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.Muon(matrices, learning_rate, weight_decay, adjust_lr_fn="match_rms_adamw")
        ]
        if others:
            self._parts.append(
                torch.optim.AdamW(others, learning_rate, (0.9, 0.98), weight_decay=0, fused=True)
            )
        super().__init__([part.param_groups[0] for part in self._parts], {"lr": learning_rate})

    def step(self, closure: Any = None) -> Any:
        # Loading a checkpoint replaces both, so they are handed down anew each time.
        for part, group in zip(self._parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state
            part.step()
