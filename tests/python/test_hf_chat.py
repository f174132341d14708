"""`opwright generate` and `opwright chat`."""

import io
import json
import re
import signal
import sys

import pytest
import torch
import transformers

from dumps import cli, refused
from hf_decoders import NAMES, decoder_model
from hf_models import edit_json, tiny
from hf_texts import BOS, END, REWRITING, SIZES, TEMPLATE, VOCABULARY, byte_tokenizer, saved
from opwright import hf
from opwright._cli import main, terminal
from opwright.hf.chat._conversation import Conversation
from opwright.hf.chat._detokenizer import Detokenizer
from opwright.hf.chat._writer import Writer, context_of

TOKENIZER = byte_tokenizer()
NOT_LETTERS = [token for token in range(VOCABULARY) if not ord("a") <= token <= ord("z")]


def speller(kind="llama", **changes):
    """It writes only letters, which depend on the whole prompt."""
    model = decoder_model(kind, **SIZES | changes)
    model.generation_config.suppress_tokens = NOT_LETTERS
    return model


def continued(model, text, count=8, **options):
    ids = torch.tensor([TOKENIZER(text, add_special_tokens=False).input_ids])
    new = model.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=count, **options)
    return TOKENIZER.decode(new[0, ids.shape[1] :])


def turn(role, text):
    return f"<s>{role}:{text}</s>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("chat"), speller(max_position_embeddings=128), TEMPLATE)


@pytest.fixture
def pipe_in(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.fixture
def type_in(monkeypatch):
    """Lines as a person at a terminal gives them. An exception stands for a key."""

    def give(*lines):
        def read(_=""):
            if isinstance(line := next(left, EOFError), str):
                return line
            raise line

        left = iter(lines)
        monkeypatch.setattr(sys, "stdin", Terminal())
        monkeypatch.setattr("builtins.input", read)

    return give


class Terminal(io.StringIO):
    def isatty(self):
        return True


# ---- generate ----


def test_generate_uses_the_template(folder):
    done = cli("generate", "--prompt", "hé", folder, "--max_new_tokens", 8, "--system", "be")
    prompt = turn("system", "be") + turn("user", "hé") + "<s>assistant:"
    assert done.out == continued(speller(), prompt) + "\n"
    assert re.fullmatch(r"\[8 tokens, [\d.]+ tokens/s; prompt: 32 .*--max-new-tokens]\n", done.err)


def test_a_base_model_and_raw_continue_the_prompt(folder, tmp_path):
    want = continued(speller(), "<s>once") + "\n"
    assert cli("generate", saved(tmp_path, speller()), "-p", "once", "-n", 8).out == want
    assert cli("generate", folder, "-p", "once", "-n", 8, "--raw").out == want
    assert "has none" in refused("generate", tmp_path, "-p", "a", "--system", "b")
    assert "has no chat template" in refused("chat", tmp_path)


def test_a_prompt_from_a_pipe_is_the_same_however_it_was_saved(folder, pipe_in):
    want = cli("generate", folder, "-p", "é\nb", "-n", 8).out
    for data in "é\nb\n".encode(), "é\r\nb".encode("utf-8-sig"):
        pipe_in(data)
        assert cli("generate", folder, "-n", 8).out == want
    for data in "é".encode("latin-1"), "ab".encode("utf-16-le"):
        pipe_in(data)
        assert "not UTF-8" in refused("generate", folder, "-p", "-")


def test_a_huge_prompt_is_refused_unread(folder, pipe_in):
    pipe_in(b"a" * 10**5)
    assert "over 4,096 characters" in refused("generate", folder)
    assert sys.stdin.read()
    pipe_in(b"a" * 10**5)
    assert "over 4,096 characters" in refused("chat", folder)


def test_the_template_of_a_processor_serves_too(folder, tmp_path):
    saved(tmp_path, speller())
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    got, want = (cli("generate", path, "-p", "a", "-n", 8).out for path in (tmp_path, folder))
    assert got == want


@pytest.mark.parametrize("name", ["LlamaTokenizer", "Qwen2Tokenizer", "T5Tokenizer"])
def test_a_tokenizer_without_its_vocabulary_is_refused(name, tmp_path):
    (saved(tmp_path, template=TEMPLATE) / "tokenizer.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", lambda c: c.update(tokenizer_class=name))
    assert "lacks a vocabulary" in refused("generate", tmp_path, "-p", "a")


@pytest.mark.parametrize(
    "settings",
    [{"prompt_lookup_num_tokens": 3}, {"penalty_alpha": 0.6, "top_k": 4}, {"token_healing": True}],
)
def test_a_config_that_asks_for_another_search_gets_the_plain_one(settings, tmp_path):
    edit_json(saved(tmp_path, speller()) / "generation_config.json", lambda c: c.update(settings))
    done = cli("generate", tmp_path, "-p", "abab", "-n", 30)
    assert done.out == continued(speller(), "<s>abab", 30) + "\n"


def test_the_stop_strings_of_a_config_end_an_answer(tmp_path):
    text = continued(speller(), "<s>a")
    path = saved(tmp_path, speller()) / "generation_config.json"
    edit_json(path, lambda config: config.update(stop_strings=[text[2:4]]))
    done = cli("generate", tmp_path, "-p", "a", "-n", 8)
    assert done.out == text[: text.index(text[2:4]) + 2] + "\n"
    assert "cut off" not in done.err


def test_sampling_follows_its_options_and_the_seed(folder):
    def sampled(*options):
        return cli("generate", folder, "--raw", "-p", "a", "-n", 8, *options).out.strip()

    model, settings = speller(), {"temperature": 3.0, "top_k": 9, "top_p": 0.9}
    torch.manual_seed(5)
    want = continued(model, "<s>a", do_sample=True, repetition_penalty=2.0, **settings)
    options = "--temperature", 3, "--top-k", 9, "--top-p", 0.9, "--repetition-penalty", 2
    assert sampled(*options, "--seed", 5) == want != sampled(*options, "--seed", 6)
    assert sampled("--temperature", 0, "--top-k", 9) == continued(model, "<s>a")


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_a_model_is_quantized_by_the_option_or_stored_so(scheme, folder, tmp_path):
    hf.accelerate(model := speller(), scheme, skip=["q_proj", "o_proj"])
    want, words = continued(model, "<s>a", 30) + "\n", ("--raw", "-p", "a", "-n", 30)
    skipping = "--quantize", scheme.upper(), "--skip", "q_proj,o_proj"
    assert cli("generate", *skipping, folder, *words).out == want
    saved(tmp_path, model)
    assert cli("generate", tmp_path, *words).out == want
    assert cli("generate", tmp_path, *words, "--quantize", scheme).out == want
    other = {"w8a8": "w4a8", "w4a8": "w8a8"}[scheme]
    assert "quantized already" in refused("generate", tmp_path, *words, "--quantize", other)
    assert "--skip cannot apply" in refused("generate", tmp_path, *words, *skipping)


def test_an_encoder_decoder_answers(tmp_path):
    model = tiny("bart", **SIZES, forced_eos_token_id=None)
    model.generation_config.update(suppress_tokens=NOT_LETTERS, num_beams=4)
    want = model.generate(torch.tensor([[BOS, *b"ab"]]), max_new_tokens=5, num_beams=1)[0, 1:]
    done = cli("generate", saved(tmp_path, model), "-p", "ab", "-n", 5)
    assert done.out == TOKENIZER.decode(want) + "\n"


def test_an_answer_ends_with_the_turn_or_the_context(folder, tmp_path):
    done = cli("generate", folder, "--raw", "-p", "a" * 120)
    assert len(done.out.strip()) == 7
    assert "cut off by the context" in done.err
    model = speller()  # only the tokenizer knows what ends a turn
    model.generation_config.update(suppress_tokens=list(range(END)), eos_token_id=None)
    done = cli("generate", saved(tmp_path, model, TEMPLATE), "-p", "a")
    assert re.fullmatch(r"\n\[1 token; prompt: [^;]*]\n", done.out + done.err)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-p", " "], "the prompt is empty"),
        (["-p", "a" * 200], "context holds 128"),
        (["-p", "\udcff"], "not UTF-8"),
        (["-n", 0], "--max-new-tokens must be at least 1"),
        (["--temperature", "nan"], "--temperature must"),
        (["--top-p", 0], "--top-p must"),
        (["--quantize", "int3"], "w8a8 or w4a8"),
        (["--skip", "lm_head"], "--skip needs --quantize"),
    ],
)
def test_a_mistake_is_one_line(options, words, folder):
    assert words in refused("generate", folder, "-p", "a", *options)


def test_a_model_that_cannot_answer_is_named(tmp_path, monkeypatch):
    def line(path):
        return refused("generate", path, "-p", "a")

    assert "writes no text" in line(saved(tmp_path / "bert", "bert"))
    assert "reads `input_features`" in line(saved(tmp_path / "whisper", "whisper"))
    tiny("llama").save_pretrained(tmp_path / "\x1b[2J")
    assert r"\x1b[2J has no tokenizer" in line(tmp_path / "\x1b[2J")
    assert "no such folder" in line(tmp_path / "absent")
    monkeypatch.setattr("opwright.hf.checkpoint._files.cached_file_or_none", lambda *_: None)
    assert "no such folder, and no model" in line("mistyped/name")
    for is_offline, where in (False, "on the hub"), (True, "in the cache (offline mode is on)"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        assert line("mistyped/name").rstrip().endswith(where)


def test_a_closed_pipe_ends_it_quietly(folder, monkeypatch, capsys, tmp_path):
    class Closed(io.TextIOWrapper):
        def write(self, _):
            raise BrokenPipeError

    with Closed((tmp_path / "out").open("wb")) as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        assert main(["generate", str(folder), "-p", "a"]) == 141
    assert not capsys.readouterr().err


# ---- Text ----


def test_a_character_comes_whole():
    detokenizer = Detokenizer(TOKENIZER, list("é".encode()))
    pieces = [detokenizer.add(token) for token in [*"a中😀".encode(), END, *b"b\xe4"]]
    assert list(filter(None, pieces)) == ["a", "中", "😀", "b"]
    assert detokenizer.rest() == "\N{REPLACEMENT CHARACTER}"


def test_a_space_that_depends_on_the_token_before_is_kept():
    tokenizer = transformers.LlamaTokenizer(vocab={"<unk>": 0, "▁a": 1, "▁b": 2}, merges=[])
    assert "".join(map(Detokenizer(tokenizer, [1]).add, [2, tokenizer.bos_token_id, 1])) == " b a"
    assert Detokenizer(tokenizer, []).add(2) == "b"


def test_a_models_text_stays_text(monkeypatch):
    for stream, controls in (Terminal(), r"\r\x07\u202e"), (io.StringIO(), "\r\a\u202e"):
        monkeypatch.setattr(sys, "stdout", stream)
        terminal.show("\x1b[2J\x9b\r\a\u202e\t👩\u200d💻\n")
        assert stream.getvalue() == r"\x1b[2J\x9b" + controls + "\t👩\u200d💻\n"


def test_a_template_never_drops_a_message():
    of_parts = TEMPLATE.replace(
        "{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"
    )
    want = Conversation(byte_tokenizer(TEMPLATE), "s").prompt("q")
    assert Conversation(byte_tokenizer(of_parts), "s").prompt("q") == want
    with pytest.raises(ValueError, match="no place for --system"):
        Conversation(byte_tokenizer("{{ messages[-1].content }}"), "s")


# ---- The cache ----

KINDS = ["llama", "gemma2", "mamba2", "bamba", "qwen3_next", "phi3-longrope"]


@pytest.mark.parametrize("template", [TEMPLATE, REWRITING], ids=["appending", "rewriting"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind in NAMES])
def test_a_kept_cache_gives_what_a_fresh_one_does(kind, template):
    unlimited = {"time_step_limit": (0.0, 1e9)}  # transformers' own steps ignore that limit
    hf.accelerate(model := speller(kind, **unlimited if kind == "mamba2" else {}))
    conversation, writer = Conversation(byte_tokenizer(template)), Writer(model)
    logits, settled = [], 0
    model.register_forward_hook(lambda *call: logits.append(call[-1].logits[0, -1]))
    for question in "one", "two", "three":
        prompt = conversation.prompt(question)
        written = writer.write(prompt.ids, 6, lambda _: None, prompt.settled)
        got = torch.stack(logits[-6:])
        with torch.no_grad():
            want = model(torch.tensor([prompt.ids + written.tokens[:-1]])).logits[0, -6:]
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)
        if "longrope" not in kind or question == "three":  # whose first turn spans its switch
            assert written.cached >= settled
        settled = prompt.settled
        conversation.add(prompt, question, TOKENIZER.decode(written.tokens))


def test_longrope_does_not_keep_the_keys_of_a_short_sequence():
    hf.accelerate(model := speller("phi3-longrope"))
    writer = Writer(model)
    writer.write([*b"abcd"], 2, lambda _: None)
    assert writer.write([*b"abcdef"], 2, lambda _: None).cached == 4
    assert writer.write([*b"abcdefghijklmn"], 2, lambda _: None).cached == 0


@pytest.fixture
def in_the_foreground():
    """A background job ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("in_the_foreground")
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("call", [1, 4], ids=["in the prompt", "in a step"])
def test_ctrl_c_between_two_layers_leaves_no_trace(call, presses, kind):
    def press(*_):
        calls.append(None)
        for _ in range(presses * (len(calls) == call)):
            signal.raise_signal(signal.SIGINT)

    hf.accelerate(model := speller(kind))
    writer, calls, ids = Writer(model), [], [*b"the start"]
    ids += [*writer.write(ids, 3, lambda _: None).tokens, *b"more"]
    with model.model.layers[1].register_forward_pre_hook(press):
        written = writer.write(ids, 9, lambda _: None)
    assert written.is_interrupted
    assert len(written.tokens) == {1: 0, 4: 5 - presses}[call]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ids += [*written.tokens, *b"end"]
    after = writer.write(ids, 9, lambda _: None)
    assert after.tokens == Writer(model).write(ids, 9, lambda _: None).tokens
    assert bool(after.cached) == ((call, presses) == (4, 1))


# ---- chat ----


def answers(*questions, opening=""):
    model, exchanges, lines = speller(), [], []
    for question in questions:
        prompt = opening + "".join(exchanges) + turn("user", question)
        lines.append(continued(model, prompt + "<s>assistant:"))
        exchanges.append(turn("user", question) + turn("assistant", lines[-1]))
    return lines


def test_chat_takes_a_message_from_each_line_of_a_pipe(folder, pipe_in):
    pipe_in("é\r\n\r\ntwo\r\n/clear\r\né\r\n/exit\r\nmore".encode("utf-8-sig"))
    done = cli("chat", folder, "-n", 8, "--system", "be")
    first, second = answers("é", "two", opening=turn("system", "be"))
    assert done.out.split() == [first, second, first]
    assert "after 38 in the cache" in done.err


def test_chat_forgets_the_oldest_exchanges_when_the_context_is_full(folder, pipe_in):
    pipe_in(b"a\nb\nc\nd\ne\n")
    done = cli("chat", folder, "-n", 8)
    assert done.out.split()[:4] == answers(*"abcd")
    model, last = speller(), turn("user", "d") + turn("assistant", done.out.split()[3])
    assert done.out.split()[4] == continued(model, last + turn("user", "e") + "<s>assistant:")
    assert done.err.count("the oldest 3 of the exchanges are left out") == 1


def test_a_person_goes_on_after_ctrl_c_and_mistakes(folder, type_in):
    type_in("one", KeyboardInterrupt, "x" * 200, "\udcff", "two")
    done = cli("chat", folder, "-n", 8)
    assert done.out.split() == answers("one", "two")
    assert "context holds 128" in done.err
    assert "not UTF-8" in done.err


@pytest.mark.parametrize(("positions", "context"), [(32768, 131072), (163840, 163840)])
def test_yarn_lengthens_the_context(positions, context):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = transformers.Qwen2Config(max_position_embeddings=positions, rope_parameters=rope)
    assert context_of(config) == context
