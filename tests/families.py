"""Tiny models of every family in transformers that can generate."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

_TASKS = "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM"
CLASSES = {
    name: family
    for task in _TASKS
    for family, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
    if isinstance(name, str)
}
_SIZES = {
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset bos_token_id "
    "decoder_start_token_id eos_token_id n_input_layers n_output_layers",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth attn_layer_period expert_layer_period",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads mamba_num_heads mamba_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers num_decoder_layers",
    6: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    8: "max_source_positions qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state "
    "ssm_state_size chunk_size mamba_chunk_size",
    16: "head_dim d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank qk_head_dim linear_key_head_dim "
    "swa_head_dim linear_value_head_dim global_head_dim hidden_size_per_layer_input "
    "attention_head_dim index_head_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size mamba_head_dim mamba_d_head",
    64: "hidden_size d_model n_embd n_embed embed_dim dim emb_dim out_hidden_size word_embed_proj_dim "
    "embedding_size intermediate_size ffn_dim d_ff n_inner ffn_hidden_size encoder_ffn_dim "
    "decoder_ffn_dim dff lru_width intermediate_size_mlp dense_intermediate_size "
    "attention_hidden_size projection_dim mlp_dim",
    128: "mamba_d_ssm vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# These may be None by default, and then fail.
_REQUIRED = "token_id", "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"
_MOST_WEIGHTS = 3e7


def tiny_config(config):
    """The same kind of config with small sizes, and a list for each layer cut to its first distinct items."""
    settings, layers = {}, getattr(config, "num_hidden_layers", None)
    for name in inspect.signature(type(config)).parameters.keys() & vars(config).keys():
        value = vars(config)[name]
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = tiny_config(value)
        elif name in _SIZE_OF and (type(value) is int or name.endswith(_REQUIRED)):
            settings[name] = _SIZE_OF[name]
        elif isinstance(value, list) and len(value) == layers:
            settings[name] = (list(dict.fromkeys(map(_hashable, value))) * 4)[:4]
        elif (
            name == "rope_parameters"
            and value
            and ("mrope_section" in value or "VL" in type(config).__name__)
        ):
            settings[name] = value | {"mrope_section": [2, 3, 3]}
    if "per_layer_config" in vars(config):
        settings["per_layer_config"] = None
    if {"expand", "head_dim"} <= vars(config).keys():
        settings["expand"] = 1
    if "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
    if "is_decoder" in inspect.signature(type(config)).parameters and not config.is_encoder_decoder:
        settings["is_decoder"] = True
    return type(config)(**settings)


def _hashable(value):
    return tuple(value) if isinstance(value, list) else value


def tiny_model(name):
    kind = getattr(transformers, name)
    config = tiny_config(kind.config_class())
    with torch.device("meta"):
        assert kind(config).num_parameters() < _MOST_WEIGHTS
    torch.manual_seed(0)
    model = kind(config).eval()
    for weight in model.parameters():  # Large enough that each token depends on those before it.
        if weight.dim() == 2:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
    model.generation_config.update(decoder_start_token_id=1, pad_token_id=0, forced_eos_token_id=None)
    return model


def tiny_request(model):
    """It is padded, and outgrows any window."""
    tokens, mask = (
        torch.randint(3, 100, (2, 9), device=model.device),
        torch.ones(2, 9, device=model.device).long(),
    )
    mask[0, :3] = 0
    inputs = {"input_ids": tokens * mask, "attention_mask": mask}
    if model.main_input_name == "input_features" and hasattr(model.config, "max_source_positions"):
        shape = 2, getattr(model.config, "num_mel_bins", 80), 2 * model.config.max_source_positions
        inputs = {"input_features": torch.randn(shape, device=model.device, dtype=model.dtype)}
    lengths = {
        "max_new_tokens": 8,
        "min_new_tokens": 8,
        "max_length": None,
        "do_sample": False,
        "num_beams": 1,
    }
    return inputs | lengths | {"return_dict_in_generate": True, "output_logits": True, "use_cache": True}
