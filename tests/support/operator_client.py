"""Lets a test that is not async give commands and read the log."""

from controlplane import Client


class OperatorClient(Client):
    """Also has the other methods of `AsyncClient`, waited for."""

    def __getattr__(self, name):
        method = getattr(self._twin, name)
        return lambda *args, **kwargs: self._thread.wait(lambda: method(*args, **kwargs))
