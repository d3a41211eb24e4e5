"""What `teletensor api` refuses, and whom."""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
from endpoint import BERT, COMMAND, KEY, LLAMA, Api

PAGE = "https://app.example"
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
EMBED = "/v1/embeddings"
VALID = {
    CHAT: {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    TEXT: {"model": "tiny", "prompt": "Hi", "max_tokens": 1},
    EMBED: {"model": str(BERT), "input": "Hi"},
}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{"}}


@pytest.fixture(scope="module")
def api(environment):
    flags = ["--embedding-model", BERT, "--allow-origin", f"{PAGE}:443/", "--log-level", "debug"]
    with Api(LLAMA, *flags) as api:
        yield api


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def one_message(role="user", **fields):
    return {"messages": [{"role": role, **fields}]}


def raw_connection(api):
    address = urlsplit(api.url)
    return socket.create_connection((address.hostname, address.port), timeout=120)


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": "Hi"}, "messages"),
        (CHAT, one_message("robot", content="Hi"), "messages[0].role"),
        (CHAT, one_message(), "messages[0].content"),
        (CHAT, one_message(content=[IMAGE]), "messages[0].content[0].type"),
        (CHAT, one_message(content="Hi", audio={"id": "1"}), "messages[0].audio"),
        # The model's template refuses this role.
        (CHAT, one_message("system", content="Hi"), "messages"),
        (
            CHAT,
            one_message("assistant", tool_calls=[BAD_CALL]),
            "messages[0].tool_calls[0].function.arguments",
        ),
        (CHAT, {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 100}, "max_tokens"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "strict": True}}]},
            "tools[0].function.strict",
        ),
        (CHAT, {"tools": [TOOL]}, "tools"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"seed": 0.5}, "seed"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"258": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [5, 258]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
        (TEXT, {"echo": True}, "echo"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (EMBED, {"model": "tiny"}, "model"),
        (EMBED, {"input": ["Hi", ""]}, "input[1]"),
        (EMBED, {"dimensions": 8}, "dimensions"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_a_field_that_is_wrong_or_not_supported_is_named(api, path, change, param):
    error = error_of(api.http.post(path, json=VALID[path] | change), 400)
    assert error["param"] == param and error["message"].startswith(f"{param}: ")


def test_fields_that_change_nothing_are_taken(api):
    harmless = {"user": "ada", "response_format": {"type": "text"}, "tools": [], "audio": None}
    assert api.http.post(CHAT, json=VALID[CHAT] | harmless).status_code == 200


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (CHAT, one_message(content="a" * 128)),
        (TEXT, {"prompt": [5] * 128, "stream": True}),
        (TEXT, {"prompt": "é " * 1_000_000}),
        (EMBED, {"input": "sky " * 40}),
    ],
)
def test_a_prompt_past_the_context_is_refused(api, path, change):
    error = error_of(api.http.post(path, json=VALID[path] | change), 400)
    assert error["code"] == "context_length_exceeded"


def test_an_answer_ends_with_the_context(api):
    answer = api.complete([5] * 120, max_tokens=1000, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (128, "length")


def test_a_malformed_request_gets_an_error_in_openais_form(api):
    for body in [b"", b'{"messages": [', b"[]", b'{"a": "\xff"}', b'{"a":' + b"[" * 100_000]:
        assert error_of(api.http.post(CHAT, content=body), 400)["code"] == "invalid_json"
    assert error_of(api.http.get("/v1/responses"), 404)["code"] == "unknown_url"
    assert error_of(api.http.post(CHAT, json={"model": "gpt-4"}), 404)["code"] == "model_not_found"
    wrong_method = api.http.get(CHAT)
    assert error_of(wrong_method, 405) and wrong_method.headers["Allow"] == "POST"


def test_an_oversized_request_is_refused_without_waiting_for_it(api):
    for body in [b" " * (9 << 20), iter([b" " * (1 << 20)] * 9)]:
        assert "8 MiB" in error_of(api.http.post(CHAT, content=body), 413)["message"]
    with raw_connection(api) as connection:
        head = f"Host: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {1 << 40}\r\n\r\n"
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_every_path_but_healthz_needs_the_key(api):
    for header in ["", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}"]:
        headers = {"Authorization": header}
        for path in ["/v1/models", "/metrics", "/nowhere"]:
            assert error_of(api.http.get(path, headers=headers), 401)["code"] == "invalid_api_key"
        assert error_of(api.http.post(CHAT, json=VALID[CHAT], headers=headers), 401)
        assert api.http.get("/healthz", headers=headers).text == "ok\n"


def test_only_pages_of_an_allowed_origin_get_in(api):
    asking = {"Authorization": "", "Access-Control-Request-Headers": "authorization"}
    for origin in ["https://other.example", "null", f"{PAGE}.other.example"]:
        for method in ["OPTIONS", "GET"]:
            response = api.http.request(method, "/v1/models", headers={"Origin": origin})
            assert error_of(response, 403) and "Access-Control-Allow-Origin" not in response.headers
    preflight = api.http.options(CHAT, headers={"Origin": PAGE, **asking})
    assert preflight.status_code == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    response = api.http.get("/v1/models", headers={"Origin": PAGE})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert error_of(api.http.get("/v1/models", headers={"Origin": PAGE, **asking}), 401)


def test_silent_connections_make_room_for_a_client(api):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(raw_connection(api)) for _ in range(600)]
        with api.connect() as client:
            assert client.models.list().data
        silent[0].settimeout(10)
        assert silent[0].recv(1) == b""


def test_a_key_that_it_makes_is_private_outlasts_the_run_and_is_never_logged(environment):
    with Api(LLAMA, "--log-level", "debug", key=None) as api:
        api.chat("a secret prompt", max_tokens=1)
        api.http.post(f"{CHAT}?key={api.key}", json=one_message("a secret role"))
        api.process.terminate()
        assert api.process.wait() == 0
        log = api.log()
    assert "took a request" in log and "refused a request" in log
    assert "secret" not in log and api.key not in log
    assert Path(os.environ["TELETENSOR_HOME"], "api-key").stat().st_mode & 0o077 == 0
    with Api(LLAMA, key=None) as again:
        assert again.key == api.key


def test_a_client_trusts_the_self_signed_certificate_by_its_file(environment):
    with Api(LLAMA, "--tls") as api:
        path = Path(os.environ["TELETENSOR_HOME"], "tls.crt")
        assert str(path) in api.process.stdout.readline()
        assert "PRIVATE" not in path.read_text()
        with pytest.raises(openai.APIConnectionError):
            api.client.models.list()
        trust = ssl.create_default_context(cafile=path)
        trust.check_hostname = False
        with api.connect(verify=trust) as client:
            assert client.chat.completions.create(**VALID[CHAT]).choices
        in_the_clear = api.http.get(api.url.replace("https", "http"), headers={"Authorization": ""})
        assert "speaks TLS" in in_the_clear.text


@pytest.mark.parametrize(("flags", "scheme"), [([], "https"), (["--no-tls"], "http")])
def test_beyond_loopback_it_speaks_tls_unless_told_not_to(environment, flags, scheme):
    # In a network of its own, a port on every interface is open to nobody.
    own_network = ["unshare", "--map-root-user", "--net"]
    can_unshare = shutil.which("unshare") and subprocess.call([*own_network, "true"]) == 0
    if not can_unshare and not os.environ.get("REQUIRE_TOOLS"):
        pytest.skip("this user cannot make a network namespace")
    command = [*own_network, *COMMAND, "api", LLAMA, "--device", "cpu", "--listen", "0.0.0.0:0"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.readline()
        process.kill()
    assert printed.startswith(f"OPENAI_BASE_URL={scheme}://127.0.0.1:")


def test_what_cannot_be_served_ends_the_command_with_one_line(api, tmp_path):
    for flags, cause in [
        ([tmp_path, "--listen", "127.0.0.1:0"], "config.json"),
        ([LLAMA, "--listen", urlsplit(api.url).netloc], "cannot listen"),
        ([LLAMA, "--allow-origin", "*"], "is no origin"),
    ]:
        command = [*COMMAND, "api", "--device", "cpu", *flags]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (ended.returncode, ended.stdout) == (1, "")
        [line] = ended.stderr.splitlines()
        assert line.startswith("error: ") and cause in line
