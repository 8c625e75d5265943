"""The shared backbone and its training loop in plain torch: one row at a time, dense masks, all logits."""

import math

import torch
from torch.nn import functional


def reference_logits(weights, config, row):
    """[slots, vocabulary]."""
    width, heads, slots = config.width, config.heads, len(row.tokens)
    document, reveal, horizon = (torch.tensor(x) for x in (row.document, row.reveal, row.horizon))
    visible = (document[:, None] == document[None, :]) & (reveal[None, :] <= horizon[:, None])

    def norm(x, name):
        return functional.layer_norm(x, (width,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    angles = torch.tensor([[p / 10_000 ** (i / width) for i in range(0, width, 2)] for p in row.positions])
    x = weights["words.weight"][torch.tensor(row.tokens)] * math.sqrt(width)
    x = x + torch.cat([angles.sin(), angles.cos()], 1).float()
    for layer in (f"layers.{index}" for index in range(config.layers)):
        mixed = linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attention.linear_qkv")
        q, k, v = mixed.view(slots, heads, 3, -1).unbind(2)
        scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(width // heads)
        attended = torch.einsum("hij,jhd->ihd", scores.masked_fill(~visible, -math.inf).softmax(-1), v)
        x = x + linear(attended.reshape(slots, width), f"{layer}.self_attention.linear_proj")
        inner = functional.gelu(linear(norm(x, f"{layer}.pre_mlp_layernorm"), f"{layer}.mlp.linear_fc1"))
        x = x + linear(inner, f"{layer}.mlp.linear_fc2")
    return norm(x, "final_norm") @ weights["words.weight"].T


def reference_loss(weights, config, rows):
    """One mean over all the targets of all the rows."""
    total, count = sum(0 * weight.sum() for weight in weights.values()), 0
    for row in rows:
        if "token" in row.targets and len(targets := row.targets["token"]):
            logits = reference_logits(weights, config, row)[torch.tensor(targets.at[:, 0])]
            total = total + functional.cross_entropy(logits, torch.tensor(targets.label), reduction="sum")
            count += len(targets)
    return total / max(count, 1)


def reference_training(initial, config, optimizer, steps, rates):
    """A line of metrics for each step's rows, and the tensors that a checkpoint should hold afterwards."""
    weights = {name: value.clone().requires_grad_() for name, value in initial.items()}
    groups = [
        {"params": [w for w in weights.values() if w.ndim == 2], "weight_decay": optimizer.weight_decay},
        {"params": [w for w in weights.values() if w.ndim == 1], "weight_decay": 0.0},
    ]
    adam, lines = torch.optim.AdamW(groups, betas=optimizer.betas, eps=optimizer.eps), []
    for rows, lr in zip(steps, rates, strict=True):
        for group in adam.param_groups:
            group["lr"] = lr
        adam.zero_grad()
        loss = reference_loss(weights, config, rows)
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(weights.values(), optimizer.clip)
        adam.step()
        lines.append({"loss": loss.item(), "grad_norm": grad_norm.item(), "lr": lr})
    state = {f"model.{name}": weight.detach() for name, weight in weights.items()}
    for moment in ("exp_avg", "exp_avg_sq"):
        state |= {
            f"optimizer.{moment}.{name}": adam.state[weight][moment] for name, weight in weights.items()
        }
    return lines, state
