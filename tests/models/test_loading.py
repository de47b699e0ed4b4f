import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import lumos_mi as mi
from lumos_mi.models import families
from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.loading.aliases import resolve_alias
from tests.support import TEXTS, assert_states_close, blocks_of, plain_states, tiny_hf, tiny_model, tiny_tokenizer


def test_import_is_light():
    code = "import sys, lumos_mi, lumos_mi.cli.main; lumos_mi.load_facts; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_public_name_loads():
    assert all(getattr(mi, name).__name__ == name for name in mi.__all__)


def test_aliases():
    assert resolve_alias("pythia-6.9b-deduped") == "EleutherAI/pythia-6.9b-deduped"
    assert resolve_alias("OLMo-2-32B-Instruct") == "allenai/OLMo-2-0325-32B-Instruct"
    assert resolve_alias("olmo2-1b") == resolve_alias("OLMo-2-0425-1B") == "allenai/OLMo-2-0425-1B"


def test_pythia_is_fp32_whatever_its_config_says(pythia):
    assert {parameter.dtype for parameter in pythia.hf.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("pythia-161m", {}, "Did you mean 'pythia-160m'"),
        ("./nowhere", {}, "no config.json"),
        ("pythia-70m", {"backend": "nnsite"}, "Did you mean 'nnsight'"),
        ("pythia-70m", {"dtype": "int3"}, "Unknown dtype"),
        (torch.nn.Linear(1, 1), {}, "Cannot use a Linear"),
    ],
)
def test_bad_requests(name, keywords, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.load_model(name, **keywords)


def test_a_folder_loads_and_needs_its_tokenizer():
    model = tiny_model()
    model.hf.save_pretrained("saved")
    with pytest.raises(mi.LumosError, match="tokenizer="):
        mi.load_model("saved")
    model.tokenizer.save_pretrained("saved")
    again = mi.load_model("saved", device="cpu")
    assert torch.equal(again.activations(TEXTS), model.activations(TEXTS))
    assert again.describe()["fingerprint"] == model.describe()["fingerprint"]


def test_the_revision_reaches_the_hub_for_weights_and_tokenizer(monkeypatch):
    import transformers

    asked = []
    for name in ("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"):
        auto = getattr(transformers, name)

        class Spy:
            from_config = getattr(auto, "from_config", None)

            @staticmethod
            def from_pretrained(*args, revision, auto=auto, **keywords):
                asked.append(revision)
                return auto.from_pretrained(*args, **keywords)

        monkeypatch.setattr(f"lumos_mi.models.{'backends.streamed' if 'Model' in name else 'loading.load'}.{name}", Spy)
    assert mi.load_model("pythia-14m", revision="step1000").describe()["revision"] == "step1000"
    assert asked == ["step1000"] * 3


def test_models_from_the_other_libraries(pythia):
    import nnsight
    from transformer_lens.model_bridge import TransformerBridge

    expected = pythia.activations(TEXTS)
    bridge = TransformerBridge.boot_transformers("EleutherAI/pythia-70m", device="cpu")
    traced = nnsight.TransformersModel(
        "EleutherAI/pythia-70m",
        task="text-generation",
        tokenizer=copy.deepcopy(pythia.tokenizer),
        dtype=torch.float32,
        device="cpu",
    )
    for loaded, backend in ((bridge, "transformer_lens"), (traced, "nnsight")):
        model = mi.load_model(loaded)
        assert_states_close(model.activations(TEXTS), expected, 1e-3)
        assert (model.describe()["backend"], model.describe()["processed"]) == (backend, False)
        assert model.describe()["fingerprint"] == pythia.describe()["fingerprint"]

    bridge.enable_compatibility_mode(disable_warnings=True)
    folded = mi.load_model(bridge)
    assert folded.describe()["processed"]
    assert folded.score(TEXTS, "Italy").tolist() == pytest.approx(pythia.score(TEXTS, "Italy").tolist(), abs=0.05)


def test_a_users_model_is_not_rewritten_by_transformer_lens():
    hf = tiny_hf("olmo2")
    names = list(hf.state_dict())
    mi.load_model(hf, tokenizer=tiny_tokenizer(), backend="transformer_lens")
    assert list(hf.state_dict()) == names


def test_transformer_lens_reaches_a_family_the_table_lacks():
    hf = tiny_hf("phi")
    with pytest.raises(mi.LumosError, match="transformer_lens"):
        mi.load_model(hf, tokenizer=tiny_tokenizer())
    model = mi.load_model(hf, tokenizer=tiny_tokenizer(), backend="transformer_lens")
    expected = plain_states(hf, model.tokenizer.encode(TEXTS[0]))["resid_post"][-1]
    assert_states_close(model.activations(TEXTS[0])[0], expected, 1e-5)


def test_pythia_has_no_resid_mid():
    with pytest.raises(mi.LumosError, match="run in parallel"):
        tiny_model("pythia").activations(TEXTS, "resid_mid")


def test_loading_notices_a_wrong_table(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "olmo2", families.FAMILIES["llama"])
    with pytest.warns(mi.LumosWarning, match="does not add up"):
        model = tiny_model("olmo2")
    with pytest.raises(mi.LumosError, match="no mlp_out"):
        model.activations(TEXTS, "mlp_out")
    monkeypatch.setitem(families.FAMILIES, "olmo2", replace(families.FAMILIES["llama"], readout=()))
    with pytest.raises(mi.LumosError, match="do not unembed"):
        tiny_model("olmo2")


def test_loading_notices_that_packing_fails_and_runs_unpacked(monkeypatch):
    expected = tiny_model().activations(TEXTS)
    monkeypatch.setattr(NativeBackend, "mask", lambda self, sees: torch.zeros(1, 1, *sees.shape))
    with pytest.warns(mi.LumosWarning, match="run unpacked"):
        model = tiny_model()
    assert_states_close(model.activations(TEXTS), expected, 1e-5)


def test_training_mode_is_off_for_the_run_and_then_restored():
    model = tiny_model("gpt2")
    expected = model.activations(TEXTS)
    model.hf.train()
    blocks_of(model.hf)[0].eval()
    modes = [module.training for module in model.hf.modules()]
    assert torch.equal(model.activations(TEXTS), expected)
    assert [module.training for module in model.hf.modules()] == modes


def test_a_users_hook_gets_one_row_per_text():
    model = tiny_model()

    def nudge_last_token(module, args, output):
        output = output.clone()
        output[:, -1] += 1
        return output

    blocks_of(model.hf)[0].register_forward_hook(nudge_last_token)
    expected = torch.stack([plain_states(model.hf, model.tokenizer.encode(t))["resid_post"][-1] for t in TEXTS])
    assert_states_close(model.activations(TEXTS), expected, 1e-5)


def test_transformers_own_hooks_do_not_stop_packing():
    model = tiny_model()
    model.hf(torch.tensor([[3, 4]]), output_hidden_states=True)
    assert model.engine.backend.can_pack(8)


def test_non_finite_states_name_the_layer_and_the_row():
    model = tiny_model()
    blocks_of(model.hf)[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(mi.LumosError, match="resid_post at layer 1 for row 0, 'Paris is in'"):
        model.activations(TEXTS[:1])
    for call in (lambda: model.score(TEXTS, "Italy"), lambda: model.generate(TEXTS)):
        with pytest.raises(mi.LumosError, match="non-finite"):
            call()


def test_the_fingerprint_sees_one_late_weight():
    model = tiny_model()
    twin = mi.load_model(copy.deepcopy(model.hf), tokenizer=model.tokenizer)
    assert twin.describe() == model.describe()
    blocks_of(twin.hf)[-1].mlp.down_proj.weight.data[-1, -1] += 1e-6
    assert twin.describe()["fingerprint"] != model.describe()["fingerprint"]
