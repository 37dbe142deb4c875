"""Lets a test that is not async give commands and read the log."""

from controlplane import Client
from controlplane.client.admin import AdminClient


class OperatorClient(Client):
    """Also has the methods of `AdminClient`, waited for."""

    def __getattr__(self, name):
        method = getattr(AdminClient(self._twin._store), name)
        return lambda *args, **kwargs: self._thread.wait(lambda: method(*args, **kwargs))
