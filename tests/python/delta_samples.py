"""Named arguments for the ops of the delta rule."""

import torch

H, HV, K, V = 2, 4, 6, 5


def _inputs(b, T, per_key):
    return {
        "q": torch.randn(b, T, H, K),
        "k": torch.randn(b, T, H, K),
        "v": torch.randn(b, T, HV, V),
        "g": -torch.rand(b, T, HV, K) if per_key else -torch.rand(b, T, HV),
        "beta": torch.rand(b, T, HV),
        "use_qk_l2norm_in_kernel": True,
    }


def _packed_and_fused(T, per_key):
    return _inputs(1, T, per_key) | {
        "cu_seqlens": torch.tensor([0, 2, 2, T]),
        "initial_state": torch.randn(3, HV, V, K),
        "state_v_first": True,
        "A_log": torch.randn(HV),
        "dt_bias": torch.randn(HV * K if per_key else HV),
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


def of(op, size):
    per_key = "kda" in op
    for named in _inputs(2, size, per_key), _packed_and_fused(size, per_key):
        if op == "delta_rule_update":
            named["state"] = named.pop("initial_state", torch.randn(2, HV, K, V))
        elif op.endswith("_grad"):
            named["o_grad"] = torch.randn_like(named["v"])
        elif op.startswith("chunk"):
            for value in named.values():
                if torch.is_tensor(value) and value.is_floating_point():
                    value.requires_grad_()
        yield named
