"""Convert a SmolLM2 or Granite 3 model from the Hub to a GGUF file that llama.cpp can run."""

import json
from pathlib import Path

CONFIG_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
PRE_TOKENIZERS = {"llama": "smollm", "granite": "refact"}  # llama.cpp's names, by architecture


def write_gguf(name, output_path, layers=None, renamed=None, template=None, quantized=False):
    """Write the Hub model `name` to `output_path`.

    With fewer `layers` the model is fast and its output is meaningless. `renamed` maps control
    tokens to new spellings.
    """
    import gguf
    from huggingface_hub import snapshot_download

    directory = Path(snapshot_download(name, allow_patterns=[*CONFIG_FILES, "model*.safetensors"]))
    config, tokenizer, tokenizer_config = (
        json.loads((directory / file).read_bytes()) for file in CONFIG_FILES
    )
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    writer = gguf.GGUFWriter(output_path, config["model_type"])
    _add_hyperparameters(writer, config)
    _add_vocabulary(writer, config, tokenizer, renamed or {})
    writer.add_chat_template(template or tokenizer_config["chat_template"])
    for path in sorted(directory.glob("model*.safetensors")):
        _add_weights(writer, config, path, quantized)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_hyperparameters(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_vocabulary(writer, config, tokenizer, renamed):
    from gguf import TokenType

    control_ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | control_ids
    tokens = sorted(vocabulary, key=vocabulary.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[config["model_type"]])
    writer.add_token_list([renamed.get(token, token) for token in tokens])
    writer.add_token_types(
        [TokenType.CONTROL if t in control_ids else TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_weights(writer, config, path, quantized):
    import gguf
    import numpy as np
    import safetensors

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if not (gguf_name := names.get_name(name, try_suffixes=[".weight"])):
            continue  # an omitted layer
        # NumPy has no bfloat16, which is the upper half of a float32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        array = bits.view(np.float32).reshape(tensor["shape"])
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring rows; transformers pairs the two halves of a head.
            halves = array.reshape(-1, 2, head_size // 2, array.shape[1])
            array = halves.transpose(0, 2, 1, 3).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(gguf_name, array)
        elif quantized:
            # The embedding is also the output layer, which four bits would damage most.
            kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else "Q4_0"]
            writer.add_tensor(gguf_name, gguf.quantize(array, kind), raw_dtype=kind)
        else:
            writer.add_tensor(gguf_name, array.astype(np.float16))
