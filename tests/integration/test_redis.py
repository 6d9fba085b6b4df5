import re
import signal
import subprocess
import traceback
from pathlib import Path

import numpy as np
import pytest

import kvcache as kv
from kvcache.storage import redis as backend
from tests.integration.servers import Server, cluster, free_port, wait_until
from tests.storage.test_exit import assert_ends_and_stores
from tests.storage.test_newer_version import assert_newer_entries_are_left_alone
from tests.storage.test_parts import (  # noqa: F401
    GEMMA_2_9B,
    small_parts,
    test_entries_in_parts_give_what_whole_ones_do,
    through_the_store,
)
from tests.storage.test_store import (  # noqa: F401 (they run here on the `store` below)
    new,
    once,
    test_a_resent_prompt_and_the_next_turn_are_exact,
    test_a_stored_checkpoint_is_exact_and_a_miss_leaves_one,
    test_identity_and_settings_keep_entries_apart,
    test_stored_rows_have_the_same_bytes,
    test_the_match_goes_on_from_memory_into_the_store,
)
from tests.storage.test_version_1 import FOLDER, IDENTITY, LAYERS, PROMPT, SETTINGS, assert_whole
from tests.support import MIXES, serve, tokens

pytestmark = pytest.mark.integration


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(scope="module", params=["one server", "three nodes"])
def nodes(request):
    with Server() if request.param == "one server" else cluster() as running:
        yield running if isinstance(running, list) else [running]


@pytest.fixture
def store(nodes):
    for node in nodes:
        node.client.flushall()
    return nodes[0].url


def test_keys_are_hashes_and_spread_over_every_node(store, nodes):
    once(store, tokens(900), identity={"salt": "{tenant}"})
    for node in nodes:
        assert (keys := node.client.keys())
        assert all(re.fullmatch(b"kvcache:1:[0-9a-f]{64}", key) for key in keys)


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_the_entries_of_each_version_open(server, version):
    for path in FOLDER.with_name(version).glob("store/v1/*"):
        server.client.set(f"kvcache:1:{path.name}", path.read_bytes())
    with kv.Cache(LAYERS, 4096, store=server.url, **SETTINGS) as cache:
        assert_whole(cache.begin(PROMPT, **IDENTITY), 269)


@pytest.mark.parametrize(
    ("method", "at_once", "lengths"),
    [("get", 1, {256}), ("get", 3, {0, 256, 512, 768}), ("put", 3, {0})],  # any read may lose
)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_stopped_half_way_costs_a_miss(
    server, method, at_once, lengths, how, monkeypatch, caplog
):
    monkeypatch.setattr("kvcache.storage.reader._READS_AT_ONCE", at_once)
    monkeypatch.setattr("kvcache.storage.writer._BATCHES", 1 << 30)  # an entry each
    if method == "get":
        once(server.url, tokens(1000))
    stock, calls = getattr(backend.Redis, method), iter(range(1000))

    def stopping(*arguments):
        if next(calls) == 3:
            server.process.send_signal(how)
        return stock(*arguments)

    monkeypatch.setattr(backend.Redis, method, stopping)
    with new(server.url) as cache:
        assert serve(cache, tokens(1000)).length in lengths
        cache.flush()
        assert cache.stats().store_errors
        assert "costs a miss" in caplog.text
        assert serve(cache, tokens(1000)).length == 999
        server.kill()
        server.start()

        def stored_again():
            serve(cache, tokens(1000))
            cache.flush()
            with new(server.url) as other:
                return other.begin(tokens(1000)).reuse.length == 999

        wait_until(stored_again)


@pytest.mark.parametrize("policy", ["allkeys-random", "noeviction"])
def test_a_server_that_is_out_of_memory_never_gives_a_wrong_hit(server, policy):
    server.client.config_set("maxmemory-policy", policy)
    server.client.config_set("maxmemory", server.client.info()["used_memory"] + 1_000_000)
    with new(server.url, MIXES["everything"]) as cache:

        def reused(seed):
            length = serve(cache, tokens(600, seed)).length
            cache.flush()
            cache.clear()
            return length

        assert [reused(0), reused(0)] == [0, 599]  # there is room for about six prompts
        lengths = [reused(seed) for seed in [*range(1, 12), *range(11, -1, -1)]]
        assert cache.stats().store_errors
        assert 0 < cache.stats().store_tokens < 12 * 599
        assert any(lengths) or policy == "allkeys-random"  # which may take a piece of each

        server.client.config_set("maxmemory", 0)
        for seed in range(12):  # what was left of each is made whole again
            wait_until(lambda seed=seed: reused(seed) == 599)


def test_a_window_model_of_real_size_hits_with_the_stores_defaults(server):
    assert through_the_store(server.url, GEMMA_2_9B, 3400) < 450 << 20


def test_a_full_server_is_a_miss_that_says_so_without_quoting_the_rows(server, caplog, monkeypatch):
    monkeypatch.setattr("redis.client.Pipeline.annotate_exception", pytest.fail)  # it takes seconds
    server.client.config_set("maxmemory", server.client.info()["used_memory"] + 1_000_000)
    with new(server.url, [kv.Attention(8, 128)] * 32) as cache:  # pieces of 32 MiB
        with cache.begin() as seq, cache.step({seq: tokens(256)}) as step:
            for layer in range(32):
                step.write(layer, *np.ones((2, 256, 8, 128)))
        cache.flush()
        cache.clear()
        assert cache.begin(tokens(256)).reuse.length == 0
    assert "Redis is out of memory" in caplog.text
    assert len(caplog.text) < 2000


@pytest.mark.parametrize(
    "url",
    [
        "redis://127.0.0.1:{port}?password=HEAD@TAIL",
        "redis://127.0.0.1:{port}?password=HEAD&TAIL=1",
        "redis://127.0.0.1:{port}/0?password=HEAD#TAIL",
        "redis://:HEAD@TAIL@127.0.0.1:{port}",
        "redis://:HEAD/TAIL@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?HEAD=TAIL@127.0.0.1",
        "redis://127.0.0.1:{port}#HEAD@127.0.0.1",
        "redix://127.0.0.1:{port}?password=HEAD@TAIL",
    ],
)
def test_no_part_of_a_wrong_password_is_ever_shown(server, url):
    server.client.config_set("requirepass", "right")
    with pytest.raises(kv.InvalidInputError) as caught:
        new(url.format(port=server.port))
    assert not re.search("HEAD|TAIL", "".join(traceback.format_exception(caught.value)), re.I)


def test_a_cluster_that_loses_a_node_costs_a_miss():
    with cluster() as running, new(running[0].url) as cache:
        once(running[1].url, tokens(900))
        running[2].kill()
        assert serve(cache, tokens(900)).length < 899
        assert cache.stats().store_errors


def test_a_server_that_cannot_be_opened_is_an_error_that_hides_the_password(server):
    server.client.config_set("requirepass", "right")
    for port in (server.port, free_port(), "port"):
        with pytest.raises(kv.InvalidInputError, match="cannot open the store") as caught:
            new(f"redis://:secret@127.0.0.1:{port}")
        assert "secret" not in str(caught.value)
    assert once(f"redis://:right@127.0.0.1:{server.port}/2", tokens(9)).length == 0
    with pytest.raises(kv.InvalidInputError, match="maxmemory"):
        new(server.url, store_limit=1 << 30)


@pytest.mark.parametrize(
    "ending", ["an unfinished generator", "__del__ closes", "atexit, registered first"]
)
def test_the_process_ends_and_what_it_released_is_stored(store, ending, tmp_path):
    assert_ends_and_stores(ending, store, tmp_path)


def test_newer_entries_and_their_links_are_left_alone(store, nodes, monkeypatch):
    def contents():
        return {key: node.client.get(key) for node in nodes for key in node.client.keys("*")}

    assert_newer_entries_are_left_alone(store, contents, monkeypatch, MIXES["full+state"])


def hits(url):
    return [once(url, tokens(600), MIXES["full+state"]).length for _ in range(2)] == [0, 599]


@pytest.mark.parametrize(
    "url",
    [
        "valkey://{}",
        "REDIS://{}",
        "redis://{}?decode_responses=True",
        "redis://{}/0?protocol=2&decode_responses=False&encoding=utf-16",
        "redis://{}?protocol=3&max_connections=1&health_check_interval=1",
    ],
)
def test_a_url_that_was_written_for_another_program_works(store, url):
    assert hits(url.format(store.removeprefix("redis://")))
    assert once(store, tokens(600), MIXES["full+state"]).length == 599


@pytest.mark.parametrize("scheme", ["rediss", "valkeys"])
def test_tls(scheme, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    outputs = "-keyout", key, "-out", certificate
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", *outputs], check=True)
    tls = "--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key
    with Server(*tls, "--tls-auth-clients", "no"):
        assert hits(f"{scheme}://127.0.0.1:{port}?ssl_ca_certs={certificate}")
        with pytest.raises(kv.InvalidInputError, match="certificate"):
            new(f"{scheme}://127.0.0.1:{port}")


def documented_rules(nodes):
    page = (Path(__file__).parents[2] / "docs" / "storage.md").read_text("utf-8")
    alone, for_a_cluster = re.findall(r"^ACL SETUSER kvcache (?:on >PASSWORD )?(.*)", page, re.M)
    return alone.split() + (for_a_cluster.split() if len(nodes) > 1 else [])


def user_with(nodes, rules):
    for node in nodes:
        node.client.execute_command("ACL SETUSER", "kvcache", "reset", "on", ">word", *rules)
    return f"redis://kvcache:word@127.0.0.1:{nodes[0].port}"


def test_a_user_with_just_the_documented_commands_hits_and_heals(store, nodes):
    url = user_with(nodes, documented_rules(nodes))
    assert hits(url)
    for node in nodes:
        for key in node.client.keys("*"):
            node.client.append(key, b"damage")
    with new(url, MIXES["full+state"]) as cache:
        assert serve(cache, tokens(600)).length == 0
    assert once(url, tokens(600), MIXES["full+state"]).length == 599


def test_a_user_who_lacks_any_of_them_is_refused_at_construction(store, nodes):
    rules = documented_rules(nodes)
    # ASKING is sent only while a slot moves, and many hosts forbid INFO.
    for lacking in set(rules) - {"+asking", "+info"}:
        with pytest.raises(kv.InvalidInputError, match="its ACL needs") as refusal:
            new(user_with(nodes, [rule for rule in rules if rule != lacking]))
        assert all(rule in str(refusal.value) for rule in rules)


def test_a_user_who_may_not_ask_for_info_still_hits(store, nodes):
    rules = documented_rules(nodes)
    rules.remove("+info")
    assert hits(user_with(nodes, rules))


def test_a_server_that_could_never_give_a_hit_is_refused_at_construction(server):
    with pytest.raises(kv.InvalidInputError, match="an option"):
        new(f"{server.url}?no_such_option=1")
    for options, cause in (
        (["--sentinel"], "Sentinel"),
        (["--replicaof", "127.0.0.1", str(server.port)], "read-only replica"),
        (["--cluster-enabled", "yes", "--cluster-port", str(free_port())], "(?i)cluster|slots"),
    ):
        with Server(*options) as other, pytest.raises(kv.InvalidInputError, match=cause):
            new(other.url)


def test_a_full_server_opens_and_is_read(server):
    once(server.url, tokens(600))
    server.client.config_set("maxmemory", 1)
    assert once(server.url, tokens(600)).length == 599


def test_a_server_with_no_limit_is_not_filled_until_it_is_killed(store, nodes, monkeypatch, caplog):
    monkeypatch.setattr(backend, "_MEMORY_SHARE", 1e-9)
    with new(user_with(nodes, documented_rules(nodes))) as cache:
        serve(cache, tokens(600))
    assert "set a maxmemory" in caplog.text
    assert not any(node.client.keys() for node in nodes)
