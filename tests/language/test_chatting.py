"""chat.py and serve.py, and the stream and the batcher that they share, on a tiny random model."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from language_support import EXAMPLES, tiny_llama

import pir

loading = pytest.importorskip("language.loading")

import chat  # noqa: E402
from language import checkpoints, stream  # noqa: E402
from language.batching import Batcher, Request  # noqa: E402
from language.stream import Sampling  # noqa: E402
from language.tokenizer import Text  # noqa: E402


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("language") / "m.gguf")


@pytest.fixture(scope="module")
def saved(gguf):
    assert command("chat.py", gguf, "--quantise", "q4_k", "--save", gguf.with_suffix(".pirc")).returncode == 0
    return gguf.with_suffix(".pirc")


@pytest.fixture(scope="module")
def model(saved):
    return loading.load(str(saved), threads=2)


def command(script, *arguments, lines=()):
    words = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    return subprocess.run(words, input="".join(f"{line}\n" for line in lines), capture_output=True, text=True)


def answered(batcher, request):
    batcher.submit(request)
    while batcher.is_busy:
        batcher.step()
    return request.reply


def request(number, length, limit=12):
    return Request(np.random.default_rng(number).integers(0, 256, length).tolist(), Sampling(1.0, seed=number), limit)


def test_a_request_that_joins_a_batch_gets_its_own_reply(model):
    lengths = [3, 300, 70, 1, 20]
    alone = [answered(model.batcher(1, 400), request(i, length)) for i, length in enumerate(lengths)]
    assert len({tuple(reply) for reply in alone}) == len(lengths)
    batcher, requests = model.batcher(3, 400), [request(i, length) for i, length in enumerate(lengths)]
    batcher.chunk, cache_bytes = 32, 2 * 2 * 3 * 2 * 400 * 16 * 2
    for each in requests:
        batcher.submit(each)
        batcher.step()
    assert len(requests[0].reply) == 5 and not requests[1].reply  # the long prompt holds up no one who is decoding
    while batcher.is_busy:
        batcher.step()
    assert [each.reply for each in requests] == alone
    assert cache_bytes < model.exe.memory_stats().live_bytes < 1.2 * cache_bytes


def test_no_cache_is_copied(model):
    stream = model.exe.stream({"slots": 64, "context": 512})
    answered(Batcher(stream, 64, 512, ()), request(0, 400))
    stream.close()
    cache_bytes = 2 * 2 * 64 * 2 * 512 * 16 * 2
    assert cache_bytes < model.exe.memory_stats().peak_bytes < 1.15 * cache_bytes


def test_a_stopped_turn_goes_on_from_its_cache(model):
    whole, batcher, first = answered(model.batcher(1, 200), request(0, 100)), model.batcher(2, 200), request(0, 100)
    batcher.submit(first)
    while len(first.reply) < 5:
        batcher.step()
    batcher.finish(first)
    answered(batcher, Request(first.prompt[:10] + [1] * 20, limit=2))  # it shares a start, and takes the other slot
    before, second = batcher.computed, Request(first.prompt + first.reply, first.sampling, 7)
    assert first.reply + answered(batcher, second) == whole and batcher.computed - before == 7


def test_a_reply_ends_at_an_end_token_or_with_the_context(model):
    whole = answered(model.batcher(1, 20), request(0, 10, None))
    assert len(whole) == 11
    batcher = model.batcher(1, 20)
    batcher.ends = [whole[4]]
    assert answered(batcher, request(0, 10, None)) == whole[: whole.index(whole[4])]
    with pytest.raises(ValueError, match="21 tokens, and the context holds 1 to 20"):
        batcher.submit(request(0, 21))


def test_the_compiled_stream_agrees_with_plain_python(gguf):
    m = checkpoints.from_gguf(gguf, pir.load_weights(gguf))
    sampling, replies = Sampling(0.9, 0, 0.8, 1.3, 0.2, 0.1, 5), []
    for run in (stream.steps(m), pir.jit(stream.steps(m))):
        replies.append(answered(Batcher(run(1, 64), 1, 64, ()), Request([5, 6, 7], sampling, 30)))
    assert replies[0] == replies[1] and len(set(replies[0])) > 5


@pytest.mark.parametrize(
    ("settings", "possible"),
    [
        ({"top_p": 1}, {0, 1, 2, 3}),
        ({"top_p": 0.65}, {2, 0}),
        ({"top_p": 0}, {2}),
        ({"top_k": 3, "top_p": 1}, {2, 0, 3}),
        ({"temperature": 0}, {2}),
        ({"temperature": 0, "presence_penalty": 0.2}, {2}),
        ({"temperature": 0, "frequency_penalty": 0.2}, {0}),
        ({"temperature": 0, "repeat_penalty": 1.4}, {0}),
    ],
)
def test_sampling(settings, possible):
    scores, sampling = np.log(np.float32([0.3, 0.1, 0.4, 0.2])), Sampling(1.0)._replace(**settings)
    draws = {stream.sample(scores.copy(), np.array([2, 2]), sampling._replace(seed=seed)) for seed in range(60)}
    assert draws == possible


def test_ctrl_c_stops_a_turn_and_keeps_its_cache(model, capsys):
    batcher, first = model.batcher(1, 200), request(0, 50, 100)
    step = batcher.step

    def interrupted():
        if len(first.reply) == 3:
            signal.raise_signal(signal.SIGINT)
        return step()

    batcher.step = interrupted
    text = chat.reply(batcher, first, Text(model.tokenizer))
    assert (
        len(first.reply) == 4 and capsys.readouterr().out == f"{text}\n" == f"{model.tokenizer.decode(first.reply)}\n"
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    answered(batcher, Request(first.prompt + first.reply, limit=1))
    assert batcher.computed == 50 + 4


def test_serving_gives_the_replies_of_chatting(saved):
    options = saved, "--max-tokens", 20, "--seed", 3
    chatted = command("chat.py", *options, lines=["hi", "", "and then?"]).stdout.splitlines()
    assert len(chatted) == 2 and len(chatted[0]) >= 20 and chatted[0] != chatted[1]
    stop = chatted[0][8:11]
    stopped = command("chat.py", *options, "--stop", stop, lines=["hi"]).stdout
    assert stopped == chatted[0][: chatted[0].index(stop)] + "\n"

    orders = [{"id": 1, "say": "b" * 300}, {"id": "a", "say": "hi"}, {"id": "a", "say": "and then?"}]
    orders += [{"id": 2, "say": "c" * 600}, {"id": 3}, {"id": 4, "stop": True}]
    orders += [{"id": True, "say": "hi"}, {"id": "a", "say": "hi", "forget": True}, {"id": 5, "stop": "no"}]
    done = command("serve.py", *options, lines=[*map(json.dumps, orders), "{"])
    served = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and [x["reply"] for x in served if x["id"] == "a" and "reply" in x] == chatted
    assert "".join(x.get("text", "") for x in served if x["id"] == "a") == "".join(chatted)
    assert [x["id"] for x in served if "error" in x] == [2, 3, None, "a", 5, None]


def test_a_reply_is_printed_in_any_encoding(saved, monkeypatch):
    options = saved, "--max-tokens", 100, "--temperature", 100, "--top-k", 0
    reply = command("chat.py", *options, lines=["hi"]).stdout
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert not reply.isascii()
    assert command("chat.py", *options, lines=["hi"]).stdout == reply.encode("ascii", "replace").decode()


def test_a_full_context_forgets_the_oldest_messages(saved):
    done = command("chat.py", saved, "--context", 100, "--max-tokens", 10, lines=["one", "two", "three", "four"])
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 4 and "forgotten" in done.stderr


def test_what_cannot_be_loaded_is_named(gguf, saved, tmp_path):
    pir.compile(pir.load(EXAMPLES / "newton.pir")).save(tmp_path / "other.pirc")
    for arguments, message in [
        (["models/missing.gguf"], "there is no file or folder models/missing.gguf"),
        ([str(tmp_path / "other.pirc")], "not written by this example"),
        ([str(saved), "q8_0"], "compiled already"),
        ([str(gguf), "q3_k"], "q3_k"),
    ]:
        with pytest.raises((ValueError, pir.PirError), match=message):
            loading.load(*arguments)


def test_a_hub_name_fetches_only_what_is_needed(monkeypatch, tmp_path):
    hub, fetched = pytest.importorskip("huggingface_hub"), []
    files = {"config.json": {"model_type": "llama"}, "tokenizer.json": {}, "tokenizer_config.json": {}}
    files |= {"model.safetensors.index.json": {"weight_map": {"x": "a.safetensors", "y": "a.safetensors"}}}
    files |= {"a.safetensors": {}}
    needed, parts = [*files], ["q/m-00001-of-00002.gguf", "q/m-00002-of-00002.gguf"]
    files |= dict.fromkeys(["pytorch_model.bin", *parts])

    def download(repository, name):
        if name not in files:
            raise hub.errors.EntryNotFoundError(name)
        fetched.append(name)
        (path := tmp_path / name.removeprefix("q/")).write_text(json.dumps(files[name]))
        return str(path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert loading.download("owner/model") == tmp_path and fetched == needed
    loading.download(f"owner/model/{parts[1]}")
    assert fetched[len(needed) :] == parts
    files["config.json"], fetched[:] = {"model_type": "mamba"}, []
    with pytest.raises(ValueError, match="the architecture 'mamba'"):
        loading.download("owner/model")
    assert fetched == ["config.json"]
