"""Short secrets are recognized by their name, or by their position in a URL."""

import pytest

from rpgrad.fingerprint.redaction import find_secrets


@pytest.mark.parametrize(
    "arguments",
    [
        {"openai_key": "hunter2"},
        {"token_github": "hunter2"},
        {"url": "nats://hunter2@queue.example"},
        {"url": "https://weather.example/data?city=Oslo&appid=hunter2"},
    ],
)
def test_short_secret_is_found(arguments):
    assert find_secrets(arguments) == {"hunter2"}


def test_ordinary_arguments_are_not_secrets():
    assert not find_secrets({"sort_key": "price", "github_repository": "shop", "url": "postgresql://ann@db.example"})
