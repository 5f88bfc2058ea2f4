"""`--api-keys`: what it reads, what it refuses, and changes while the server runs."""

import pytest
from prometheus_client import REGISTRY

from kvbaton.config import watched_file
from kvbaton.errors import RequestError, StartupError
from kvbaton.tokenizer.api.auth import Access
from kvbaton.tokenizer.protocol.tenant import EVERYONE, Tenant
from tests.tokenizer.scripted import serving, settings_with, until

FILE = """\
# Who may call.
x-usual: &usual
  tokens_per_minute: 1e6
  weight: 2
tenants:
  no:
    <<: *usual
    keys: [0123, " sk-1 "]
    weight: 0.5
    max_concurrency:
  2027:
    keys: sk-2  # one
    highest_priority: -1
    tokens_per_minute: 2_000
  suspended:
  unset: {keys: NULL}
"""


def access(tmp_path, data, **settings):
    (path := tmp_path / "keys.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
    return Access(settings_with(api_keys=str(path), **settings))


@pytest.mark.parametrize(
    "data", [FILE, FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.encode("utf-16"), f"---\n{FILE}\n\n"]
)
def test_a_file_reads_as_people_write_it(tmp_path, data):
    keys = access(tmp_path, data, api_key="old\n")
    assert {key: keys.tenant_of(f"bearer {key}") for key in ("0123", "sk-1", "sk-2", "old")} == {
        "0123": Tenant("no", 0.5, tokens_per_minute=10**6),
        "sk-1": Tenant("no", 0.5, tokens_per_minute=10**6),
        "sk-2": Tenant("2027", tokens_per_minute=2000, highest_priority=-1),
        "old": Tenant("default"),
    }
    for wrong in ("", "Bearer ", "Bearer 123", "Bearer 83", "Bearer NULL", "sk-1", "Bearer sk-é"):
        with pytest.raises(RequestError, match="API key"):
            keys.tenant_of(wrong)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ("", "must have a map called `tenants`"),
        ("SECRET\n", "must have a map called `tenants`"),
        ("tenants: {a: {keys: [SECRET}}", "not valid YAML at line 1"),
        ("tenants: {a: {keys: [*SECRET]}}", "not valid YAML"),
        (b"tenants: \xff", "not valid YAML"),
        ("tenants: {a: SECRET}", "tenant a: Expected `object`"),
        ("tenants: {a: {keys: [SECRET]}, a: {keys: [k]}}", "comes twice"),
        ("tenants: {a: {keys: [SECRET]}, b: {keys: [SECRET]}}", "a and b have the same key"),
        ("tenants: {a: {keys: [SECRETé]}}", "printable ASCII"),
        *(
            (f"tenants: {{a: {{keys: [{null}]}}}}", "empty or null")
            for null in ("''", "~", "null", "NULL", "None")
        ),
        ("tenants:\n  a:\n    keys: k, SECRET", "no space or comma"),
        ("tenants: {a: {keys: [k SECRET]}}", "no space or comma"),
        ("tenants: {a: {keys: [root]}}", "same as --admin-key"),
        ("tenants:\n  a: {keys: [k]}\nb: {keys: [SECRET]}", "indented under `tenants`"),
        ("tenants: {a/SECRET: {keys: [k]}}", "name must be"),
        ("tenants: {a: {keys: [k], token_per_minute: 5}}", "unknown field `token_per_minute`"),
        ("tenants: {a: {keys: [k], max_concurrency: 0}}", ">= 1"),
        ("tenants: {a: {keys: [k], weight: .nan}}", "weight"),
    ],
)
def test_a_bad_file_is_refused_and_no_key_is_quoted(tmp_path, data, problem):
    with pytest.raises(StartupError, match=problem) as caught:
        access(tmp_path, data, admin_key="root")
    assert "--api-keys" in str(caught.value) and "SECRET" not in str(caught.value)


def test_a_file_without_tenants_lets_nobody_in(tmp_path):
    with pytest.raises(RequestError):
        access(tmp_path, "tenants: {}").tenant_of("")


def test_no_salt_or_id_reaches_another_tenants():
    a, b, default = Tenant("a"), Tenant("b"), Tenant("default")
    texts = ["", "x", "a", a.cache_salt(""), a.cache_salt("x"), default.cache_salt(a.cache_salt(""))]
    for scoped in (Tenant.cache_salt, Tenant.request_key):
        assert len({scoped(each, text) for each in (a, b, default) for text in texts}) == 3 * len(texts)
        assert [scoped(default, text) for text in texts] == [scoped(EVERYONE, text) for text in texts]


async def test_changes_count_at_once_and_end_no_stream_and_a_bad_file_changes_nothing(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(watched_file, "RECHECK_SECONDS", 0)
    (path := tmp_path / "keys").write_text("tenants: {a: {keys: [old]}}")

    async def statuses():
        headers = [{"Authorization": f"Bearer {key}"} for key in ("old", "new")]
        return [(await server.post("/tokenize", {"prompt": "a"}, headers=each))[0] for each in headers]

    async with serving(api_keys=str(path)) as server:
        server.engine.script = [100]
        body = {"prompt": "a", "max_tokens": 2, "stream": True}
        reply = await server.http.post("/v1/completions", json=body, headers={"Authorization": "Bearer old"})
        assert await statuses() == [200, 401]
        path.write_text("tenants: {a: {keys: [new]}}")
        assert await statuses() == [401, 200]
        for spoil in (lambda: path.write_text("tenants: ["), path.unlink):
            spoil()
            assert await statuses() == [401, 200]
            assert REGISTRY.get_sample_value("kvbaton_api_keys_rejected") == 1
        assert caplog.text.count("stays in force") == 2
        path.write_text("tenants: {a: {keys: [new]}}")
        await until(lambda: REGISTRY.get_sample_value("kvbaton_api_keys_rejected") == 0)
        server.engine.streams[0].feed([101])
        assert '"finish_reason":"length"' in await reply.text()
