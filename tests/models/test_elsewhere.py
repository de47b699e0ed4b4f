"""Weights that are on disk, on another host, too large for a batch, or not to be had."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub as hub
import numpy as np
import pytest
import torch
import transformers as tf

import lumos_mi as mi
from lumos_mi.models.engine.generation import generate
from lumos_mi.models.sampling import Sampler
from tests.support import TEXTS, assert_states_close, blocks_of, tiny_hf, tiny_model, tiny_tokenizer, toy_facts

PAIR = {"clean": "Peru is the capital of", "corrupt": "Italy is the capital of", "answer": "red", "foil": "blue"}
PAIR |= {"subjects": ("Peru", "Italy"), "min_gap": 0}


def saved(family="olmo2"):
    tiny_hf(family).save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    return str(Path("tiny").absolute())


def assert_alike(model, plain):
    assert_states_close(model.activations(TEXTS), plain.activations(TEXTS), 1e-5)
    assert model.score(TEXTS, "red") == pytest.approx(plain.score(TEXTS, "red"), abs=1e-4)
    assert model.generate(TEXTS[:2], 2) == plain.generate(TEXTS[:2], 2)
    found, expected = (mi.patch(own, **PAIR).values for own in (model, plain))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with mi.capture(model, toy_facts(6), "a.h5") as first, mi.capture(plain, toy_facts(6), "b.h5") as second:
        assert_states_close(first.to_arrays()["resid_post"], second.to_arrays()["resid_post"], 1e-5)
        np.testing.assert_allclose(first.array("embeddings/subject"), second.array("embeddings/subject"))


@pytest.mark.parametrize("family", ["olmo2", "pythia"])
def test_layers_offloaded_to_disk_give_the_same_results(family, monkeypatch):
    folder, real = saved(family), tf.AutoModelForCausalLM.from_pretrained
    plain = mi.load_model(folder)
    monkeypatch.setattr(
        tf.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: real(*a, **k, max_memory={"cpu": 140_000})
    )
    model = mi.load_model(folder, device="auto")
    assert {"cpu", "disk"} == set(model.hf.hf_device_map.values())
    assert next(blocks_of(model.hf)[-1].parameters()).is_meta
    assert model.describe()["fingerprint"] == plain.describe()["fingerprint"]
    assert_alike(model, plain)
    assert model.lens(TEXTS[0], "red").to_frame()["rank"].equals(plain.lens(TEXTS[0], "red").to_frame()["rank"])
    Path(folder, "model.safetensors").write_bytes(b"")
    with pytest.raises(mi.LumosError, match="has changed or gone"):
        model.score(TEXTS, "red")


def test_nnsights_dry_run_of_the_remote_path():
    folder = saved()
    assert_alike(mi.load_model(folder, remote="local"), mi.load_model(folder))
    with pytest.raises(mi.LumosError, match="Unknown value of remote"):
        mi.load_model(folder, remote="Local")


def test_a_remote_model_needs_no_weights_here_and_no_lumos_mi_there(monkeypatch):
    """The dry run shares our process and weights. This host has its own, and returns only what is saved."""
    from nnsight import TransformersModel
    from nnsight.intervention.backends.remote import RemoteBackend
    from nnsight.schema.request import RequestModel

    folder = saved("pythia")
    host = TransformersModel(folder, task="text-generation", dispatch=True)

    def serve(self, request, tracer):
        blob = self._serialize(tracer)
        with monkeypatch.context() as hidden:
            for name in [name for name in sys.modules if name.startswith(("lumos_mi", "jaxtyping"))]:
                hidden.setitem(sys.modules, name, None)
            restored = RequestModel.deserialize(blob, host._remoteable_persistent_objects(), compress=self.compress)
            restored.execute(restored.info.code)
        return {
            name: value for name, value in restored.info.frame.f_locals.items() if name in ("found", "result", "logits")
        }

    monkeypatch.setattr(RemoteBackend, "request", serve)
    monkeypatch.setattr(TransformersModel, "to_model_key", lambda _: "tiny")
    model = mi.load_model(folder, remote=True)
    assert_alike(model, mi.load_model(folder))
    assert all(weight.is_meta for weight in model.hf.parameters())


def starved(most, error):
    """A model whose second block runs out of memory on more than `most` tokens."""
    model = tiny_model(dtype=torch.float64)
    block = blocks_of(model.hf)[1]
    forward = block.forward

    def limited(states, *rest, **more):
        if states.shape[:-1].numel() > most:
            raise error
        return forward(states, *rest, **more)

    block.forward = limited
    return model


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_running_out_of_memory_shrinks_the_batch(error, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: None)
    texts, plain = [f"{n} {text}" for n in range(8) for text in TEXTS], tiny_model(dtype=torch.float64)

    def sampled(model):
        rows, sampler = model.encoder.encode(texts), Sampler([np.random.default_rng(n) for n in range(len(texts))], 1)
        return generate(model.engine, rows, 3, lambda *_: False, choose=sampler)

    def patched(model):
        return mi.patch(model, **PAIR, site="z").values

    for work in (lambda model: model.activations(texts), sampled, patched):
        with pytest.warns(mi.LumosWarning, match="batches are now smaller"):
            np.testing.assert_allclose(work(starved(40, error)), work(plain), atol=1e-6)
    with pytest.warns(mi.LumosWarning), pytest.raises(mi.LumosError, match="even for one text"):
        starved(2, error).activations(texts)
    with pytest.raises(RuntimeError, match="another fault"):
        starved(2, RuntimeError("another fault")).activations(texts)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = {"gated": (403, "GatedRepo"), "real": (404, "RevisionNotFound")}.get(
            self.path.split("/")[2], (404, "RepoNotFound")
        )
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("EleutherAI/pythia-161m", "no such model. Did you mean 'EleutherAI/pythia-160m'"),
        ("someone/gated", "it is gated"),
        ("someone/real", "no such revision"),
        ("someone/offline", "hub could not be reached"),
    ],
)
def test_each_way_of_not_loading_has_its_own_message(name, message, monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = "http://{}:{}".format(*(silent.getsockname() if "offline" in name else server.server_address))
        monkeypatch.setattr(hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(
            hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("time.sleep", lambda _: None)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with pytest.raises(mi.LumosError, match=message) as caught:
            mi.load_model(name, revision="step5")
        server.shutdown()
    assert "\n" not in str(caught.value)


def test_a_models_own_code_is_never_run_and_other_families_are_named():
    folder = Path(saved())
    (folder / "own.py").write_text("open('ran', 'w')")
    config = json.loads((folder / "config.json").read_text())
    for changes, message in (
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own, which is never run"),
        ({"model_type": "bloom"}, "bloom.*transformer_lens"),
    ):
        (folder / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(mi.LumosError, match=message):
            mi.load_model(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize("family", ["olmo2", "pythia"])
def test_an_offloaded_readout_in_half_precision_keeps_its_digits(family, monkeypatch):
    folder, real, states = saved(family), tf.AutoModelForCausalLM.from_pretrained, torch.randn(5, 32)
    expected, whole = mi.load_model(folder).logits(states), mi.load_model(folder, dtype="bfloat16")
    monkeypatch.setattr(
        tf.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: real(*a, **k, max_memory={"cpu": 70_000})
    )
    model = mi.load_model(folder, dtype="bfloat16", device="auto", stream=False)
    assert model.hf.get_output_embeddings().weight.is_meta
    torch.testing.assert_close(model.logits(states), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(model.score(TEXTS, "red"), whole.score(TEXTS, "red"), atol=1e-3, rtol=0)

    # accelerate keeps offloaded blocks rounded, so the errors compare only where the files are rounded too.
    whole.hf.save_pretrained("rounded")
    whole.tokenizer.save_pretrained("rounded")
    errors = []
    for device in ("auto", "cpu"):
        (model := mi.load_model("rounded", dtype="bfloat16", device=device, stream=False)).score(TEXTS, "red")
        errors.append(model.rounding_error().mean)
        monkeypatch.setattr(tf.AutoModelForCausalLM, "from_pretrained", real)
    assert errors[0] == pytest.approx(errors[1], rel=0.01) and errors[0] > 0
