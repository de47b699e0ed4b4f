"""Files of other versions: an older store is brought up to date as it opens, and a newer file is refused."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lumos_mi as mi
from lumos_mi.behavior.replies import Replies
from tests.support import tiny_model, toy_facts


def test_a_store_without_the_later_records_is_read_and_reused():
    model, facts, settings = tiny_model(), toy_facts(12), {"behavior": True, "max_new_tokens": 2}
    mi.capture(model, facts, "a.h5", **settings).close()
    with h5py.File("a.h5", "r+") as file:
        meta = json.loads(file["meta"][()])
        del meta["model"]["wiring"], file["meta"], file["outputs/hit_limit"], file["first_input"]
        file["meta"] = json.dumps(meta)
    store = mi.capture(model, facts, "a.h5", **settings)
    assert not store.has("first_input") and store.array("first_input").tolist() == [store.rows["prompt"][0]]
    assert "cut_off" not in Replies.of(store).outcome
    with pytest.raises(mi.LumosError, match=r"different capture \(settings max_new_tokens was 2, is now 3\)"):
        mi.capture(model, facts, "a.h5", behavior=True, max_new_tokens=3)


@pytest.mark.parametrize(
    ("kind", "load", "write"),
    [
        ("probe", mi.load_probe, lambda about: np.savez("file.npz", about=about)),
        ("lens", mi.load_lens, lambda about: save_file({"other": torch.ones(1)}, "file.npz", {"about": about})),
    ],
)
def test_a_missing_foreign_or_newer_file_is_named(kind, load, write):
    with pytest.raises(mi.LumosError, match="There is no file"):
        load("file.npz")
    for header, message in (
        ({"format": f"lumos_mi.{kind}", "format_version": 99}, "version 99, .* Upgrade"),
        ({"format": f"lumos_mi.{kind}", "format_version": 1}, f"not a {kind}"),
        ({"format": "lumos_mi.detector", "format_version": 1}, f"not a {kind}"),
        ([], f"not a {kind}"),
    ):
        write(json.dumps(header))
        with pytest.raises(mi.LumosError, match=message):
            load("file.npz")
    Path("file.npz").write_text("Notes of my own")
    with pytest.raises(mi.LumosError, match=f"not a {kind}"):
        load("file.npz")
