"""A private certificate authority, for servers that tests start with TLS."""

from pathlib import Path

import trustme


class Authority:
    def __init__(self, folder):
        self._folder, self._authority = Path(folder), trustme.CA()
        self.file = self._folder / "authority.pem"
        self._authority.cert_pem.write_to_path(self.file)

    def issue(self, name="127.0.0.1"):
        """A file with the key and the certificate of a server of that name."""
        path = self._folder / f"{name}.pem"
        self._authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(path)
        path.chmod(0o600)
        return path
