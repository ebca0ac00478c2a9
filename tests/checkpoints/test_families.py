"""Each family's checkpoint gives the logits of a transformers model that holds independently decoded weights."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tilewright as tw
from tests.checkpoints import writers
from tests.checkpoints.writers import IDS, assert_same_logits, edit, fp8, scheme, small
from tilewright.checkpoints import load

ALL, E8M0 = 10**6, torch.float8_e8m0fnu
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}, writers.modelopt_nvfp4
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8("weight_scale_inv", (128, 128))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, writers.awq


def modelopt(algorithm, *args, **kwargs):
    return {"quant_method": "modelopt", "quant_algo": algorithm}, fp8("weight_scale", *args, **kwargs)


FAMILIES = {
    "modelopt nvfp4": NVFP4,
    "modelopt fp8": modelopt("FP8", (ALL, ALL), shape=torch.squeeze, input_scale=0.02),
    "modelopt rows": modelopt("FP8_PER_CHANNEL_PER_TOKEN", (1, ALL), shape=torch.squeeze),
    "modelopt blocks": modelopt("FP8_PB_WO", (128, 128), shape=lambda x: x[:, None, :, None]),
    "modelopt mxfp8": modelopt("MXFP8", (1, 32), E8M0, lambda x: x.view(torch.uint8)),
    "deepseek": DEEPSEEK,
    "deepseek e8m0": (DEEPSEEK[0] | {"scale_fmt": "ue8m0"}, fp8("weight_scale_inv", (128, 128), E8M0)),
    "autofp8": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        fp8("weight_scale", (ALL, ALL), shape=torch.squeeze, input_scale=0.02),
    ),
    "gptq": (GPTQ, writers.gptq()),
    "gptq reordered": (GPTQ | {"desc_act": True, "group_size": 64}, writers.gptq(size=64, shuffles=True)),
    "gptq v2 int8": (
        GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        writers.gptq(8, ALL, offset=0),
    ),
    "awq": AWQ,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dense_model(family, tmp_path):
    theirs = writers.write(small(), tmp_path, *FAMILIES[family])
    assert_same_logits(ours := load(tmp_path), theirs)
    assert sum(isinstance(x, tw.ops.QuantizedLinear) for x in ours.modules()) == 7
    assert_same_logits(load(tmp_path, quantize_inputs=True), theirs, error=0.3)


DEEPSEEK_V3 = {
    "first_k_dense_replace": 0,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 160,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
}
MIXTURES = {
    "deepseek": ("deepseek_v3", DEEPSEEK_V3, DEEPSEEK),
    "nvfp4": ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48}, NVFP4),
    "awq": ("mixtral", {"num_local_experts": 3}, AWQ),
    "gptq": ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2}, FAMILIES["gptq"]),
}


@pytest.mark.parametrize("mixture", MIXTURES)
def test_a_mixture_of_experts(mixture, tmp_path):
    kind, options, family = MIXTURES[mixture]
    theirs = writers.write(small(kind, **options), tmp_path, *family)
    assert_same_logits(ours := load(tmp_path), theirs)
    assert isinstance(ours.model.layers[0].mlp.experts, tw.ops.ScaledModule)


MOVED = "model.layers.0.block_sparse_moe"  # as Mixtral's checkpoints call what its model calls mlp


def test_settings_and_errors_use_the_checkpoints_own_names(tmp_path):
    layers = {name: {"quant_algo": "NVFP4"} for name in (MOVED, "model.layers.0.self_attn")}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    theirs = writers.write(small("mixtral", num_local_experts=2), tmp_path, settings, NVFP4[1])
    assert_same_logits(load(tmp_path), theirs)
    edit(tmp_path, lambda tensors: tensors.pop(f"{MOVED}.experts.1.w2.weight_scale"))
    with pytest.raises(tw.ArgumentError, match=f"no tensor {MOVED}.experts.1.w2.weight_scale"):
        load(tmp_path)


def test_a_target_may_use_the_checkpoints_own_name(tmp_path):
    groups = {"group_0": scheme("FP8_DYNAMIC", ["re:.*block_sparse_moe", "re:.*self_attn"]).model_dump(mode="json")}
    family = {"quant_method": "compressed-tensors", "config_groups": groups}, fp8("weight_scale", (1, ALL))
    theirs = writers.write(small("mixtral", num_local_experts=2), tmp_path, *family)
    assert_same_logits(load(tmp_path), theirs)


def test_gpt_oss(tmp_path):
    """Its limit is low enough to clamp many gates."""
    options = {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "head_dim": 16,
        "sliding_window": 3,
    }
    theirs = small("gpt_oss", **options, num_hidden_layers=2, swiglu_limit=1.5)
    theirs.save_pretrained(tmp_path)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            count, k, n = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(119, 125, (count, n, k // 32), dtype=torch.uint8)
            theirs.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit(tmp_path, quantize)
    edit(tmp_path, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}), "config.json")
    assert_same_logits(ours := load(tmp_path), theirs)
    assert ours.model.layers[1].mlp.experts.get_scaled("down_proj").format == tw.MXFP4
    edit(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_bias"))
    with pytest.raises(tw.ArgumentError, match=r"no tensor model\.layers\.1\.mlp\.experts\.down_proj_bias"):
        load(tmp_path)


def test_experts_that_are_not_quantized(tmp_path):
    (model := small("mixtral", num_local_experts=3)).save_pretrained(tmp_path)
    edit(tmp_path, lambda config: config.update(quantization_config=AWQ[0]), "config.json")
    assert_same_logits(load(tmp_path), model)


SCHEMES = {
    "nvfp4": [scheme("NVFP4")],
    "mxfp4": [scheme("MXFP4")],
    "mxfp8": [scheme("MXFP8")],
    "fp8": [scheme("FP8")],
    "fp8 rows": [scheme("FP8_DYNAMIC")],
    "fp8 blocks": [scheme("FP8_BLOCK", block_structure=[64, 128])],
    "int4": [scheme("W4A16", group_size=32)],
    "int8": [scheme("W8A8")],
    "mixed": [scheme("W4A16_ASYM", group_size=64), scheme("W8A16", ["re:.*down_proj"], group_size=32)],
}


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, tmp_path):
    theirs = writers.compress(small(hidden_size=128, intermediate_size=256), tmp_path, *SCHEMES[name])
    theirs, layer = writers.decompress(theirs, quantizes_inputs=True), "model.layers.0.mlp.down_proj"
    if name == "int8":
        with pytest.raises(tw.ArgumentError, match="can't be quantized to int of 8 bits, by token"):
            load(tmp_path, quantize_inputs=True)
    else:
        x = torch.randn(1, 9, 256)
        got, want = (model.get_submodule(layer)(x) for model in (load(tmp_path, quantize_inputs=True), theirs))
        assert (got - want).norm() < 1e-5 * want.norm()
    assert_same_logits(load(tmp_path), theirs.apply(writers.ct.disable_quantization))


def test_shards_old_settings_ties_and_a_model_of_ones_own(tmp_path):
    options = {"tie_word_embeddings": True, "attention_bias": True}
    theirs = writers.write(small(**options), tmp_path, None, NVFP4[1])
    layers = {f"model.layers.0.{name}": {"quant_algo": "NVFP4"} for name in ("mlp", "self_attn")}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    files = {name: f"{i % 2}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        safetensors.torch.save_file({k: x for k, x in tensors.items() if files[k] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "model.safetensors").unlink()
    ours = transformers.AutoModelForCausalLM.from_config(theirs.config).eval()
    assert load(tmp_path, ours) is ours and ours.lm_head.weight is ours.model.embed_tokens.weight
    assert_same_logits(ours, theirs)
    assert_same_logits(load(str(tmp_path), dtype=torch.bfloat16), theirs.bfloat16(), error=0.03)
    with pytest.raises(tw.ArgumentError, match="quantized already"):
        load(tmp_path, ours)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_an_emptied_model_gets_its_rotary_frequencies_again(device, tmp_path):
    theirs, ours = writers.write(small(), tmp_path, *NVFP4), small()
    ours.model.rotary_emb.inv_freq.zero_()
    assert_same_logits(load(tmp_path, ours.to(device)), theirs)


def test_a_base_model_takes_a_causal_models_checkpoint(tmp_path):
    theirs = writers.write(small(tie_word_embeddings=True), tmp_path, *NVFP4)
    ours = load(tmp_path, transformers.AutoModel.from_config(theirs.config).eval())
    torch.testing.assert_close(ours(IDS).last_hidden_state, theirs.model(IDS).last_hidden_state)


def test_gradients_reach_the_first_layer(tmp_path):
    theirs = writers.write(small(), tmp_path, *NVFP4)
    got, want = (
        torch.autograd.grad(model(IDS, labels=IDS).loss, model.model.embed_tokens.weight)[0]
        for model in (load(tmp_path), theirs)
    )
    assert (got - want).norm() < 1e-5 * want.norm()


UP, NORM = "model.layers.0.mlp.up_proj", "model.norm.weight"
DAMAGE = {
    f"no tensor {UP}.scales": lambda x: x.pop(f"{UP}.scales"),
    f"no tensor {UP}.qweight": lambda x: x.pop(f"{UP}.qweight"),
    f"no tensor {NORM}": lambda x: x.pop(NORM),
    "no tensor lm_head.weight": lambda x: x.pop("lm_head.weight"),
    f"{UP}.scales is torch.float16 of shape .160, 2.": lambda x: x.update({f"{UP}.scales": x[f"{UP}.scales"].T}),
    f"{UP}.qzeros is torch.int64": lambda x: x.update({f"{UP}.qzeros": x[f"{UP}.qzeros"].long()}),
    f"{NORM} is torch.float32 of shape .63,.": lambda x: x.update({NORM: x[NORM][1:]}),
    f"{UP}.g_idx has groups of other sizes": lambda x: x[f"{UP}.g_idx"].zero_(),
    f"no place for the checkpoint's {UP}.bias": lambda x: x[f"{UP}.bias"].fill_(1),
    f"no place for the checkpoint's {UP}.pre_quant_scale": lambda x: x.update({f"{UP}.pre_quant_scale": torch.ones(3)}),
}


@pytest.mark.parametrize("match", DAMAGE)
def test_a_bad_tensor_is_named_and_the_model_is_left_as_it_was(match, tmp_path):
    writers.write(model := small(), tmp_path, *FAMILIES["gptq"])
    edit(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"].add_(1))
    edit(tmp_path, DAMAGE[match])
    *objects, state = writers.snapshot(model)
    with pytest.raises(tw.ArgumentError, match=match):
        load(tmp_path, model)
    assert list(writers.snapshot(model)[:2]) == objects
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_bad_folder_is_refused(tmp_path):
    with pytest.raises(tw.ArgumentError, match=r"config\.json can't be read"):
        load(tmp_path)
    writers.write(small(), tmp_path, GPTQ | {"bits": 3}, writers.gptq())
    with pytest.raises(tw.ArgumentError, match="q_proj has 3 bits"):
        load(tmp_path)
    edit(tmp_path, lambda config: config.update(quantization_config=GPTQ | {"group_size": 0}), "config.json")
    with pytest.raises(tw.ArgumentError, match=r"q_proj has blocks of \[1, 0\]"):
        load(tmp_path)
    with pytest.raises(tw.ArgumentError, match=r"quant_method in .* is None"):
        load(tmp_path / "plain")
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(tw.ArgumentError, match=r"model\.safetensors can't be read"):
        load(tmp_path)
    edit(tmp_path, lambda config: config.update(model_type="t5"), "config.json")
    with pytest.raises(tw.ArgumentError, match="makes no causal language model"):
        load(tmp_path)
    edit(tmp_path, lambda config: config.update(quantization_config="gptq"), "config.json")
    with pytest.raises(tw.ArgumentError, match="quant_method"):
        load(tmp_path)
