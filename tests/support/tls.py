"""A certificate for loopback, from an authority that exists only in the test."""

import trustme


def save_certificates(folder):
    """The authority's certificate, the server's, and its key."""
    authority = trustme.CA()
    server = authority.issue_cert("127.0.0.1")
    paths = [folder / name for name in ("authority.pem", "cert.pem", "key.pem")]
    pems = [authority.cert_pem, server.cert_chain_pems[0], server.private_key_pem]
    for path, pem in zip(paths, pems, strict=True):
        pem.write_to_path(path)
    return paths
