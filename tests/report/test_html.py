"""The HTML report, in a real browser. Needs chromium and chromedriver on the PATH."""

import os
import runpy
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

import spotweld

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1400,1000"""
MARKUP = "</template></script><img src=x onerror=\"document.title='ran'\">{{ 7 * 7 }}"
SOURCE = f"""
def layer(x):
    hidden = (x + 1).tanh()  # {MARKUP}
    return hidden.view(2, 16, 16).matrix_exp().softmax(-1)
"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "a&b's.py"
    path.write_text(SOURCE)
    layer = runpy.run_path(str(path))["layer"]
    layer.__name__ = MARKUP
    return spotweld.explain(layer, torch.randn(8, 64))


def show(browser, report, directory):
    report.save(directory / "report.html")
    browser.get((directory / "report.html").as_uri())


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def get_texts(browser, selector):
    return [element.text for element in find(browser, selector)]


def test_the_drawing(browser, report, tmp_path):
    show(browser, report, tmp_path)
    assert [get_texts(step, ".op") for step in find(browser, ".step")] == [
        ["add", "tanh"],
        [],
        ["_softmax"],
    ]
    assert len(find(browser, ".graph > svg path")) == 2 and len(find(browser, ".ops path")) == 1
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_an_op_leads_to_its_line_and_code(browser, report, tmp_path):
    show(browser, report, tmp_path)
    find(browser, ".op")[1].click()
    assert get_texts(browser, "aside .marked button") == ["a&b's.py:3"]
    for summary in find(browser, "aside details:not([open]) summary"):
        summary.click()
    shown = [element.get_property("textContent") for element in find(browser, "aside pre")]
    kernel = report.kernels[0]
    assert shown == [kernel.loops, kernel.llvm, kernel.assembly]


def test_a_line_leads_to_its_steps(browser, report, tmp_path):
    show(browser, report, tmp_path)
    find(browser, ".call")[0].send_keys(Keys.ENTER)
    find(browser, "aside button")[0].click()
    assert [step.is_displayed() for step in find(browser, ".step")] == [False, True, True]


def test_the_users_text_stays_text(browser, report, tmp_path):
    show(browser, report, tmp_path)
    find(browser, ".kernel")[0].click()
    assert get_texts(browser, "h1") == [MARKUP] and MARKUP in get_texts(browser, "aside code")[0]
    assert not find(browser, "img") and browser.title != "ran"


def test_in_a_notebook(browser, report, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8>{report._repr_html_()}", encoding="utf-8")
    browser.get(notebook.as_uri())
    assert not find(browser, "img, .step")
    browser.switch_to.frame(0)
    find(browser, ".kernel")[0].click()
    assert get_texts(browser, "aside h2") == ["Kernel 0: add_tanh"]


def test_the_costliest_steps_come_first(browser, tmp_path):
    report = spotweld.explain(lambda x: x.sin().matrix_exp(), torch.randn(4, 4)).measure(repeats=2)
    report.kernels[0].seconds, report.library_calls[0].seconds = 1, 3
    show(browser, report, tmp_path)
    assert get_texts(browser, "main > :first-child") == ["Costliest steps"]
    assert get_texts(browser, "#costliest td:first-child") == ["75%", "25%"]
    find(browser, "#costliest a")[0].click()
    assert "linalg_matrix_exp" in get_texts(browser, ".step:target")[0]


def test_twelve_transformer_layers(browser, tmp_path):
    layers = [torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu") for _ in range(12)]
    with torch.no_grad():
        report = spotweld.explain(torch.nn.Sequential(*layers), torch.randn(16, 2, 32))
    show(browser, report, tmp_path)
    assert len(find(browser, ".kernel")) == len(report.kernels) >= 24
    assert len(report.html()) < 1_000_000 and len(str(report).splitlines()) < 60
    find(browser, "#filter")[0].send_keys("gelu")
    matches = find(browser, ".step:not([hidden])")
    assert len(matches) == 12
    matches[-1].click()
    assert "normal_cdf" in get_texts(browser, "aside pre")[0] and browser.get_log("browser") == []
