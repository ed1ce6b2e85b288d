"""The endpoints through OpenAI's own client, against the sampler."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

import bd3lm
from tests.helpers import DRAFTERS, lines, start
from tests.serving.running import Running, byte_model, running
from tests.test_harness import QUESTIONS, TASKS

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def served():
    with running(model := byte_model(chat=True), {"batch_size": 8}) as server:
        yield server, model


def sampled(model, prompts, **settings):
    return bd3lm.BD3LMSampler(var_length=True, entropy_threshold=0, **settings).generate(
        model, prompts=prompts
    )


def answer(client, is_chat, stream, **options):
    """Return each choice's text and finish reason, and the usage."""
    create = client.chat.completions.create if is_chat else client.completions.create
    options |= {"model": "toy"} | ({"messages": ASKED} if is_chat else {"prompt": "ab"})
    if not stream:
        reply = type(reply := create(**options)).model_validate(reply.to_dict())
        return [
            [each.message.content if is_chat else each.text, each.finish_reason] for each in reply.choices
        ], reply.usage
    *chunks, last = create(**options, stream=True, stream_options={"include_usage": True})
    choices = [["", None] for _ in range(options.get("n", 1))]
    for (choice,) in (chunk.choices for chunk in chunks):
        own = choices[choice.index]
        assert own[1] is None and (not is_chat or own[0] or choice.delta.role in ("assistant", None))
        own[:] = own[0] + (choice.delta.content if is_chat else choice.text), choice.finish_reason
    assert len({chunk.id for chunk in (*chunks, last)}) == 1 and not last.choices
    return choices, last.usage


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_chat", [False, True])
def test_each_endpoint_gives_the_samplers_text(served, is_chat, stream):
    server, model = served
    ids = model.tokenizer.encode("ab")
    settings = {"seed": 5, "temperature": 0.9, "stop": ["cd", "e f", "hh", "{"]}
    wanted = sampled(
        model, [ASKED if is_chat else ids], num_samples=8, max_new_tokens=30, p_nucleus=0.95, **settings
    )
    choices, usage = answer(server.client, is_chat, stream, n=8, max_tokens=30, top_p=0.95, **settings)
    assert choices == [[each.text, "length" if each.stop_reason == "length" else "stop"] for each in wanted]
    assert {reason for _, reason in choices} == {"length", "stop"}
    assert usage.completion_tokens == sum(len(each.token_ids) for each in wanted)
    assert usage.prompt_tokens == usage.total_tokens - usage.completion_tokens == (41 if is_chat else 3)


def test_models_health_metrics_and_the_forms_of_a_prompt(served):
    server, model = served
    client, before = server.client, server.metric("bd3lm_completion_tokens_total")
    assert [each.id for each in client.models.list()] == [client.models.retrieve("toy").id] == ["toy"]
    assert server.call("GET", "/health").status_code == 200
    options, ids = {"model": "toy", "seed": -3}, [256, *model.tokenizer.encode("ab")]
    forms = "ab", ["ab", "c"], ids, [ids]
    replies = [client.completions.create(prompt=form, **options) for form in forms]
    assert len({reply.choices[0].text for reply in replies}) == 1 and replies[0].usage.completion_tokens == 16
    assert server.metric("bd3lm_completion_tokens_total") == before + 5 * 16
    assert (
        client.completions.create(prompt="ab", echo=True, **options).choices[0].text
        == "ab" + replies[0].choices[0].text
    )
    whole = client.chat.completions.create(messages=ASKED, **options)
    assert whole.usage.total_tokens == 128
    with client.chat.completions.stream(messages=ASKED, **options) as stream:
        (done,) = (event for event in stream if event.type == "content.done")
        assert done.content == whole.choices[0].message.content
    turns = [
        *ASKED,
        whole.choices[0].message.model_copy(update={"content": "b"}),
        {"role": "user", "content": [{"type": "text", "text": "c"}]},
    ]
    assert (
        client.chat.completions.create(
            messages=turns, max_completion_tokens=2, **options
        ).usage.completion_tokens
        == 2
    )


def test_32_concurrent_requests_get_the_text_that_each_gets_alone(served):
    server, _ = served

    def ask(number):
        rule = [{}, {"reveal": "confidence", "confidence_threshold": 0.2}][number % 5 == 0]
        options = {
            "prompt": "abc" * (number % 7),
            "seed": number,
            "max_tokens": 5 + number,
            "temperature": number % 3 / 2,
        }
        return server.complete(**options | rule).json()["choices"][0]["text"]

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, range(32)))
    assert together == list(map(ask, range(32))) and len(set(together)) > 28


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_format_is_enforced(served, stream):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    choices, _ = answer(served[0].client, True, stream, n=3, response_format=form, seed=0)
    assert all(isinstance(json.loads(text)["ok"], bool) and reason == "stop" for text, reason in choices)
    choices, _ = answer(served[0].client, True, stream, n=8, response_format={"type": "json_object"}, seed=0)
    ended = [json.loads(text) for text, reason in choices if reason == "stop"]
    assert ended and all(isinstance(each, dict) for each in ended)


def test_a_template_is_filled_in_and_its_frames_end_as_its_text(served):
    server, model = served
    body = {"prompt": "", "template": "a<gap:3>b<gap:2>", "seed": 1, "stream": True, "watch": True}
    events = [
        json.loads(line[6:])
        for line in server.complete(**body).text.splitlines()
        if line.startswith("data: {")
    ]
    pieces, masks = {}, []
    for frame in (event["bd3lm"]["pieces"] for event in events if "pieces" in event.get("bd3lm", {})):
        pieces |= frame
        masks.append(list(pieces.values()).count(None))
    (wanted,) = sampled(model, [""], template=body["template"], seed=1)
    assert "".join(pieces[str(n)] for n in range(7)) == wanted.text and masks == [4, 3, 2, 1, 0]
    assert (events[-1]["bd3lm"]["tokens"], events[-1]["bd3lm"]["passes"]) == (5, wanted.nfe)


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"model": "gpt-4"}, 404, "model"),
        *(
            ({name: value}, 400, name)
            for name, value in {
                "logprobs": 0,
                "presence_penalty": 0.5,
                "logit_bias": {"1": 2},
                "best_of": 2,
                "suffix": "x",
                "min_p": 0.1,
                "tools": [{}],
                "n": 17,
                "max_tokens": 1025,
                "temperature": 3,
                "stop": list("abcde"),
                "seed": "x",
                "reveal": "ar",
                "confidence_threshold": 0.5,
            }.items()
        ),
        ({"prompt": "a" * 127}, 400, "prompt"),
        ({"prompt": "a" * 100, "max_tokens": 28}, 400, "prompt"),
        ({"template": "<gap:127>"}, 400, "prompt"),
        ({"prompt": ["a"] * 9, "n": 2}, 400, "n"),
        ({"template": "<gap:999999999>"}, 400, "template"),
        ({"prompt": [999]}, 400, None),
        ({"prompt": [257]}, 400, None),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": "a.json"}}},
            400,
            "response_format",
        ),
        ({"response_format": {"type": "json_object"}, "reveal": "confidence"}, 400, None),
        ({"prompt": "a" * 10**6}, 413, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused_in_openais_form(served, body, status, param):
    response = served[0].complete(**body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert error.keys() == {"message", "type", "param", "code"}


def test_an_answer_ends_with_the_last_block_that_fits():
    with running(byte_model(grid="prompt"), {"var_length": False}, max_prompt_tokens=122) as server:
        assert server.complete(prompt="a" * 121).json()["usage"]["completion_tokens"] == 4
        assert "room for 4, not 5" in server.complete(prompt="a" * 121, max_tokens=5).text
        assert "at most 122" in server.complete(prompt="a" * 122).text


def test_errors_name_the_requests_own_fields(served):
    server, _ = served
    assert "stop: List should have at most 4" in server.complete(stop=list("abcde")).text
    assert (
        "sampling"
        not in server.complete(template="no gap").text
        + server.complete(response_format={"type": "json_object"}, reveal="confidence").text
    )
    image = {"role": "user", "content": [{"type": "image_url"}]}
    with pytest.raises(openai.BadRequestError, match=r"messages\.0\.content\.0\.type"):
        server.client.chat.completions.create(model="toy", messages=[image])


def test_neutral_values_pass_and_broken_bodies_do_not(served):
    server, _ = served
    assert (
        server.complete(
            logprobs=None, frequency_penalty=0.0, logit_bias={}, user="x", stop=[], top_p=0
        ).status_code
        == 200
    )
    for raw in (
        b"",
        b"[1]",
        b"\xff",
        b"[" * 5000,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
    ):
        assert server.call("POST", "/v1/completions", content=raw).status_code == 400
    assert server.call("POST", "/v1/completions", content=iter([b" " * 10**5] * 11)).status_code == 413
    assert server.call("GET", "/docs").json()["error"]["message"] == "Not Found."
    with pytest.raises(openai.BadRequestError, match="tool_calls"):
        server.client.chat.completions.create(
            model="toy", messages=[{"role": "assistant", "content": "", "tool_calls": [{}]}]
        )


def test_the_harness_gets_the_same_answers_through_the_server(served):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import bd3lm.harness

    served[1].save("toy")
    Path("tasks").mkdir()
    Path("q.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "q.jsonl"}, "cache_dir": "hf"},
    }
    Path("tasks/until.yaml").write_text(
        json.dumps({"task": "until", "test_split": "test"} | source | TASKS["until"])
    )

    def answers(kind, arguments):
        manager = TaskManager(include_path=str(Path("tasks").absolute()), include_defaults=False)
        results = lm_eval.simple_evaluate(
            kind, arguments, ["until"], task_manager=manager, apply_chat_template=True, bootstrap_iters=0
        )
        return [sample["resps"] for sample in results["samples"]["until"]]

    with running(bd3lm.load("toy"), {"reveal": "confidence"}) as server:
        remote = answers("local-chat-completions", f"model=toy,base_url={server.url}/v1/chat/completions")
    assert (
        remote == answers("bd3lm", "checkpoint=toy,sampling=confidence,device=cpu") and len(str(remote)) > 35
    )


def test_the_command_serves_a_drafter_as_it_samples_and_ends_on_a_signal(run):
    model = (
        f"checkpoint={DRAFTERS / 'qwen3' / 'drafter'}",
        f"model.name_or_path={DRAFTERS / 'qwen3' / 'target'}",
    )
    run(
        "sample",
        "mode=sample",
        *model,
        "model.chat=false",
        "sampling.prompt=ab",
        "sampling.max_new_tokens=20",
        "sampling.num_samples=2",
    )
    with start("mode=serve", *model, "serve.port=0", "hydra.run.dir=served") as process:
        try:
            with open(process._stdout, closefd=False) as output:
                url = next(
                    found[0] for line in output if (found := re.search(r"http://127\.0\.0\.1:\d+", line))
                )
            server = Running(url, None, "none")
            reply = server.client.completions.create(model="drafter", prompt="ab", max_tokens=20, n=2, seed=1)
            assert [each.text for each in reply.choices] == [
                line["text"] for line in lines("sample/samples.jsonl")
            ]
            assert server.metric("bd3lm_passes_total") == sum(
                line["nfe"] for line in lines("sample/samples.jsonl")
            )
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()
    assert process.returncode == 0 and json.loads(Path("served/run.json").read_text())["status"] == "finished"
