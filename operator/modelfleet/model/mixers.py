"""The weights and the state of a recurrent layer: Mamba, a delta rule or a short convolution."""

from dataclasses import dataclass

from modelfleet.model.keys import HIDDEN, Config

_STATE = ("mamba_d_state", "ssm_state_size", "state_size")
_KERNEL = ("mamba_d_conv", "conv_kernel", "linear_conv_kernel_dim", "short_conv_kernel_size", "conv_L_cache")


@dataclass(frozen=True)
class Mixer:
    projections: dict[str, int]
    """The parameters of each matrix that a quantiser may pack, by its module's name."""
    other_parameters: int
    state_bytes: int
    """The state of one sequence."""


def read_mixer(config: Config) -> Mixer | None:
    """Size the model's recurrent layers. Their keys show their kind, and an unknown kind gives None."""
    hidden = config.size(*HIDDEN)
    if config.get("linear_key_head_dim"):
        return _gated_delta(config, hidden)
    if config.get("linear_attn_config", "linear_head_dim"):
        return _kimi_delta(config, hidden)
    if config.get(*_STATE):
        return _mamba(config, hidden)
    if config.get("conv_L_cache"):
        return _mixer(config, {"in_proj": 3 * hidden**2, "out_proj": hidden**2}, convolved=hidden, state=0)
    return None


def _mixer(config: Config, projections: dict[str, int], convolved: int, state: int, others: int = 0) -> Mixer:
    kernel = config.size(*_KERNEL, default=4)
    element_bytes = 4 if config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype") == "float32" else 2
    return Mixer(
        projections, others + convolved * kernel, 2 * convolved * (kernel - 1) + state * element_bytes
    )


def _gated_delta(config: Config, hidden: int) -> Mixer:
    key_dim, heads = config.size("linear_key_head_dim"), config.size("linear_num_value_heads")
    values = heads * config.size("linear_value_head_dim")
    convolved = 2 * config.size("linear_num_key_heads") * key_dim + values
    projections = {
        "in_proj_qkv": hidden * convolved,
        "in_proj_z": hidden * values,
        "out_proj": hidden * values,
    }
    return _mixer(config, projections, convolved, values * key_dim, others=2 * hidden * heads)


def _kimi_delta(config: Config, hidden: int) -> Mixer:
    flat = {"head_dim": config.get("linear_head_dim"), "num_heads": config.get("linear_num_heads")}
    # Its state is always kept in float32.
    own = Config(flat | (config.get("linear_attn_config") or {}) | {"mamba_ssm_dtype": "float32"})
    dim, heads = own.size("head_dim"), own.size("num_heads")
    inner = dim * heads
    low_rank = dim * (hidden + inner)
    projections = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj"], hidden * inner)
    projections["g_proj"] = hidden * inner if own.get("use_full_rank_gate") else low_rank
    return _mixer(own, projections, 3 * inner, inner * dim, others=low_rank + hidden * heads)


def _mamba(config: Config, hidden: int) -> Mixer:
    state = config.size(*_STATE)
    heads = config.size("mamba_n_heads", "mamba_num_heads", "num_heads", default=0)
    expanded = hidden * config.size("mamba_expand", "expand", default=2)
    inner = (
        config.size("mamba_d_ssm", default=0) or heads * config.size("mamba_head_dim", default=0) or expanded
    )
    if not heads:  # Mamba 1.
        rank = config.size("mamba_dt_rank", "time_step_rank", default=-(-hidden // 16))
        projections = {"in_proj": 2 * hidden * inner, "out_proj": hidden * inner}
        return _mixer(config, projections, inner, inner * state, others=inner * (2 * rank + 3 * state))
    convolved = inner + 2 * state * config.size("mamba_n_groups", "n_groups", default=1)
    projections = {"in_proj": hidden * (inner + convolved + heads), "out_proj": hidden * inner}
    return _mixer(config, projections, convolved, inner * state)
