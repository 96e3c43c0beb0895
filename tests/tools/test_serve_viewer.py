"""The printed link, in the real Neuroglancer client and headless Chromium. Run it with `scripts/test --viewer`."""

import importlib.resources
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from chunkfs.tools.serve.policy import NEUROGLANCER
from support.serving import serving
from support.webknossos import write_dataset, write_layer

pytestmark = pytest.mark.skipif("CHUNKFS_TEST_VIEWER" not in os.environ, reason="opt-in: scripts/test --viewer")

ZOOM = 4  # pixels for each voxel
FLAGS = [
    "--headless",
    "--enable-unsafe-swiftshader",  # WebGL without a graphics card
    "--use-angle=swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Neuroglancer's pages, from another origin than the data. This build starts only under /v/NAME."""
    folder = tmp_path_factory.mktemp("pages")
    (folder / "v").mkdir()
    (folder / "v/test").symlink_to(importlib.resources.files("neuroglancer") / "static/client")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/v/test"
        server.shutdown()


@pytest.fixture
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser") or ""
    driver = shutil.which("chromedriver")
    assert options.binary_location, "chromium is not on PATH"
    assert driver, "chromedriver is not on PATH"
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_window_size(900, 800)
        yield browser


def wait_until_drawn(browser):
    from selenium.webdriver.support.wait import WebDriverWait

    WebDriverWait(browser, 60).until(lambda _: browser.execute_script("return window.viewer?.isReady()"))
    browser.execute_script("viewer.display.draw()")


def plane(browser, centre, file):
    """The colours of the 64 by 64 voxels around a position, x first."""
    browser.execute_script(
        """
        viewer.state.restoreState({
            layout: "xy", position: arguments[0], crossSectionScale: arguments[1],
            showAxisLines: false, showScaleBar: false, showDefaultAnnotations: false,
        });
        viewer.layerManager.getLayerByName("color").layer.opacity.value = 1;
        viewer.display.draw();
        """,
        centre,
        1 / ZOOM,
    )
    wait_until_drawn(browser)
    browser.find_element("css selector", ".neuroglancer-rendered-data-panel").screenshot(str(file))
    pixels = np.asarray(Image.open(file).convert("RGB")).swapaxes(0, 1).astype(int)
    steps = (np.arange(-32, 32) * ZOOM) + ZOOM // 2
    return pixels[np.ix_(pixels.shape[0] // 2 + steps, pixels.shape[1] // 2 + steps)]


@pytest.mark.parametrize("flags", [[], ["--origin", "zero"], ["--dialect", "n5-viewer", "--origin", "zero"]], ids=str)
def test_neuroglancer_draws_a_wkw_dataset_voxel_for_voxel(tmp_path, client, browser, flags):
    x, y, z = np.indices((64, 64, 16))
    gray = (3 * x + 100 * (y // 8) + 9 * z).astype("uint8")
    cell = np.full((20, 10, 16), 7, "uint32")
    source = tmp_path / "dataset"
    write_dataset(
        source,
        write_layer(source, "color", gray, offset=(100, 50, 6), mags=[(1, 1, 1), (2, 2, 1)], block=32),
        write_layer(source, "cells", cell, offset=(110, 90, 6), members={"category": "segmentation"}, block=32),
    )
    with serving(source, *flags) as served:
        browser.get(served.link.replace(NEUROGLANCER, client))
        wait_until_drawn(browser)
        browser.save_screenshot(tmp_path / "opened.png")
        opened_at = browser.execute_script("return Array.from(viewer.position.value)")
        drawn = plane(browser, [132, 82, 6 + 5.5], tmp_path / "plane.png")

    np.testing.assert_allclose(opened_at, [132, 82, 14], atol=1)
    is_labelled = np.zeros((64, 64), bool)
    is_labelled[10:30, 40:50] = True
    np.testing.assert_array_equal(np.ptp(drawn, axis=2) > 10, is_labelled)
    np.testing.assert_allclose(drawn[~is_labelled][:, 0], gray[:, :, 5][~is_labelled], atol=1)
