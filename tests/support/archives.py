"""Tar files and e-mails made in memory."""

import io
import tarfile
from email.message import EmailMessage


def make_tar(files, compression="gz"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def make_email(files):
    message = EmailMessage()
    message["Subject"] = "Voicemail"
    message.set_content("You have a new message.")
    for name, content in files.items():
        message.add_attachment(content, "application", "octet-stream", filename=name)
    if files:
        message.set_boundary("boundary")
    return message.as_bytes()
