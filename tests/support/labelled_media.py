"""Files with provenance labels, signed with a temporary certificate."""

import io
import json
import struct
from datetime import UTC, datetime, timedelta
from functools import cache

import c2pa
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

SOURCE_TYPES = "http://cv.iptc.org/newscodes/digitalsourcetype/"
AIGC_TAG = json.dumps({"Label": "1", "ContentProducer": "某公司", "ProduceID": "7"}, ensure_ascii=False)


@cache
def _create_credentials():
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    authority_key = ec.generate_private_key(ec.SECP256R1())
    key_usage = x509.KeyUsage(True, *[False] * 8)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string("CN=Signer,O=Test Signer"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=Authority,O=Test Authority"))
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.BasicConstraints(False, None), True)
        .add_extension(key_usage, True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.EMAIL_PROTECTION]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
        .sign(authority_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private


def sign_with_c2pa(content, format, source_type="trainedAlgorithmicMedia", agent="Voice Works", remote_url=None):
    """`content` with a C2PA manifest; or, given `remote_url`, with only a pointer to one."""
    action = {"action": "c2pa.created", "digitalSourceType": SOURCE_TYPES + source_type, "softwareAgent": agent}
    manifest = {"assertions": [{"label": "c2pa.actions", "data": {"actions": [action]}}]}
    return sign_manifest(content, format, manifest, remote_url)


def sign_manifest(content, format, manifest, remote_url=None):
    info = c2pa.C2paSignerInfo(b"es256", *_create_credentials(), None)
    output = io.BytesIO()
    with c2pa.Signer.from_info(info) as signer, c2pa.Builder(manifest) as builder:
        if remote_url:
            builder.set_remote_url(remote_url)
            builder.set_no_embed()
        builder.sign(signer, format, io.BytesIO(content), output)
    return output.getvalue()


def append_riff_chunk(wav, name, content):
    chunk = name + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)
    return b"RIFF" + struct.pack("<I", len(wav) + len(chunk) - 8) + wav[8:] + chunk
