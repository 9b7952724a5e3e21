import gzip
import json

import pytest
import zstandard
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from unstall.dialects.classify import classify, classify_turn, is_responses_socket, turn_of

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages?beta=true"
GEMINI = "/v1beta/models/g:streamGenerateContent"
VERTEX = "/v1/projects/p/locations/l/publishers/"
CONVERSE, INVOKE = "/model/m/converse-stream", "/model/m/invoke-with-response-stream"
BODY = {"model": "m", "messages": [], "stream": True}


def post(path, body, headers=None):
    return classify("POST", path, headers or {}, json.dumps(body).encode())


def adding(tool):
    return {"messages": [{"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]}


@pytest.mark.parametrize(
    ("path", "body", "dialect", "streaming", "model"),
    [
        (CHAT, BODY, "openai-chat", True, "m"),
        (CHAT + "/", {**BODY, "stream": False}, "openai-chat", False, "m"),
        ("/openai/deployments/d/chat/completions?api-version=1", {"messages": []}, "openai-chat", False, "d"),
        ("/backend-api/codex/responses", {"model": "m", "input": "a", "stream": True}, "openai-responses", True, "m"),
        (MESSAGES, BODY, "anthropic-messages", True, "m"),
        (VERTEX + "anthropic/models/c@1:streamRawPredict", BODY, "anthropic-messages", True, "c@1"),
        (VERTEX + "anthropic/models/c:rawPredict", {"messages": []}, "anthropic-messages", False, "c"),
        (GEMINI + "?key=k&alt=sse", {}, "gemini-sse", True, "g"),
        (VERTEX + "google/models/g:streamGenerateContent", {}, "gemini-json-array", True, "g"),
        ("/v1beta/models/g:generateContent", {}, "gemini", False, "g"),
        ("/v1internal:streamGenerateContent?alt=sse", {"model": "g", "request": {}}, "gemini-sse", True, "g"),
        ("/model/a.b-v1%3A0/converse-stream", {}, "bedrock-converse", True, "a.b-v1:0"),
        ("/model/arn%3Aaws%2Fx/converse", {}, "bedrock-converse", False, "arn:aws/x"),
        (INVOKE, {"prompt": "a"}, "bedrock-invoke", True, "m"),
        ("/model/m/invoke", {"inputText": "a"}, "bedrock-invoke", False, "m"),
        ("/model/cohere.command-r/invoke", {"message": "a"}, "bedrock-invoke", False, "cohere.command-r"),
        ("/v1/completions", {"model": "m", "prompt": "a", "stream": True}, "openai-completions", True, "m"),
        (VERTEX + "mistralai/models/l@1:streamRawPredict", BODY, "openai-chat", True, "l@1"),
        (VERTEX + "mistralai/models/c:rawPredict", {"prompt": "a"}, "openai-completions", False, "c"),
        ("/v2/chat", BODY, "cohere-chat", True, "m"),
        ("/api/chat", {"model": "m", "messages": []}, "ollama-ndjson", True, "m"),
        ("/api/generate", {"model": "m", "prompt": "a", "stream": False}, "ollama", False, "m"),
    ],
)
def test_a_generation_is_known_by_its_path_and_body(path, body, dialect, streaming, model):
    call = post(path, body)
    assert (call.dialect.name, call.streaming, call.model) == (dialect, streaming, model)
    assert (call.generates, call.replayable, call.has_tools, call.flex, call.mcp) == (True, True, False, False, False)


@pytest.mark.parametrize(
    "path",
    [
        "/v1/embeddings",
        "/v1/messages/count_tokens?beta=true",
        "/v1/responses/input_tokens",
        "/v1beta/models/g:countTokens",
        "/v1internal:countTokens",
        "/v1beta/models/g:batchEmbedContents",
        VERTEX + "anthropic/models/count-tokens:rawPredict",
        "/model/m/count-tokens",
        "/model/amazon.titan-embed-text/invoke",
        "/api/embed",
    ],
)
def test_counts_and_embeddings_are_safe_and_generate_nothing(path):
    call = post(path, BODY)
    assert (call.replayable, call.generates, call.streaming) == (True, False, False)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/threads/t/messages", {"role": "user", "content": "a"}),
        ("/v1/threads/t/runs", {"model": "m", "stream": True}),
        ("/v1/responses/r/cancel", {}),
        ("/v1/messages/batches", BODY),
        ("/v1/oauth/token", {"grant_type": "refresh_token"}),
        ("/v1beta/interactions", BODY),
        ("/async-invoke", BODY),
        ("/model/invoice/invoke", {"action": "send"}),
        ("/surveys/1/responses", {"input": "yes"}),
        ("/sms/messages", {"messages": ["hi"]}),
        ("/api/chat", {"messages": []}),
        ("/api/messages", BODY),
        ("/tasks/completions", {"prompt": "a"}),
        ("/upload?next=/v1/chat/completions", BODY),
    ],
)
def test_other_calls_stay_generic_and_are_never_replayed(path, body):
    call = post(path, body)
    assert (call.dialect.reader, call.replayable) == (None, False)


def test_only_a_post_has_a_dialect():
    assert classify("GET", GEMINI, {}, b"{}").dialect.name == "generic"


@pytest.mark.parametrize(
    ("path", "fields", "replayable"),
    [
        (CHAT, {"tools": [{"type": "function"}, {"type": "custom"}], "store": True}, True),
        (CHAT, {"tools": [{"type": "function"}, {"type": "novel"}]}, False),
        (CHAT, {"tools": "odd"}, False),
        (CHAT, {"tools": [{"type": 1}]}, False),
        (RESPONSES, {"previous_response_id": "r", "conversation": None, "background": False, "tools": None}, True),
        (RESPONSES, {"tools": [{"type": "web_search_preview_2025_03_11"}, {"type": "file_search"}]}, True),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "local"}}, {"type": "apply_patch"}]}, True),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [{"type": "function"}]}]}, True),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, False),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, False),
        (RESPONSES, {"tools": [{"type": "mcp"}]}, False),
        (RESPONSES, {"tools": [{"type": "code_interpreter"}]}, False),
        (RESPONSES, {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}, False),
        (RESPONSES, {"conversation": "c"}, False),
        (RESPONSES, {"background": True}, False),
        (RESPONSES, {"prompt": {"id": "p"}}, False),
        (MESSAGES, {"tools": [{"name": "ls"}, {"type": "bash_20250124"}, {"type": "web_search_20250305"}]}, True),
        (MESSAGES, {"tools": [{"type": "tool_search_tool_bm25_20251119"}], "mcp_servers": []}, True),
        (MESSAGES, {"tools": [{"type": "code_execution_20250825"}]}, False),
        (MESSAGES, {"mcp_servers": [{"url": "u"}]}, False),
        (MESSAGES, adding({"type": "tool_definition", "definition": {"type": "code_execution_20250825"}}), False),
        (MESSAGES, adding({"type": "mcp_toolset_reference"}), False),
        (MESSAGES, adding({"type": "tool_definition", "definition": {"name": "ls"}}), True),
        (MESSAGES, adding({"type": "tool_reference", "name": "ls"}), True),
        (MESSAGES, {"messages": [{"content": "tool_addition"}]}, True),
        (RESPONSES, {"agent_reference": {"name": "a"}}, False),
        (CHAT, {"model": "groq/compound"}, False),
        (CHAT, {"model": "compound-beta-mini"}, False),
        (CHAT, {"model": "compounder-7b"}, True),
        ("/v1beta/interactions", {"input": "a"}, False),
        (MESSAGES, {"container": "c"}, False),
        (MESSAGES, {"thread": {}}, False),
        (GEMINI, {"tools": [{"functionDeclarations": []}, {"google_search": {}}]}, True),
        (GEMINI, {"tools": [{"functionDeclarations": [], "codeExecution": {}}]}, False),
        (GEMINI, {"request": {"tools": [{"mcpServers": []}]}}, False),
        (GEMINI, {"cachedContent": "c"}, False),
        (CONVERSE, {"toolConfig": {"tools": [{"toolSpec": {}}, {"cachePoint": {}}]}}, True),
        (CONVERSE, {"toolConfig": {"tools": [{"systemTool": {}}]}}, False),
        (CONVERSE, {"additionalModelRequestFields": {"tools": [{"type": "code_execution_1"}]}}, False),
        ("/model/arn%3Aaws%3Abedrock%3Ar%3A1%3Aprompt%2Fp/converse", {}, False),
        (INVOKE, {"tools": [{"type": "code_execution_1"}]}, False),
    ],
)
def test_only_a_call_without_effects_is_replayable(path, fields, replayable):
    call = post(path, BODY | fields)
    assert (call.generates, call.replayable) == (True, replayable)


@pytest.mark.parametrize("path", [CHAT, GEMINI, CONVERSE, "/v1beta/models/g:countTokens"])
@pytest.mark.parametrize("body", [None, b"", b"[]", b'{"messages":[', b'{"messages":' + b"[" * 100_000], ids=range(5))
def test_a_body_that_cannot_be_parsed_is_not_replayable(path, body):
    assert not classify("POST", path, {}, body).replayable


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tools": [{"type": "function"}]}),
        (CHAT, {"functions": [{"name": "ls"}]}),
        (RESPONSES, {"input": [{"tools": [{"type": "function"}]}]}),
        (GEMINI, {"request": {"tools": [{"functionDeclarations": []}]}}),
        (CONVERSE, {"toolConfig": {"tools": [{"toolSpec": {}}]}}),
    ],
)
def test_offered_tools_are_seen(path, fields):
    assert post(path, BODY | fields).has_tools
    assert not post(path, BODY | {"tools": []}).has_tools


@pytest.mark.parametrize(
    ("fields", "unknown"),
    [
        ({"temperature": 1, "safety_settings": [], "novelty": None}, ()),
        ({"chatId": "1", "trigger": "submit-message"}, ("chatId", "trigger")),
        ({"sk-proj-4f9a8b7c6d": 1, "\x1b[2J": 1, "a" * 99: 1}, ("?",)),
    ],
)
def test_unknown_keys_are_named_if_they_are_safe_to_print(fields, unknown):
    assert post("/api/chat", BODY | fields).unknown_keys == unknown


@pytest.mark.parametrize(
    ("path", "fields", "server_tools"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, False),
        (CHAT, {"model": "groq/compound"}, True),
        (RESPONSES, {"tools": [{"type": "function"}, {"type": "web_search"}]}, True),
        (RESPONSES, {"conversation": "c"}, False),
        (MESSAGES, {"mcp_servers": [{}]}, True),
        (GEMINI, {"tools": [{"functionDeclarations": []}]}, False),
        (GEMINI, {"tools": [{"codeExecution": {}}]}, True),
    ],
)
def test_tools_that_the_server_runs_are_seen(path, fields, server_tools):
    assert post(path, BODY | fields).server_tools == server_tools


@pytest.mark.parametrize(
    ("method", "path", "subscription"),
    [
        ("GET", "/v1/sessions/s1/events/stream?beta=true", True),
        ("GET", "/v1/sessions/s1/threads/t1/stream", True),
        ("POST", "/api/pull", True),
        ("POST", "/v1/sessions/s1/events", False),
        ("GET", "/v1/responses/r1?stream=true", False),
        ("POST", "/v1/audio/speech", False),
    ],
)
def test_a_subscription_is_known_by_its_path(method, path, subscription):
    call = classify(method, path, {}, json.dumps(BODY).encode())
    assert call.subscription == subscription
    assert not (call.subscription and call.generates)


def test_messages_at_a_path_with_no_version_need_anthropics_header():
    assert post("/api/messages", BODY, {"anthropic-version": "2023-06-01"}).dialect.name == "anthropic-messages"


def test_flex_and_background_are_seen():
    assert post(RESPONSES, BODY | {"service_tier": "flex"}).flex
    assert post(CONVERSE, {"serviceTier": {"type": "flex"}}).flex
    assert post(GEMINI, {}, {"x-vertex-ai-llm-shared-request-type": "flex"}).flex
    assert not post(RESPONSES, BODY | {"service_tier": "priority"}).flex
    assert post(RESPONSES, BODY | {"background": True}).background


@pytest.mark.parametrize(("encoding", "compress"), [("zstd", zstandard.compress), ("gzip", gzip.compress)])
def test_a_compressed_request_is_read_up_to_the_cap(encoding, compress):
    def dialect(body):
        return classify("POST", RESPONSES, {"content-encoding": encoding}, body).dialect.name

    assert dialect(compress(json.dumps(BODY | {"input": "a" * (5 << 20)}).encode())) == "openai-responses"
    assert dialect(compress(json.dumps(BODY | {"input": "a" * (20 << 20)}).encode())) == "generic"
    assert dialect(b"not compressed") == "generic"


def test_half_a_surrogate_pair_does_not_hide_a_request():
    call = post(MESSAGES, BODY | {"model": "m\ud83d", "messages": [{"content": "\ud83d"}]})
    assert (call.dialect.name, call.replayable, call.model) == ("anthropic-messages", True, "m?")


@pytest.mark.parametrize(
    ("body", "headers", "streaming", "generates", "mcp"),
    [
        ({"model": "m", "stream": True}, {}, True, True, False),
        ({"model": "m"}, {"accept": "application/json, text/event-stream"}, True, True, False),
        ({"model": "m"}, {}, False, False, False),
        ({"stream": True}, {}, True, False, False),
        ({"jsonrpc": "2.0"}, {}, False, False, True),
        ([{"jsonrpc": "2.0"}], {}, False, False, True),
        ({}, {"mcp-session-id": "1"}, False, False, True),
    ],
)
def test_a_generic_call_says_what_it_can(body, headers, streaming, generates, mcp):
    call = post("/messages", body, headers)
    assert (call.dialect.name, call.streaming, call.generates, call.mcp) == ("generic", streaming, generates, mcp)


def test_a_turn_is_never_replayable():
    call, stream_id = classify_turn(b'{"type":"response.create","model":"m","stream_id":"s","tools":[{}]}')
    assert (call.model, stream_id, call.replayable) == ("m", "s", False)
    assert (call.streaming, call.generates, call.has_tools, call.dialect.patient) == (True, True, True, True)


def test_a_prewarm_generates_nothing():
    call, stream_id = classify_turn(b'{"type":"response.create","generate":false}')
    assert (call.generates, stream_id) == (False, None)


@pytest.mark.parametrize("message", [b"", b"[]", b'{"type":"response.cancel"}', b'{"a":{"stream_id":"s"}}'])
def test_other_messages_start_no_turn_and_name_none(message):
    assert (classify_turn(message), turn_of(message)) == (None, None)


def test_a_socket_and_its_turns_are_recognised():
    assert is_responses_socket("/backend-api/codex/responses?x=1")
    assert not is_responses_socket("/v1/realtime?next=/responses")
    assert turn_of(b'{"type":"response.created","stream_id":"s"}') == "s"


KEYS = "model messages input tools type stream n request toolConfig prompt environment service_tier stream_id"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "shell", "namespace", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=10,
)


@seed(1)
@settings(max_examples=150, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES))
def test_no_field_of_any_type_raises(fields):
    for path in (CHAT, RESPONSES, MESSAGES, GEMINI, CONVERSE, "/api/chat", "/v1/embeddings", "/other"):
        assert post(path, BODY | fields).model in (None, "m", "g", "shell", "namespace", "?")
    assert classify_turn(json.dumps(fields | {"type": "response.create"}).encode())


@pytest.mark.parametrize(("body", "generates"), [(b'{"model":"m","prompt":"a cat"}', True), (b'{"model":"m"}', False)])
def test_a_prompt_for_a_model_generates_even_in_no_known_dialect(body, generates):
    assert classify("POST", "/v1/images/generations", {}, body).generates == generates
