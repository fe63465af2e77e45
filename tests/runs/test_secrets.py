"""All the secrets here are made up, and hold MADEUP."""

import json
import os
import shlex

import pytest

from onward.config.layers import resolve
from onward.errors import UsageError
from onward.runs.record import Command
from onward.runs.secrets import Blanker, References, with_secrets


def stored(line, tree=None, **environment):
    command, references = Command("program", shlex.split(line), "."), References(environment)
    references.learn(command, tree or {})
    return command, references.in_command(command), references


@pytest.mark.parametrize(
    ("line", "variable"),
    [
        ("train --token MADEUPvalue", "ONWARD_SECRET_TOKEN"),
        ("train --hfToken=MADEUPvalue", "ONWARD_SECRET_HF_TOKEN"),
        ("train --password MADEUP", "ONWARD_SECRET_PASSWORD"),
        ("train '--db-password=two MADEUP, words'", "ONWARD_SECRET_DB_PASSWORD"),
        ("train +wandb.api_key=MADEUPvalue", "ONWARD_SECRET_WANDB_API_KEY"),
        ("train --wandb-key 0123456789abcdefMADEUP", "ONWARD_SECRET_WANDB_KEY"),
        ("A=1 MY_TOKEN=MADEUPleading train login:MADEUPleading", "MY_TOKEN"),
        ("train --anything in-MADEUP-variable", "HUB_TOKEN"),
        ("train sql://me:MADEUP@db/table", "ONWARD_SECRET_VALUE"),
        ("train --data 'https://host/a.tar?v=2&X-Amz-Signature=MADEUP12&b=1'", "SECRET"),
        ("train https://MADEUP0123456789@host/repo.git", "ONWARD_SECRET_VALUE"),
        ("train hf_MADEUPaaaaaaaaaaaaaaaaaaaa", "ONWARD_SECRET_VALUE"),
        ("sh -c 'API_KEY=MADEUPa train --secret \"MADEUP b\"; echo $HOME'", "SECRET_API_KEY"),
        ("""train --json '{"auth_token": "MADEUP-1", "lr": 1}'""", "ONWARD_SECRET_AUTH_TOKEN"),
        ("curl -H 'Authorization: Bearer MADEUPvalue'", "ONWARD_SECRET_H"),
        ("train --token MADEUPfirst --token MADEUPsecond", "ONWARD_SECRET_TOKEN_2"),
    ],
)
def test_a_secret_becomes_a_reference_that_a_resume_reads_or_asks_for(line, variable):
    command, safe, references = stored(line, HUB_TOKEN="in-MADEUP-variable")

    assert "MADEUP" not in shlex.join(safe.words)
    assert with_secrets(safe, references.used) == command
    assert References(references.used).in_command(safe) == safe
    with pytest.raises(UsageError, match=variable):
        with_secrets(safe, {})


@pytest.mark.parametrize(
    "line",
    [
        "train --max-tokens 512 --max_new_tokens=100000000 --tokens-per-batch 1048576",
        "train tokenizer=bert-base-uncased --tokenizer meta-llama/Llama-2-7b-hf",
        "train --pad-token '<|endoftext|>' eos_token=endoftext1 --pooling-token last_hidden",
        "train --sort-key length --key resnet50_v2 --cache-key 0123456789abcdef0123 --keys a,b",
        "train --use-auth-token true --no-password --lr 1 --secret 0 --token-file token.txt",
        "train --private-key ~/.ssh/id --password-file /run/password --first-pass warm_start",
        "TOKENIZERS_PARALLELISM=false MAX_TOKENS=100000000 train --db postgres --split validation",
        "train --prompt 'The secret: more data. Password please' https://host:8080/a@b",
        "sh -c 'train --token $HF_TOKEN --password \"${PW}\"' 'token=${oc.env:HF_TOKEN}'",
        "train git@github.com:a/b.git ssh://git@host/a --model hf_transformers_llama2",
    ],
)
def test_ordinary_arguments_stay(line):
    command, safe, _ = stored(line, SORT_KEY="validation", DB_PASSWORD="postgres")
    assert safe == command


def test_a_config_resolves_to_what_it_was(monkeypatch):
    tree = {
        "hub": {
            "token": "MADEUPvalue",
            "max_tokens": 512,
            "again": "a\\MADEUPvalue ${hub.max_tokens}",
        },
        "password": 12345678,
        "arguments": ["--api-key", "MADEUP", "--lr", 1],
        "dropout": {"token": 0.5},
    }
    *_, references = stored("train", tree)
    safe = references.in_config(tree)
    for name, value in references.made.items():
        monkeypatch.setenv(name, value)

    assert "MADEUP" not in str(safe) and "12345678" not in str(safe)
    assert resolve(safe) == resolve(tree)


def test_a_secret_is_blanked_however_a_stream_is_cut(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "MADEUPvalue")
    text = b"a MADEUPvalue b MAD"
    for cut in range(len(text)):
        blanker = Blanker()
        assert blanker.feed(text[:cut]) + blanker.feed(text[cut:], True) == b"a <redacted> b MAD"


def files_with(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.name for path in files if text.encode() in path.read_bytes()}


def test_nothing_in_a_run_folder_or_its_page_holds_a_secret_and_a_resume_asks_for_it(lab):
    lab.write("config.yml", "wandb: {api_key: MADEUPconfig}\npassword: MADEUP\n")
    lab.write("job.sh", "export OTHER_TOKEN=MADEUPunused\n")
    script = 'echo "$MY_TOKEN $*" | tee seen; cat r/.holder > holder; exit 75'
    words = [
        "MY_TOKEN=MADEUPleading",
        "sh",
        "-c",
        script,
        "sh",
        "hf_MADEUP12345",
        "--token",
        "MADEUP-2",
    ]
    options = ["--dir", "r", "--set", "+db=sql://me:MADEUPurl@host"]
    output = lab.onward("run", *options, "--", *words, HF_TOKEN="hf_MADEUP12345").finish(75)
    lab.onward("report", "r", "-o", "r/page.html").finish()
    seen = (lab.folder / "seen").read_text()

    assert "`onward resume` will need MY_TOKEN, ONWARD_SECRET_TOKEN, " in output
    assert not files_with(lab.folder / "r", "MADEUP")
    assert "MADEUP" not in (lab.folder / "holder").read_text()
    assert "Set MY_TOKEN, HF_TOKEN, ONWARD_SECRET_TOKEN in" in lab.onward("resume", "r").finish(2)
    given = {"MY_TOKEN": "MADEUPleading", "HF_TOKEN": "hf_MADEUP12345"}
    given["ONWARD_SECRET_TOKEN"] = "MADEUP-2"
    again = ["resume", "r", "-c", "config.yml"]
    assert "Set ONWARD_SECRET_DB in" in lab.onward(*again, **given).finish(2)
    (lab.folder / "seen").unlink()
    assert "changed" not in lab.onward(*again, **given, ONWARD_SECRET_DB="MADEUPnew").finish(75)
    assert (lab.folder / "seen").read_text() == seen
    assert not files_with(lab.folder / "r", "MADEUP")


def test_a_run_that_has_its_secrets_stored_goes_on_as_it_did(lab):
    lab.onward("run", "--dir", "r", "--", "sh", "-c", 'echo "$1" >> seen; exit 75').finish(75)
    record = json.loads((path := lab.folder / "r/run.json").read_text())
    record["command"]["words"] += ["--token", "MADEUPvalue"]
    path.write_text(json.dumps(record))
    os.remove(lab.folder / "r/.config.yml")
    lab.write("r/config.yml", "api_key: MADEUPconfig\n")

    for _ in range(2):
        assert "MADEUP" not in lab.onward("resume", "r").finish(75)
    assert (lab.folder / "seen").read_text().split() == ["MADEUPvalue"] * 2
    assert files_with(lab.folder / "r", "MADEUP") == {"run.json", "config.yml", ".config.yml"}
    assert "MADEUP" not in lab.onward("show", "r").finish()
