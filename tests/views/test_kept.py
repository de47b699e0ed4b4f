"""A view outlives its kernel: as a saved page, and in a saved notebook."""

import base64
import html
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

import lumos_mi as mi
from tests.support import tiny_hf, tiny_model, tiny_tokenizer, toy_facts
from tests.views.browser import needs_browser, opened
from tests.views.test_explorer import CLEAN, CORRUPT, HOSTILE, check_facts, check_lens, check_pairs

pytestmark = [needs_browser, pytest.mark.slow, pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")]
OTHER, LONG = "Paris is located in", 60_000
RUN_AND_MEASURE = """(view) => {
    const status = view.querySelector(".lumos-status");
    const seen = () => ({ status: status.textContent, top: status.nextSibling.offsetTop - view.offsetTop });
    const idle = seen();
    view.querySelector(".controls button").click();
    return [idle, seen()];
}"""


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab of our own, which serves the scratch folder."""
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG", "DATA")}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--IdentityProvider.token={secrets.token_hex()}",
    ]
    options += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = (
        os.environ | folders | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    )
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], env=environment, stderr=subprocess.DEVNULL
    ) as server:

        def address():
            while not (found := [own for own in (tmp_path / "RUNTIME").glob("jpserver-*.json") if own.stat().st_size]):
                assert server.poll() is None
                time.sleep(0.2)
            about = json.loads(found[0].read_text())
            return f"{about['url']}lab/tree/views.ipynb?token={about['token']}"

        yield address
        server.terminate()


def framed(browser, output, sandbox="allow-scripts"):
    """As VS Code and Colab show an output: in a frame with no origin, no address and no kernel."""
    page = browser.new_page(viewport={"width": 1000, "height": 1200})
    page.on("pageerror", lambda error: pytest.fail(str(error)))
    page.set_content(f'<iframe sandbox="{sandbox}" width=960 height=1150 srcdoc="{html.escape(output)}"></iframe>')
    return page.frame_locator("iframe")


def test_a_stored_output_works_in_a_sandboxed_frame_and_is_a_picture_without_scripts(browser):
    model = tiny_model()
    run = mi.study(model, toy_facts(), pairs=3)
    views = [mi.explore(model, CLEAN, answer="Italy"), run.explore(), run.explore("patching")]
    views += [model.lens([CLEAN, HOSTILE]).explore(), mi.explore(model, CLEAN, CORRUPT)]
    outputs = [view._repr_mimebundle_() for view in views]
    assert all(base64.b64decode(own["image/png"]).startswith(b"\x89PNG") for own in outputs)
    assert max(len(json.dumps(own)) for own in outputs) < 120_000
    frame = framed(browser, "".join(own["text/html"] for own in outputs))
    prompt, facts, patches, lens, _ = (frame.locator(".lumos").nth(index) for index in range(5))
    check_lens(prompt, model, CLEAN, " Italy")
    check_facts(facts, run)
    check_pairs(patches, run)
    expect(lens.get_by_role("cell", name=HOSTILE)).to_be_visible()
    expect(frame.locator("img")).to_have_count(0)
    still = framed(browser, outputs[0]["text/html"], sandbox="")
    expect(still.get_by_role("img", name="Inside")).to_be_visible()
    assert still.locator("img").evaluate("(own) => own.naturalWidth") > 500


def run_menu(page, menu, command):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(f".lm-Menu [data-command='{command}']").click()


def check_changed(view, reply):
    expect(view.locator(".input")).to_have_text(OTHER)
    expect(view.get_by_text("with 0.1 switched off")).to_be_visible()
    expect(view.get_by_text("and the foil Peru")).to_be_visible()
    assert view.locator(".reply").text_content() == reply
    expect(view.get_by_role("tab", name="Attention")).to_have_attribute("aria-selected", "true")
    expect(view.locator(".detail h3")).to_have_text("Head 0.1")


def change(page, prompt, model):
    """Type a prompt and switch a head off. Gives the reply that must follow."""
    field, status = prompt.locator("textarea"), prompt.locator(".lumos-status")
    for text, problem in (("", "The prompt is empty"), ("a " * 500, "tokens")):
        field.fill(text)
        prompt.get_by_role("button", name="Run").click()
        expect(status).to_contain_text(problem, timeout=LONG)
        expect(status).to_contain_text("The results below are from before")
    field.fill("")
    field.press_sequentially(OTHER)
    prompt.get_by_role("button", name="Run").click()
    expect(prompt.locator(".input")).to_have_text(OTHER, timeout=LONG)
    check_lens(prompt, model, OTHER, " Italy")
    prompt.get_by_role("tab", name="Attention").click()
    expect(prompt.get_by_text("over ·Peru")).to_be_visible()
    field.fill("half typed")
    prompt.get_by_label("head 0.1").click()
    prompt.get_by_role("button", name="Switch this head off").press("Enter")
    expect(prompt.get_by_role("button", name="Switch this head on")).to_be_focused(timeout=LONG)
    expect(field).to_have_value("half typed")
    with model.edit(mi.Edit.zero(layer=0, head=1)):
        (without,) = model.generate(OTHER, 12)
    assert without != model.generate(OTHER, 12)[0]
    return without


def test_a_changed_view_and_its_notebook_are_saved_and_reopened(browser, lab):
    tiny_hf("olmo2").save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    model = mi.load_model("tiny")
    run = mi.study(model, toy_facts(), "out", pairs=3)
    code = [f"import lumos_mi as mi\nview = mi.explore('tiny', {CLEAN!r}, answer='Italy', foil='Peru')", "view"]
    code += ["facts = mi.load_run('out').explore()\nfacts", "mi.load_run('out').explore('patching').widget()"]
    code.append("view.save('view.html'), facts.save('facts.html'), print('saved', len(view.data['off']))")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, code))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "views.ipynb")
    page = browser.new_page(viewport={"width": 1500, "height": 4000})
    page.set_default_timeout(2 * LONG)
    page.goto(lab())
    page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
    run_menu(page, "Run", "runmenu:run-all")
    page.get_by_text("saved 0").wait_for()
    expect(page.locator("[data-live]")).to_have_count(3, timeout=LONG)
    prompt, facts, patches = page.locator("[data-live]").all()
    expect(page.locator("[data-kept]:visible")).to_have_count(0)
    check_lens(prompt, model, CLEAN, " Italy")
    check_facts(facts, run)
    check_pairs(patches, run)
    reply, listing = change(page, prompt, model), facts.get_by_role("status").text_content()
    subject = facts.locator(".story h3").text_content()
    if folder := os.environ.get("LUMOS_MI_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/jupyterlab.png")

    page.locator(".jp-CodeCell .cm-content").last.click()
    page.keyboard.press("Control+Enter")
    page.get_by_text("saved 1").wait_for()
    page.keyboard.press("Control+s")
    page.get_by_text("Saving completed").wait_for()
    run_menu(page, "Kernel", "kernelmenu:shutdown")
    page.get_by_text("No Kernel |").wait_for()
    idle, running = prompt.evaluate(RUN_AND_MEASURE)
    assert running == {"status": "Running the model…", "top": idle["top"]} and idle["status"] == ""
    expect(prompt.locator(".lumos-status")).to_contain_text("run the cell again", timeout=LONG)
    page.close()

    def check_both(prompt, facts):
        check_changed(prompt, reply)
        expect(facts.get_by_role("status")).to_have_text(listing)
        expect(facts.locator(".story h3")).to_have_text(subject)

    with opened(browser, Path("view.html"), "saved") as one, opened(browser, Path("facts.html"), "saved") as other:
        check_both(one, other)
    outputs = [nbformat.read("views.ipynb", 4).cells[index].outputs for index in (1, 2)]
    assert not any("widget" in kind for own in outputs for output in own for kind in output["data"])
    stored = [own[0].data["text/html"] for own in outputs]
    assert all(BeautifulSoup(own, "html.parser").img["src"].startswith("data:image/png") for own in stored)
    check_both(*(framed(browser, own).locator(".lumos") for own in stored))
    page = browser.new_page(viewport={"width": 1500, "height": 4000})
    page.goto(lab())
    expect(page.locator("[data-kept] .reply")).to_be_visible(timeout=LONG)
    check_both(*(page.locator("[data-kept]").nth(index) for index in range(2)))
    page.close()
