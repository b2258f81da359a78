"""Packed batches in real models, and the chat recipe with a real tokenizer."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import shardpipes as sp
from shardpipes.recipes import chat

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
]

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}BEGIN{{ m.content }}</s>"
    "END{% else %}{{ m.content }}</s>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tiny(kind="llama", attention="sdpa", **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    # With large weights, a document that sees another has a clearly different loss.
    config = AutoConfig.for_model(kind, intermediate_size=32, initializer_range=0.5, **sizes | more)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def documents():
    rng = np.random.default_rng(0)
    samples = [{"input_ids": rng.integers(0, 50, n)} for n in (9, 3, 14, 2, 7, 5, 11, 1)]
    for sample in samples[::2]:
        sample["labels"] = np.where(
            np.arange(len(sample["input_ids"])) < 3, -100, sample["input_ids"]
        )
    return samples


def one_by_one(model):
    """The mean loss of all labelled tokens, with each document alone in the model."""
    logits, targets = [], []
    for sample in documents():
        logits.append(model(torch.tensor(sample["input_ids"])[None]).logits[0, :-1])
        targets.append(torch.tensor(sample.get("labels", sample["input_ids"]))[1:])
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(targets))


def rows():
    return sp.from_iterable(documents()).pack(20)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_packed_batch_has_the_loss_of_its_documents(kind, attention):
    model, (batch,) = tiny(kind, attention), rows().batch(3)
    expected = pytest.approx(one_by_one(model).item(), rel=1e-5)
    assert model(**batch).loss.item() == expected
    assert model(**sp.flatten_packed(batch)).loss.item() == expected
    assert model(**batch, attention_mask=torch.ones(3, 20)).loss.item() != expected


def attend(q, k, v, causal=False, softmax_scale=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, is_causal=causal, scale=softmax_scale).transpose(1, 2)


def attend_each(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
    parts = zip(*(x[None].split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v)), strict=True)
    return torch.cat([attend(*part, causal=True) for part in parts], 1)[0]


def test_flash_attention_keeps_the_documents_of_several_rows_apart(monkeypatch, tmp_path):
    """The dispatch is that of transformers. Only the two kernels, which need a GPU, are ours."""
    from transformers import modeling_flash_attention_utils as flash

    kernels = (attend, attend_each, None, flash._pad_input, flash._unpad_input)
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    expected = pytest.approx(one_by_one(model := tiny()).item(), rel=1e-5)
    model.config._attn_implementation_internal = "flash_attention_2"
    assert model(**rows().batch(3).peek()).loss.item() == expected
    assert trainer_of(model, rows(), tmp_path).train().training_loss == expected


def test_cumulative_lengths_are_those_of_transformers():
    from transformers import DataCollatorWithFlattening

    samples = [{"input_ids": [n] * n} for n in (5, 3, 6, 2)]
    ours = sp.flatten_packed(sp.from_iterable(samples).pack(8, mode="concat").batch(2).peek())
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    torch.testing.assert_close(ours, {**theirs, "use_cache": False})


def trainer_of(model, pipe, folder, kind=None, **options):
    """A trainer that takes one plain step on three rows."""
    from transformers import TrainingArguments

    from shardpipes.frameworks.transformers import PipeTrainer

    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    args = TrainingArguments(
        folder, per_device_train_batch_size=3, save_strategy="no", use_cpu=True, **step
    )
    args.use_cache = True
    return (kind or PipeTrainer)(model, args, train_dataset=pipe, **options)


@pytest.mark.parametrize("form", ["rows", "batches", "flat", "stored", "tokenizer", "collator"])
def test_a_trainer_takes_the_step_of_the_documents(form, tmp_path):
    from transformers import DataCollatorForLanguageModeling

    pipe = {
        "batches": rows().batch(3),
        "flat": rows().batch(3).map(sp.flatten_packed),
        "stored": sp.from_iterable(list(map(dict, rows()))),
    }.get(form, rows())
    tokenizer = tokenizer_with("")
    options = {
        "stored": {"processing_class": tokenizer},
        "tokenizer": {"processing_class": tokenizer},
        "collator": {"data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)},
    }.get(form, {})
    trainer, model = trainer_of(tiny(), pipe, tmp_path, **options), tiny()
    (loss := one_by_one(model)).backward()
    assert trainer.evaluate(pipe)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    for trained, start in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(trained, start - start.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}),
    ],
)
def test_a_model_that_joins_documents_is_refused(kind, options, tmp_path):
    model = tiny(kind, "eager", **options)
    with pytest.raises(sp.UsageError, match="cannot keep the documents"):
        trainer_of(model, rows(), tmp_path).train()
    padded = sp.from_iterable(documents()).map(labelled).batch(8, collate=sp.Pad())
    expected = pytest.approx(one_by_one(model).item(), rel=1e-4)
    assert trainer_of(model, padded, tmp_path).train().training_loss == expected


def labelled(sample):
    return {"labels": sample["input_ids"], **sample}


def test_experts_are_not_taken_for_a_leak(tmp_path):
    model = tiny("mixtral", num_key_value_heads=2, num_local_experts=4)
    expected = pytest.approx(one_by_one(model).item(), rel=1e-5)
    assert trainer_of(model, rows(), tmp_path).train().training_loss == expected


def test_other_mistakes_with_packed_rows_are_refused(tmp_path):
    from transformers import Trainer

    class Plain(torch.nn.Linear):
        def forward(self, input_ids, labels):
            raise AssertionError

    with pytest.raises(sp.UsageError, match="takes no position_ids"):
        trainer_of(Plain(1, 1), rows(), tmp_path).train()
    with pytest.raises(sp.UsageError, match="shift=True"):
        trainer_of(tiny(), sp.from_iterable(documents()).pack(20, shift=True), tmp_path).train()
    with pytest.raises(sp.UsageError, match="PipeTrainer"):
        trainer_of(tiny(), rows(), tmp_path, Trainer, processing_class=tokenizer_with("")).train()


def tokenizer_with(template):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(["user assistant yes no"] * 3, special_tokens=["<s>", "</s>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, chat_template=template, pad_token="<s>"
    )


@pytest.mark.parametrize("marks", [("", ""), ("{% generation %}", "{% endgeneration %}")])
def test_chat_labels_the_turns_of_the_assistant(marks, tmp_path):
    tokenizer = tokenizer_with(TEMPLATE.replace("BEGIN", marks[0]).replace("END", marks[1]))
    turns = [("user", "yes?"), ("assistant", "yes é"), ("user", "no"), ("assistant", "no 猫")]
    samples = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    chat.prepare(samples, tmp_path / "chat", tokenizer, workers=1)
    labels = chat.train(tmp_path / "chat", 1, length=64).peek()["labels"]
    assert tokenizer.decode(labels[labels >= 0]) == "yes é</s>no 猫</s>"
    tokenizer.chat_template = "{{ messages[-1].content }}"
    with pytest.raises(sp.DataError, match="leaves out the text of message 0"):
        chat.prepare(samples, tmp_path / "other", tokenizer)
