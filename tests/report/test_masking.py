import random
import string

import pytest

from safe_torch.base import secrets
from safe_torch.base.incident import Finding, Frame, Incident, Thread

WORD = "madeUp0123"  # every secret here is made up


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("connect('postgresql://bob:%s@db/x')", "connect('postgresql://bob:***@db/x')"),
        ("redis://:p@%s/x@cache:6379/0", "redis://:***@cache:6379/0"),
        ("https://%s0123456789@example.org/x.git", "https://***@example.org/x.git"),
        ("get('/a?access_token=%s&x=2')", "get('/a?access_token=***&x=2')"),
        ("open_db(user='bob', password='a %s b')", "open_db(user='bob', password='***')"),
        ('Client(apiKey="%s")', 'Client(apiKey="***")'),
        ('wandb.init(key="%s0123456789")', 'wandb.init(key="***")'),
        ('password: str = "%s"', 'password: str = "***"'),
        ("os.environ['MY_SECRET'] = '%s'; crash()", "os.environ['MY_SECRET'] = '***'; crash()"),
        ('{"user": "bob", "client_secret": "%s"}', '{"user": "bob", "client_secret": "***"}'),
        ("get(url, auth=('bob', '%s'))", "get(url, auth=('***', '***'))"),
        ("ftp.login('bob', b'%s')", "ftp.login('***', b'***')"),
        ("connect('host=db password=%s port=1')", "connect('host=db password=*** port=1')"),
        ("connect('Server=db;Password=%s;')", "connect('Server=db;Password=***;')"),
        ("!tool --token %s --verbose", "!tool --token *** --verbose"),
        ("%%env DB_PASSWORD=%s", "%env DB_PASSWORD=***"),
        ("login(password='%s", "login(password='***"),
        ("load('hf_%s0123456789')", "load('***')"),
        ("use('sk-proj-%s0123456789')", "use('***')"),
        ("send('Bearer %s')", "send('Bearer ***')"),
    ],
)
def test_a_secret_is_masked_and_the_rest_stays(text, masked):
    assert secrets.mask(text % WORD) == secrets.mask_source(text % WORD) == masked


@pytest.mark.parametrize(
    "text",
    [
        f"> Authorization: Basic {WORD}",
        f"X-Api-Key: {WORD}",
        f"PGPASSWORD={WORD} psql",
        f"token: {WORD * 3}",
        f"eyJhbGciOiJIUzI1NiJ9.eyJ{WORD}.{WORD}",
        f"-----BEGIN PRIVATE KEY-----\n{WORD * 6}\n{WORD}\n-----END PRIVATE KEY-----",
    ],
)
def test_a_secret_in_output_is_masked(text):
    assert WORD not in secrets.mask(text)


@pytest.mark.parametrize(
    "text",
    [
        "tokenizer(text, pad_token='[PAD]', max_tokens=5, token_type_ids=ids, eos_token_id=2)",
        "sorted(rows, key='age'); get(cache_key='train_split'); load(token=True)",
        "auth::Token::check(std::string const&) at /src/auth/token.cc:12",
        'File "/lib/secret/password.py", line 3 in check_password',
        "https://example.org:8080/users/@bob and git@example.org:x/y.git",
        "parse error: unexpected token: identifier",
        "hf_hub_download_with_a_long_name(task-specific-fine-tuning-run-2)",
        "the password is wrong, token expired",
        "_ZN2at6native12_GLOBAL__N_116index_select_outEv+0x1f",
        "HF_TOKEN_PATH=/x/token TOKENIZERS_PARALLELISM=false PWD=/home/user1/project/folder",
    ],
)
def test_ordinary_text_is_untouched(text):
    assert secrets.mask(text) == secrets.mask_source(text) == text


def test_code_that_only_names_a_secret_stays():
    code = "login(token=my_token, password=settings.pw, secret=os.environ['SECRET'])"
    assert secrets.mask_source(code) == code


def test_a_value_is_masked_by_its_name():
    shown = [secrets.mask_value(name, "'abc'") for name in ("db_password", "apiKey", "key", "path")]
    assert shown == ["***", "***", "'abc'", "'abc'"]


def test_values_of_the_environment_are_masked_anywhere_even_when_cut_short(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", f"{WORD}/and more")
    monkeypatch.setenv("DATABASE_URL", "mysql://bob:tiger@db/x")
    text = f"a{WORD}/and moreb {WORD}%2Fand%20more tiger tigers {WORD}/a..."
    assert secrets.mask(text) == "a***b *** *** tigers ***..."


def test_a_weak_password_leaves_the_stack_readable(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "crash")
    frame = Frame("crash", file="/lib/crash/x.py", source="f('crash')")
    incident = Incident("crash", threads=[Thread(frames=[frame])], findings=[Finding("r", "likely", "crash", "")])
    masked = secrets.mask_fields(incident)
    assert masked.threads[0].frames == [Frame("crash", file="/lib/crash/x.py", source="f('***')")]
    assert (masked.kind, masked.findings[0].cause, frame.source) == ("crash", "***", "f('crash')")


def test_a_known_secret_never_survives_in_random_text(monkeypatch):
    generator = random.Random(0)
    pieces = [*string.punctuation, " ", "\n", "token", "password=", "://", "login(", "Bearer ", "é", "\udcff"]
    for _ in range(300):
        secret = "".join(generator.choices(string.ascii_letters + "+/'\\", k=generator.randint(8, 40)))
        monkeypatch.setenv("A_SECRET", secret)
        before, after = ("".join(generator.choices(pieces, k=8)) for _ in range(2))
        assert secret not in secrets.mask(before + secret + after) + secrets.mask_source(before + secret + after)
