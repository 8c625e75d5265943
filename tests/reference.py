"""The shared backbone and its training loop in plain torch: one row at a time, dense masks, all logits."""

import math

import torch
from torch.nn import functional


def growth(config):
    """Width and depth, as multiples of the base model's."""
    mup = config.mup
    return (config.width / mup.base_width, config.layers / mup.base_layers) if mup else (1, 1)


def orthogonalised(matrix):
    """Muon's five rounds, as what they do to each singular value."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def reference_logits(weights, config, row):
    """[slots, vocabulary]."""
    width, heads, slots = config.width, config.heads, len(row.tokens)
    document, reveal, horizon = (torch.tensor(x) for x in (row.document, row.reveal, row.horizon))
    visible = (document[:, None] == document[None, :]) & (reveal[None, :] <= horizon[:, None])

    def norm(x, name):
        return functional.layer_norm(x, (width,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    wider, deeper = growth(config)
    base = config.mup.base_width if config.mup else width
    into, out = (config.mup.embedding_multiplier, config.mup.logit_multiplier) if config.mup else (1, 1)
    divisor = width // heads if config.mup else math.sqrt(width // heads)
    angles = torch.tensor([[p / 10_000 ** (i / width) for i in range(0, width, 2)] for p in row.positions])
    x = weights["words.weight"][torch.tensor(row.tokens)] * math.sqrt(base) * into
    x = x + torch.cat([angles.sin(), angles.cos()], 1).float()
    for layer in (f"layers.{index}" for index in range(config.layers)):
        mixed = linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attention.linear_qkv")
        q, k, v = mixed.view(slots, heads, 3, -1).unbind(2)
        scores = torch.einsum("ihd,jhd->hij", q, k) / divisor
        attended = torch.einsum("hij,jhd->ihd", scores.masked_fill(~visible, -math.inf).softmax(-1), v)
        x = x + linear(attended.reshape(slots, width), f"{layer}.self_attention.linear_proj") / deeper
        inner = functional.gelu(linear(norm(x, f"{layer}.pre_mlp_layernorm"), f"{layer}.mlp.linear_fc1"))
        x = x + linear(inner, f"{layer}.mlp.linear_fc2") / deeper
    return norm(x, "final_norm") @ weights["words.weight"].T * out / wider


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
    (wider, deeper), decay = growth(config), optimizer.weight_decay
    matrices = {name: w for name, w in weights.items() if w.ndim == 2 and name.startswith("layers.")}
    momenta = {name: torch.zeros_like(w) for name, w in matrices.items() if optimizer.name == "muon"}
    groups = [
        {"params": [w for w in weights.values() if w.ndim == 1], "weight_decay": 0.0, "share": 1},
        {"params": [weights["words.weight"]], "weight_decay": decay, "share": 1},
    ]
    if not momenta:
        groups.append({"params": list(matrices.values()), "weight_decay": decay * wider, "share": 1 / wider})
    adam, lines = torch.optim.AdamW(groups, betas=optimizer.betas, eps=optimizer.eps / wider / deeper), []
    for rows, lr in zip(steps, rates, strict=True):
        for group in adam.param_groups:
            group["lr"] = lr * group["share"]
        for weight in weights.values():
            weight.grad = None
        loss = reference_loss(weights, config, rows)
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(weights.values(), optimizer.clip)
        adam.step()
        for name, momentum in momenta.items():
            weight, beta = matrices[name], optimizer.momentum
            momentum.copy_(beta * momentum + (1 - beta) * weight.grad)
            update = orthogonalised(beta * momentum + (1 - beta) * weight.grad)
            weight.data = (1 - lr * decay) * weight.data - lr * 0.2 * (
                max(weight.shape) / wider
            ) ** 0.5 * update
        lines.append({"loss": loss.item(), "grad_norm": grad_norm.item(), "lr": lr})
    state = {f"model.{name}": weight.detach() for name, weight in weights.items()}
    state |= {f"optimizer.momentum.{name}": momentum for name, momentum in momenta.items()}
    for name in weights.keys() - momenta.keys():
        state |= {
            f"optimizer.{key}.{name}": adam.state[weights[name]][key] for key in ("exp_avg", "exp_avg_sq")
        }
    return lines, state
