import urllib.request
import warnings

import pytest


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """A layout that is not recognised must fail its test, not start a real download."""
    urlopen = urllib.request.urlopen

    def guarded(url, **options):
        assert url.startswith("http://127.0.0.1:"), f"tried to download {url}"
        return urlopen(url, **options)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(urllib.request, "urlopen", guarded)


@pytest.fixture(autouse=True)
def _samples_are_expected():
    warnings.filterwarnings("ignore", ".*not the full data set")  # pytest undoes it after the test
