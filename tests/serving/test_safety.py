"""Who may call the server, and that one request never harms another."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import bd3lm
from bd3lm.samplers.engine import Engine
from tests.helpers import finish, make_model
from tests.serving.running import byte_model, running


@pytest.fixture
def held(monkeypatch):
    """While this is set, each step of an engine passes without work."""
    flag, step = threading.Event(), Engine.step

    def waiting_step(engine, *args):
        if not flag.is_set():
            return step(engine, *args)
        time.sleep(0.002)
        return []

    monkeypatch.setattr(Engine, "step", waiting_step)
    flag.set()
    return flag


def test_other_origins_and_rebound_names_are_refused():
    with running(byte_model()) as server:
        body = {"prompt": "a", "max_tokens": 1}
        for headers in (
            {"Origin": "http://example.org"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Host": "example.org", "Origin": "http://example.org"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            for method in ("POST", "OPTIONS"):
                response = server.call(method, "/v1/completions", json=body, headers=headers)
                assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
        assert (
            server.call("POST", "/v1/completions", json=body, headers={"Origin": server.url}).status_code
            == 200
        )
        assert server.metric('bd3lm_responses_total{status="403"}') == 10


def test_a_key_guards_all_but_the_page_and_health(monkeypatch):
    monkeypatch.setenv("BD3LM_API_KEY", "secret")
    with running(byte_model(), key="secret") as server:
        paths = "/", "/health", "/metrics", "/v1/models"
        assert [server.call("GET", path).status_code for path in paths] == [200, 200, 401, 401]
        assert server.client.completions.create(model="toy", prompt="a").choices
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secreT").completions.create(model="toy", prompt="a")


def test_the_command_refuses_another_host_without_a_key_and_a_port_in_use(refused, monkeypatch):
    monkeypatch.setenv("BD3LM_API_KEY", " ")
    assert "Set BD3LM_API_KEY" in refused("mode=serve", "checkpoint=none", "serve.host=0.0.0.0")
    byte_model().save("toy")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refused(
            "mode=serve", "checkpoint=toy", f"serve.port={taken.getsockname()[1]}"
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_503_until_a_client_hangs_up(held, stream):
    with running(byte_model(), {"batch_size": 1}, max_queue=1) as server:
        body = json.dumps({"prompt": "a", "n": 2, "max_tokens": 100, "stream": stream})
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            server.wait_for("bd3lm_waiting_choices", 2)
            full = server.complete()
            assert (full.status_code, full.headers["retry-after"]) == (503, "1")
        server.wait_for("bd3lm_waiting_choices", 0)
        held.clear()
        assert server.complete(n=3).status_code == 400
        assert server.complete(n=2, max_tokens=3).status_code == 200
        assert server.metric("bd3lm_completion_tokens_total") == 6


def test_a_request_that_fails_in_the_batch_leaves_the_others_their_text(held):
    """The tokenizer has only letters, so the grammar finds no token for its second character."""
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "a"}}}
    with (
        running(make_model(length=64), {"reveal": "ordered", "var_length": False}) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        options = [{"seed": 1}, {"response_format": schema}, {"response_format": schema, "stream": True}]
        replies = [pool.submit(server.complete, **each) for each in options]
        server.wait_for("bd3lm_waiting_choices", 3)
        held.clear()
        good, bad, streamed = (reply.result() for reply in replies)
        assert bad.status_code == 400 and "allows no token" in bad.text and '"error"' in streamed.text
        assert good.json()["choices"] == server.complete(seed=1).json()["choices"]


def test_the_server_outlives_a_failing_model(monkeypatch):
    with running(model := byte_model()) as server:
        wanted = server.complete(seed=1).json()["choices"]
        with model.backbone.register_forward_hook(lambda *_: 1 / 0):
            assert server.complete().status_code == 500
        monkeypatch.setattr(Engine, "_build_denoiser", lambda _: 1 / 0)
        assert server.complete(reveal="confidence").status_code == 500
        assert server.complete(seed=1).json()["choices"] == wanted


def test_an_engine_drops_the_request_whose_processor_leaves_no_token():
    engine, params = bd3lm.Engine(make_model()), bd3lm.SamplingParams(seed=1, max_new_tokens=6)
    good, bad = (
        engine.add_request("a", params),
        engine.add_request("a", params, lambda ids, x: x - float("inf")),
    )
    with pytest.raises(bd3lm.UserError, match="left no token") as failure:
        engine.step()
    samples, again = finish(engine), engine.add_request("a", params)
    assert failure.value.request_id == bad and samples.keys() == {good}
    assert samples[good].token_ids == finish(engine)[again].token_ids
