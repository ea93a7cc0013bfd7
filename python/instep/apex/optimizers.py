"""apex's fused optimizers, on torch's fused and multi-tensor operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from instep.apex.fp16_utils import FP16_Optimizer

__all__ = ["FP16_Optimizer", "FusedAdam", "FusedLAMB", "FusedSGD"]

Betas = tuple[float, float]


class _Fused(torch.optim.Optimizer):
    """As in apex, the step count is kept in each group, and so its checkpoints load."""

    set_grad_none = True

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._prepare()
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                live = [p for p in group["params"] if p.grad is not None]
                if any(p.grad.is_sparse for p in live):
                    raise RuntimeError(
                        f"{type(self).__name__} does not take sparse gradients; use SparseAdam or "
                        "SGD for those"
                    )
                for kind in dict.fromkeys((p.dtype, p.device) for p in live):
                    alike = [p for p in live if (p.dtype, p.device) == kind]
                    self._update(group, alike, [p.grad for p in alike])
        return loss

    def _prepare(self) -> None:
        pass

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]
    ) -> None:
        raise NotImplementedError

    def _moments(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def _refuse_amsgrad(amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError("amsgrad is not supported; use torch.optim.Adam for it")


class FusedAdam(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ):
        _refuse_amsgrad(amsgrad)
        super().__init__(
            params,
            {
                "lr": lr,
                "bias_correction": bias_correction,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
            },
        )
        self.adam_w_mode, self.set_grad_none = adam_w_mode, set_grad_none

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]
    ) -> None:
        # After very many steps the correction is 1, which is the same as having none.
        count = torch.full(
            (),
            group["step"] if group["bias_correction"] else 1e9,
            dtype=torch.float32,
            device=weights[0].device,
        )
        # The fused kernel walks memory, so a gradient must have its weight's layout.
        gradients = [
            g if g.stride() == w.stride() else torch.empty_like(w).copy_(g)
            for w, g in zip(weights, gradients, strict=True)
        ]
        (torch._fused_adamw_ if self.adam_w_mode else torch._fused_adam_)(
            weights,
            gradients,
            self._moments(weights, "exp_avg"),
            self._moments(weights, "exp_avg_sq"),
            [],
            [count] * len(weights),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
        torch.autograd.graph.increment_version(weights)


class FusedSGD(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ):
        if min(lr, momentum, weight_decay) < 0 or (nesterov and (momentum == 0 or dampening)):
            raise ValueError(
                "lr, momentum and weight_decay must not be negative, and nesterov needs momentum "
                "without dampening"
            )
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
            },
        )
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]
    ) -> None:
        decay = group["weight_decay"]
        if self.wd_after_momentum:
            torch._foreach_mul_(weights, 1 - group["lr"] * decay)
        buffers = [self.state[weight].get("momentum_buffer") for weight in weights]
        settings = {name: group[name] for name in ("lr", "momentum", "dampening", "nesterov")}
        sgd(
            weights,
            gradients,
            buffers,
            foreach=True,
            weight_decay=0 if self.wd_after_momentum else decay,
            maximize=False,
            **settings,
        )
        for weight, buffer in zip(weights, buffers, strict=True):
            self.state[weight]["momentum_buffer"] = buffer


class FusedLAMB(_Fused):
    """You et al., "Large Batch Optimization for Deep Learning" (2019), with clipping by the global norm."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ):
        _refuse_amsgrad(amsgrad)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(
            params, {**defaults, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        )
        self.adam_w_mode, self.set_grad_none, self.use_nvlamb = (
            adam_w_mode,
            set_grad_none,
            use_nvlamb,
        )

    def _prepare(self) -> None:
        gradients = [
            p.grad.float()
            for group in self.param_groups
            for p in group["params"]
            if p.grad is not None
        ]
        self._norm = torch.nn.utils.get_total_norm(gradients)

    def _update(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]
    ) -> None:
        (first, second), decay, limit = (
            group["betas"],
            group["weight_decay"],
            group["max_grad_norm"],
        )
        excess = (self._norm / limit).clamp(min=1).to(weights[0].device) if limit else 1.0
        slopes = torch._foreach_div(gradients, excess)
        if not self.adam_w_mode:
            torch._foreach_add_(slopes, weights, alpha=decay)
        means, squares = self._moments(weights, "exp_avg"), self._moments(weights, "exp_avg_sq")
        torch._foreach_mul_(means, first)
        torch._foreach_add_(means, slopes, alpha=1 - first if group["grad_averaging"] else 1)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, slopes, slopes, 1 - second)
        corrections = [
            1 - beta ** group["step"] if group["bias_correction"] else 1 for beta in (first, second)
        ]
        spreads = torch._foreach_add(
            torch._foreach_sqrt(torch._foreach_div(squares, corrections[1])), group["eps"]
        )
        updates = torch._foreach_div(torch._foreach_div(means, corrections[0]), spreads)
        if self.adam_w_mode:
            torch._foreach_add_(updates, weights, alpha=decay)
        if decay or self.use_nvlamb:
            sizes, lengths = (
                torch.stack(torch._foreach_norm(weights)),
                torch.stack(torch._foreach_norm(updates)),
            )
            torch._foreach_mul_(
                updates, torch.where((sizes > 0) & (lengths > 0), sizes / lengths, 1.0).unbind()
            )
        torch._foreach_add_(weights, updates, alpha=-group["lr"])
