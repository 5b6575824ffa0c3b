"""Regenerate docs/web-page.png: the web page after the default detector has checked the example."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

SCREENSHOT = Path(__file__).parents[1] / "docs" / "web-page.png"


def main() -> None:
    command = [Path(sys.executable).with_name("real-or-clone"), "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            [url] = [word for word in server.stdout.readline().split() if word.startswith("http")]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 820, "height": 600})
                page.goto(url)
                page.get_by_role("button", name="Try an example").click()
                page.wait_for_function("() => document.querySelector('audio')?.readyState === 4", timeout=300_000)
                page.mouse.move(0, 0)
                page.wait_for_timeout(1000)  # The player's controls fade in.
                image = Image.open(io.BytesIO(page.screenshot(full_page=True)))
        finally:
            server.terminate()
    image.quantize(128, Image.Quantize.FASTOCTREE).save(SCREENSHOT, optimize=True)


if __name__ == "__main__":
    main()
