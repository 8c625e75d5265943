"""ambilm's model against transformers', in logits and in every gradient."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from ambilm.example import MEMORY, NEVER, QUERY, Example, Targets
from ambilm.huggingface import open_pretrained
from ambilm.models.attention import relative
from ambilm.models.batch import Batch
from ambilm.models.transformer import Transformer
from tests.huggingface.samples import VOCAB, save_hf_model

LENGTH = 13
SLOTS = np.arange(LENGTH)
TOKENS, LABELS = np.random.default_rng(0).integers(6, VOCAB, (2, LENGTH))  # no family's padding id
TYPES = (SLOTS > 7).astype(np.int64)
# At this length, some waves are slowed fully, some in part and some not at all.
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODERNBERT = {
    "num_hidden_layers": 4,
    "local_attention": 6,
    **{f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")},
}


def row(values):
    return torch.tensor(values)[None]


def imported(folder):
    pretrained = open_pretrained(folder)
    return Transformer.whole(pretrained.spec, pretrained.weights())


def assert_same(folder, reference, example, expected, recalled=None):
    """`expected` holds the reference's logits by head. Returns the batch, which has run."""
    model = imported(folder)
    batch = Batch(example, model.spec, model.placement, model.device, recalled=recalled)
    states = []
    model.final_norm.register_forward_hook(lambda _, __, output: states.append(output))
    model(batch)[0].backward()
    for head, logits in expected.items():
        torch.testing.assert_close(
            model.heads[head].logits(states[0], batch.heads[head]), logits, atol=2e-5, rtol=0
        )

    labels = {head: torch.tensor(example.targets[head].label) for head in expected}
    sum(cross_entropy(expected[head], labels[head], reduction="sum") for head in expected).backward()
    # Their gradients, saved as if they were weights, come back under our names and in our layout.
    for parameter in reference.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    reference.save_pretrained(folder / "gradients")
    gradients = open_pretrained(folder / "gradients").weights()
    assert gradients.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        ours = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        theirs = model.placement.shard(gradients[name], model.parameter_specs[name])
        torch.testing.assert_close(
            ours, theirs, atol=2e-5, rtol=1e-4, msg=lambda text, n=name: f"{n}: {text}"
        )
    return batch


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("GPT2LMHeadModel", {}),
        ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "relu"}),
        ("LlamaForCausalLM", {"num_key_value_heads": 2, "rope_parameters": {"rope_theta": 50.0}}),
        ("LlamaForCausalLM", {"num_key_value_heads": 1, "mlp_bias": True, "tie_word_embeddings": True}),
        ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True}),
        ("LlamaForCausalLM", {"head_dim": 16, "rope_parameters": LLAMA3}),
        ("LlamaForCausalLM", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("Qwen2ForCausalLM", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
        ("Qwen3ForCausalLM", {"num_key_value_heads": 2, "head_dim": 10}),
    ],
)
def test_decoders_with_positions_out_of_order(tmp_path, architecture, config):
    reference = save_hf_model(tmp_path, architecture, **config)
    positions = np.append(np.delete(SLOTS, [3, 7]), [3, 7])
    example = Example.of(TOKENS, {"token": Targets.of(SLOTS, LABELS)}, positions=positions)
    output = reference(row(TOKENS), position_ids=row(positions), attention_mask=torch.ones(1, LENGTH))
    assert_same(tmp_path, reference, example, {"token": output.logits[0]})


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("MistralForCausalLM", {"num_key_value_heads": 2, "sliding_window": 4}),
        (
            "Qwen2ForCausalLM",
            {
                "num_key_value_heads": 2,
                "use_sliding_window": True,
                "sliding_window": 4,
                "max_window_layers": 1,
            },
        ),
        ("ModernBertForMaskedLM", MODERNBERT),
        (
            "ModernBertForMaskedLM",
            MODERNBERT | dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True),
        ),
        ("ModernBertDecoderForCausalLM", MODERNBERT | {"tie_word_embeddings": False}),
    ],
)
def test_sliding_windows(tmp_path, architecture, config):
    reference = save_hf_model(tmp_path, architecture, **config)
    example = Example.of(
        TOKENS, {"token": Targets.of(SLOTS, LABELS)}, reveal=0 if "Masked" in architecture else None
    )
    assert_same(tmp_path, reference, example, {"token": reference(row(TOKENS)).logits[0]})


@pytest.mark.parametrize(
    ("architecture", "tied"),
    [("BertForPreTraining", True), ("BertForPreTraining", False), ("MegatronBertForPreTraining", True)],
)
def test_bert_with_both_heads(tmp_path, architecture, tied):
    reference = save_hf_model(tmp_path, architecture, tie_word_embeddings=tied)
    at = np.array([2, 5, 11])
    targets = {"token": Targets.of(at, LABELS[at]), "sentence": Targets.of([0], [1])}
    output = reference(row(TOKENS), token_type_ids=row(TYPES))
    expected = {"token": output.prediction_logits[0, at], "sentence": output.seq_relationship_logits}
    assert_same(tmp_path, reference, Example.of(TOKENS, targets, reveal=0, types=TYPES), expected)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("RobertaForMaskedLM", {"type_vocab_size": 1, "max_position_embeddings": LENGTH + 2}),
        ("EuroBertForMaskedLM", {"num_key_value_heads": 2, "mlp_bias": True, "pad_token_id": None}),
    ],
)
def test_other_encoders(tmp_path, architecture, config):
    reference = save_hf_model(tmp_path, architecture, **config)
    example = Example.of(TOKENS, {"token": Targets.of(SLOTS, LABELS)}, reveal=0)
    assert_same(tmp_path, reference, example, {"token": reference(row(TOKENS)).logits[0]})


@pytest.mark.parametrize(("family", "slot"), [("Bert", 0), ("Roberta", 0), ("XLNet", LENGTH - 1)])
def test_classifiers(tmp_path, family, slot):
    reference = save_hf_model(tmp_path, f"{family}ForSequenceClassification", num_labels=3)
    example = Example.of(TOKENS, {"classifier": Targets.of([slot], [2])}, reveal=0, types=TYPES)
    expected = {"classifier": reference(row(TOKENS), token_type_ids=row(TYPES)).logits}
    assert_same(tmp_path, reference, example, expected)


@pytest.mark.parametrize(("memory", "scores"), [(0, 10**6), (5, 10**6), (5, 200)])
@pytest.mark.parametrize("fused", [set(), {"cpu"}], ids=["as on a CPU", "as on a GPU"])
def test_xlnet_with_a_permutation_segments_and_memory(tmp_path, monkeypatch, memory, scores, fused):
    monkeypatch.setitem(relative._SCORES_PER_TILE, "cpu", scores)
    monkeypatch.setattr(relative, "_FUSES_A_BIAS", fused)
    reference = save_hf_model(tmp_path, "XLNetLMHeadModel")
    types, at = np.append(TYPES[:-1], 2), np.array([1, 4, 5, 9])
    order = np.zeros(LENGTH, np.int64)
    order[[*at, 7, 12]] = [3, 1, 6, 4, 2, 5]  # the targets, a separator and the last slot
    mems = [torch.randn(memory, 1, 24) for _ in range(3)] if memory else None
    output = reference(
        row(TOKENS),
        token_type_ids=row(types),
        perm_mask=row((order > 0) & (order >= order[:, None])).float(),
        target_mapping=one_hot(row(at), LENGTH).float(),
        mems=mems,
    )

    before, content = np.full(memory, -1), memory + SLOTS
    example = Example.of(
        [*[MEMORY] * memory, *TOKENS, *[QUERY] * len(at)],
        {"token": Targets.of(memory + LENGTH + np.arange(len(at)), TOKENS[at])},
        reveal=[*before, *order, *[NEVER] * len(at)],
        horizon=[*before, *order, *order[at] - 1],
        positions=[*range(memory), *content, *content[at]],
        types=[*[0] * memory, *types, *types[at]],
    )
    example = Example(**vars(example) | {"keep": np.arange(memory + LENGTH)})
    recalled = {layer: states[:, 0] for layer, states in enumerate(mems or [])}
    batch = assert_same(tmp_path, reference, example, {"token": output.logits[0]}, recalled)
    assert (len(batch.attention._tiling.documents[0]) > 3) == (scores == 200)
    for layer, states in enumerate(output.mems):
        torch.testing.assert_close(batch.kept[layer], states[:, 0])
