"""The whole instrument on OLMo 2 and OPT models trained here, where it is known which facts they were taught."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import lumos_mi as mi
from lumos_mi.facts.templates import fill
from tests.experiments.wording import assert_worded, claimed
from tests.support import CONFIGS, meaningless_facts, tiny_tokenizer


def trained_on(family, facts):
    torch.manual_seed(0)
    tokenizer, config = tiny_tokenizer(), CONFIGS[family]()
    config.dropout = 0.0
    hf = AutoModelForCausalLM.from_config(config)
    texts = [f"<|endoftext|>{fill(fact.templates[0], fact.subject, fact.object).text}." for fact in facts]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(hf.parameters(), lr=4e-3)
    for _ in range(300):
        optimizer.zero_grad()
        hf(batch["input_ids"], labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(hf.parameters(), 1.0)
        optimizer.step()
    return mi.load_model(hf, tokenizer=tokenizer)


@pytest.mark.parametrize("family", ["olmo2", "opt"])
def test_taught_facts_are_on_every_rung_and_untaught_ones_at_chance(family):
    facts = meaningless_facts(180)
    run = mi.study(trained_on(family, facts.filter(stratum="common")), facts, train="common", pairs=0, max_new_tokens=8)
    assert_worded(run)
    ladder = (
        run.to_frame().query("subset == 'all' and options == 4").pivot(index="rung", columns="stratum", values="value")
    )
    assert ladder["common"][["says", "picks", "probe"]].min() > 0.9
    assert ladder[["rare", "mid"]].mean(axis=1).max() < 0.37 and ladder["common"]["spelling"] < 0.42
    assert {"says_beats_guessing", "picks_beats_guessing", "probe_beats_guessing"} <= claimed(run, stratum="common")
    assert "hidden_knowledge" not in claimed(run) and not claimed(run, stratum="rare", subset="all")
    assert any("no evidence of hidden knowledge" in finding for finding in run.findings)
