"""Routing and retries, against stand-in servers on loopback. test/real_vllm has the real engine."""

import contextlib
import itertools
import json
import random
import select
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import row, stack
from runs import wait_until
from vision_models import picture, tiny_vlm

from torchrl_llm import ImageRef, LLMEnv, VLLMPolicy, VLLMServers
from torchrl_llm.data.rows import write_object

ROUTE = "/v1/completions"


def choice(tokens, log_prob=-1.0):
    tops = [{f"token_id:{token}": log_prob} for token in tokens]
    return {"choices": [{"token_ids": tokens, "logprobs": {"top_logprobs": tops}}]}


class Handler(BaseHTTPRequestHandler):
    """A server with the completions route alone. `server.chunks(handler, body)` gives a stream's chunks."""

    def do_GET(self):
        served = [{"id": "served", "max_model_len": 99}]
        self.answer(200, {"data": served, "weight_version": self.server.label})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/inference/v1/generate":
            return self.answer(403, {})
        if self.path == ROUTE and not body.get("stream"):
            return self.answer(400 if body["logprobs"] > 20 else 200, choice([3], server.certain))
        server.seen.append((self.path, body))
        server.label = body.get("new_version", server.label)
        if self.path != ROUTE:
            return self.answer(500 if self.path == server.failing else 200, {})
        if (status := server.status()) != 200:
            return self.answer(status, {})
        self.send_response(200)
        self.end_headers()
        for chunk in server.chunks(self, body):
            with contextlib.suppress(ConnectionError):
                self.wfile.write(f"data: {chunk if chunk == '[DONE]' else json.dumps(chunk)}\n\n".encode())

    def wait_for_the_client_to_leave(self):
        assert select.select([self.connection], [], [], 30)[0]
        self.server.left += 1

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.setattr("torchrl_llm.modules.policies.vllm.client._FIRST_PAUSE", 0.01)
    started = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in started:
        vars(server).update(seen=[], status=lambda: 200, label="default", certain=0.0, failing=None, left=0)
        server.chunks = lambda handler, body: [choice([3]), choice([4]), "[DONE]"]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield started
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture
def connect(servers, model, tokenizer):
    policies = []

    def make(timeout=20, **options):
        urls = [f"http://127.0.0.1:{server.server_port}/v1" for server in servers]
        engine = VLLMServers(urls, retries=2, timeout=20)
        policies.append(VLLMPolicy(model, tokenizer, max_new_tokens=2, stop=["#"], engine=engine, **options))
        engine._client = replace(engine._client, timeout=timeout)
        return policies[-1]

    yield make
    for policy in policies:
        policy.close()


@pytest.fixture
def policy(connect):
    return connect()


def bodies_seen(server):
    return [body for route, body in server.seen if route == ROUTE]


def test_rows_with_images_need_a_policy_with_the_processor(policy, servers):
    rows = LLMEnv([{"prompt": "x", "image": ImageRef.of(picture(0))}], tiny_vlm()[1]).reset()
    policy.model = tiny_vlm()[0]
    with pytest.raises(ValueError, match=r"a row has images, but vLLM takes none: .* without a processor"):
        policy(rows)
    assert not any(map(bodies_seen, servers))


def test_requests_go_out_at_once_and_all_turns_of_a_group_reach_one_server(policy, servers):
    barrier = threading.Barrier(4, timeout=10)
    for server in servers:
        server.status = lambda: 200 + 0 * barrier.wait()
    policy(stack(row([3 + group], group_id=group) for group in (0, 1, 0, 1)))
    policy(stack(row([3 + group, 9 + sample], group_id=group) for group in (1, 0) for sample in range(2)))
    assert [[body["prompt"][0] for body in bodies_seen(server)] for server in servers] == [[3] * 4, [4] * 4]


def test_every_server_is_paused_for_each_sync_and_goes_on_even_if_that_fails(policy, servers):
    policy.update_weights()
    routes = ["/pause?mode=keep&clear_cache=false", "/collective_rpc", "/update_weight_version", "/resume"]
    for server in servers:
        assert [route for route, _ in server.seen] == routes * 2
    servers[1].failing = "/collective_rpc"
    with pytest.raises(RuntimeError, match="It must be able to read"):
        policy.update_weights()
    assert (policy.version, [server.seen[-1][0] for server in servers]) == (1, ["/resume"] * 2)


def test_a_server_that_another_policy_has_taken_is_not_written_to(connect):
    first, second = connect(), connect()
    with pytest.raises(RuntimeError, match="another run or worker has replaced them"):
        first.update_weights()
    second.update_weights()


def test_a_busy_server_is_asked_again_with_the_seed_of_the_requests_stream(connect, servers):
    statuses = iter([503, 429, 200])
    servers[0].status = lambda: next(statuses)
    assert connect(seed=7)(row([5]))["tokens", "response"].tolist() == [3, 4]
    assert [body["seed"] for body in bodies_seen(servers[0])] == [random.Random("7/1").getrandbits(62)] * 3


@pytest.mark.parametrize(
    ("status", "tries", "message"), [(503, 3, "in each of 3 tries; the last: HTTP 503"), (400, 1, "refused")]
)
def test_retries_are_bounded_and_a_refusal_gets_none(policy, servers, status, tries, message):
    servers[0].status = lambda: status
    with pytest.raises(RuntimeError, match=f"{servers[0].server_port} .*{message}"):
        policy(row([5]))
    assert len(bodies_seen(servers[0])) == tries


def test_nothing_of_a_stream_that_broke_off_stays_in_the_response(policy, servers):
    failed = {"error": {"code": 500, "message": "the engine died"}}
    streams = iter([[choice([8])], [choice([9]), failed, "[DONE]"], [choice([3, 4]), "[DONE]"]])
    servers[0].chunks = lambda handler, body: next(streams)
    assert policy(row([5]))["tokens", "response"].tolist() == [3, 4]
    assert [body["prompt"] for body in bodies_seen(servers[0])] == [[5]] * 3
    streams, servers[0].label = iter([[], [choice([3, 4]), "[DONE]"]]), "default"
    with pytest.raises(RuntimeError, match="no longer has our weights: it was restarted"):
        policy(row([5]))


def test_a_response_is_cut_and_aborted_at_our_stop_and_one_that_ends_early_is_refused(
    policy, servers, tokenizer
):
    def until_aborted(handler, body):
        yield choice(tokenizer.encode("#!"))
        abort = ("/abort_requests", {"request_ids": [f"cmpl-{body['request_id']}-0"]})
        wait_until(lambda: abort in servers[0].seen)
        yield from [{"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 1}}}, "[DONE]"]

    servers[0].chunks = until_aborted
    with policy.session() as session:
        assert (policy(row([5, 6, 7], group_id=0))["text", "response"], session.usage.prefilled) == ("#", 2)
    servers[0].chunks = lambda handler, body: [choice([3]), "[DONE]"]
    with pytest.raises(RuntimeError, match="aborted"):
        policy(row([5], group_id=0))
    servers[0].chunks = lambda handler, body: [choice([3, 4], -9999.0), "[DONE]"]
    with pytest.raises(FloatingPointError, match="not finite"):
        policy(row([5], group_id=0))


def test_only_a_server_that_sends_no_token_at_all_times_out(connect, servers):
    policy, turn = connect(timeout=1), threading.Lock()

    def one_at_a_time(handler, body):
        with turn:
            time.sleep(0.1)
            yield from [choice([3, 4]), "[DONE]"]

    def silent(handler, body):
        handler.wait_for_the_client_to_leave()
        return []

    servers[0].chunks = one_at_a_time
    policy(stack([row([5]) for _ in range(15)]))
    assert len(bodies_seen(servers[0])) == 15
    servers[0].chunks, policy.engine._client = silent, replace(policy.engine._client, timeout=0.1)
    with pytest.raises(RuntimeError, match=r"in each of 3 tries; the last: no answer within 0\.1 s"):
        policy(row([5]))


def test_a_request_without_a_token_is_sent_again_after_an_update_and_a_cancelled_one_is_closed(
    policy, servers
):
    tries = itertools.count()

    def second_answers(handler, body):
        if next(tries) == 1:
            return [choice([3, 4]), "[DONE]"]
        handler.wait_for_the_client_to_leave()
        return []

    servers[0].chunks = second_answers
    with policy.session() as session:
        future = session.submit(row([5]))
        wait_until(lambda: len(bodies_seen(servers[0])) == 1)
        policy.update_weights()
        assert future.result()["policy_versions", "response"].tolist() == [1, 1]
        future = session.submit(row([5]))
        wait_until(lambda: len(bodies_seen(servers[0])) == 3)
        future.cancel()
        wait_until(lambda: servers[0].left == 2)
    first, second, _ = bodies_seen(servers[0])
    assert (first["seed"] == second["seed"], first["cache_salt"] == second["cache_salt"]) == (True, False)


def test_a_server_that_cannot_report_the_distribution_is_refused_at_the_start(connect, servers):
    connect(top_k=4).variant(temperature=1, top_k=50, for_training=False)
    with pytest.raises(ValueError, match=r"top_k=5 needs a max_logprobs of at least 21.*--max-logprobs"):
        connect(top_k=5)
    servers[1].certain = -0.3
    with pytest.raises(ValueError, match="--logprobs-mode processed_logprobs"):
        connect().variant(temperature=0.7)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"servers": ["localhost:8000"]}, "URLs such as"),
        ({"servers": ["http://127.0.0.1:1"], "max_model_len": 9}, "no effect"),
        ({"servers": 2, "gpus": ["0"]}, "one entry for each"),
        ({"hf_overrides": "head_dtype"}, "must be a mapping"),
        ({"logprobs_mode": "raw_logprobs"}, "exact log-probs"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        VLLMServers(**arguments)


def test_a_start_timeout_for_running_servers_brings_a_warning():
    with pytest.warns(UserWarning, match="start_timeout has no effect"):
        VLLMServers(["http://127.0.0.1:1"], start_timeout=5).close()


def test_a_row_has_its_own_limit_and_stop_strings(policy, servers, tokenizer):
    def text_and_limit(**keys):
        write_object(one := row([5], group_id=0), "stop", keys.pop("stop", ()))
        policy(one.update(keys))
        return one["text", "response"], one["finish_reason"], bodies_seen(servers[0])[-1]["max_tokens"]

    servers[0].chunks = lambda handler, body: [choice(tokenizer.encode("xy")[: body["max_tokens"]]), "[DONE]"]
    assert text_and_limit(max_new_tokens=1) == ("x", "length", 1)
    assert text_and_limit(stop=("x",)) == ("x", "stop_string", 2)
    assert text_and_limit(max_new_tokens=9) == text_and_limit(max_new_tokens=0) == ("xy", "length", 2)
