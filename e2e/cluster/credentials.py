"""Keys and certificates for a throwaway cluster. Its components share one administrator."""

import base64
import datetime
import ipaddress
import json
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

_CA_NAME = x509.Name.from_rfc4514_string("CN=modelfleet-local-ca")
_API_NAMES = ("localhost", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local")


def write_credentials(directory: Path, api_addresses: Sequence[str]) -> None:
    """Write ca.crt, a .crt and a .key for `api` and `admin`, and accounts.key, which signs tokens."""
    directory.mkdir(parents=True, exist_ok=True)
    ca_key = ec.generate_private_key(ec.SECP256R1())

    def issue(
        name: str, subject: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
    ) -> None:
        now = datetime.datetime.now(datetime.UTC)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(subject))
            .issuer_name(_CA_NAME)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(hours=1))
            .not_valid_after(now + datetime.timedelta(days=365))
            .add_extension(x509.BasicConstraints(ca=key is ca_key, path_length=None), critical=True)
            # Python 3.13 and later refuse a chain without key identifiers.
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
            )
            .add_extension(extension, critical=key is ca_key)
            .sign(ca_key, hashes.SHA256())
        )
        (directory / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))

    signs_certificates = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    names: list[x509.GeneralName] = [x509.DNSName(name) for name in _API_NAMES]
    names += [x509.IPAddress(ipaddress.ip_address(address)) for address in api_addresses]
    is_client = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])

    issue("ca", _CA_NAME.rfc4514_string(), ca_key, signs_certificates)
    issue("api", "CN=api", _new_key(directory / "api.key"), x509.SubjectAlternativeName(names))
    issue("admin", "CN=admin,O=system:masters", _new_key(directory / "admin.key"), is_client)
    _new_key(directory / "accounts.key")


def write_kubeconfig(path: Path, credentials: Path, server: str) -> None:
    def embedded(name: str) -> str:
        return base64.b64encode((credentials / name).read_bytes()).decode()

    user = {"client-certificate-data": embedded("admin.crt"), "client-key-data": embedded("admin.key")}
    cluster = {"server": server, "certificate-authority-data": embedded("ca.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "modelfleet",
        "contexts": [{"name": "modelfleet", "context": {"cluster": "modelfleet", "user": "admin"}}],
        "clusters": [{"name": "modelfleet", "cluster": cluster}],
        "users": [{"name": "admin", "user": user}],
    }
    _write_secret(path, json.dumps(config, indent=2).encode())


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    encoded = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    _write_secret(path, encoded)
    return key


def _write_secret(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(content)
