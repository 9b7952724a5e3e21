import json

import pytest
import zstandard

from unstall.dialects.classify import classify
from unstall.dialects.rewrite import key_headers, with_model

CHAT = "/v1/chat/completions"
VERTEX = "/v1/projects/p/locations/l/publishers/"
BODY = b'{"model":"old","messages":[]}'


def rewritten(path, body, model="new", headers=None):
    headers = headers or {}
    return with_model(classify("POST", path, headers, body), path, headers, body, model)


@pytest.mark.parametrize(
    ("path", "old", "model", "new"),
    [
        (CHAT, "old", "vendor/new", "vendor/new"),
        ("/v1/messages?beta=true", "old", "new", "new"),
        ("/v1internal:streamGenerateContent?alt=sse", "old", "new", "new"),
        ("/v1beta/models/old:streamGenerateContent?alt=sse", None, "new", None),
        ("/v1beta/models/old%3AgenerateContent", "models/old", "new", "models/new"),
        ("/openai/deployments/old/chat/completions?api-version=1", "old", "new", "new"),
        (VERTEX + "anthropic/models/old@1:streamRawPredict", None, "new@2", None),
        (VERTEX + "mistralai/models/old@1:rawPredict", "old", "new@2", "new"),
        ("/model/old-v1%3A0/converse-stream", None, "arn:aws:bedrock:profile/new:0", None),
    ],
)
def test_the_request_asks_the_other_model(path, old, model, new):
    body = json.dumps({"messages": []} | ({"model": old} if old else {})).encode()
    new_path, headers, new_body = rewritten(path, body, model)
    assert classify("POST", new_path, headers, new_body).model == model
    assert new_path.partition("?")[2] == path.partition("?")[2]
    assert json.loads(new_body).get("model") == new


def test_all_else_in_a_compressed_body_stays_as_it_was():
    body = '{"model":"old","seed":1e400,"messages":[{"model":"old","content":"é"}],"n":1.0}'.encode()
    headers = {"content-encoding": "zstd", "content-length": "9", "x-other": "1"}
    _, new_headers, new_body = rewritten(CHAT, zstandard.compress(body), headers=headers)
    assert new_body == body.replace(b"old", b"new", 1)
    assert new_headers == {"content-length": str(len(new_body)), "x-other": "1"}


def test_half_a_surrogate_pair_survives():
    body = {"model": "old", "messages": ["\ud83d"]}
    assert json.loads(rewritten(CHAT, json.dumps(body).encode())[2]) == body | {"model": "new"}


@pytest.mark.parametrize(
    ("path", "headers", "body"),
    [
        ("/model/old/converse", {"authorization": "AWS4-HMAC-SHA256 Credential=dummy"}, b"{}"),
        ("/v1/other", {}, BODY),
        (CHAT, {}, b'{"messages":[]}'),
        ("/model/old/converse", {}, b"{broken"),
    ],
)
def test_some_requests_cannot_be_rewritten(path, headers, body):
    assert rewritten(path, body, headers=headers) is None


@pytest.mark.parametrize(
    ("path", "client_header", "key", "expected"),
    [
        (CHAT, "authorization", "k", {"authorization": "Bearer k"}),
        (CHAT, "api-key", "k", {"api-key": "k"}),
        ("/api/chat", "accept", "k", {"authorization": "Bearer k"}),
        ("/v1/messages", "x-api-key", "k", {"x-api-key": "k"}),
        ("/v1/messages", "authorization", "k", {"authorization": "Bearer k"}),
        ("/v1/messages", "authorization", "sk-ant-api-dummy", {"x-api-key": "sk-ant-api-dummy"}),
        ("/v1beta/models/g:generateContent?key=old", "accept", "k", {"x-goog-api-key": "k"}),
    ],
)
def test_a_key_goes_in_the_header_that_the_dialect_uses(path, client_header, key, expected):
    assert key_headers(classify("POST", path, {}, BODY), {client_header: "old"}, key) == expected
