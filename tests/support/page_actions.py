"""User actions and assertions on the web page."""

from playwright.sync_api import expect


def choose_files(page, files, button_name="Choose files"):
    """Choose `files`, which maps names to contents."""
    with page.expect_file_chooser() as chooser:
        get_button(page, button_name).click()
    chooser.value.set_files([{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()])


def drop_paths(page, *paths):
    """Dispatch a native drag and drop, which is the only way to drop a directory."""
    session = page.context.new_cdp_session(page)
    drag_data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 50, "y": 30, "data": drag_data})


def get_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def download_file(page, name):
    with page.expect_download() as download:
        get_button(page, name).click()
    return download.value.path().read_bytes()


def expect_open(page, name, headline):
    expect(page.locator("[open] .name")).to_have_text(name)
    expect(page.get_by_role("heading", level=2)).to_have_text(headline)
    expect(page.get_by_role("heading", level=2)).to_be_in_viewport(ratio=1)
