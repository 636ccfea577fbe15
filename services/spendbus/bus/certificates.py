"""A private certificate authority, and the one certificate that the servers share."""

import ipaddress
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from spendbus.errors import SettingsError

_AUTHORITY_LASTS = timedelta(days=3650)
_SERVER_LASTS = timedelta(days=825)
_RENEW_WITHIN = timedelta(days=90)
_HOST = re.compile(r"(\*\.)?[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_PEM = serialization.Encoding.PEM


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def checked_host(host: str) -> str:
    return str(_alternative_name(host).value)


def authority(key: bytes) -> bytes:
    name = _name("spendbus authority")
    draft = _draft(name, _load(key), _AUTHORITY_LASTS, is_authority=True).issuer_name(name)
    return draft.sign(_load(key), hashes.SHA256()).public_bytes(_PEM)


def server(key: bytes, hosts: Iterable[str], ca: bytes, ca_key: bytes) -> bytes:
    signer = _load(ca_key)
    # On a route each server is also a client, and this certificate is what lets it join the cluster.
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    draft = (
        _draft(_name("spendbus bus"), _load(key), _SERVER_LASTS, is_authority=False)
        .issuer_name(x509.load_pem_x509_certificate(ca).subject)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_alternative_name, sorted(hosts))), critical=False)
        .add_extension(uses, critical=False)
    )
    return draft.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def hosts_of(certificate: bytes) -> set[str]:
    extensions = x509.load_pem_x509_certificate(certificate).extensions
    return {str(name.value) for name in extensions.get_extension_for_class(x509.SubjectAlternativeName).value}


def still_good(certificate: bytes, key: bytes, ca: bytes) -> bool:
    """Whether it is for this key, from this authority, and far from its end."""
    found, issuer = map(x509.load_pem_x509_certificate, (certificate, ca))
    signer = found.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value.key_identifier
    return (
        found.public_key() == _load(key).public_key()
        and signer == issuer.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value.digest
        and found.not_valid_after_utc > datetime.now(UTC) + _RENEW_WITHIN
    )


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, lasts: timedelta, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))  # Clocks differ.
        .not_valid_after(now + lasts)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not _HOST.fullmatch(host.lower()):
            raise SettingsError(f"--host takes a host name or an IP address with no port, not {host!r}") from None
        return x509.DNSName(host.lower())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _load(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("a key is not an elliptic-curve key")
    return key
