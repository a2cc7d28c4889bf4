"""No error about a wrong argument shows a secret, whichever argument it was given to."""

import inspect
import traceback
import types
from pathlib import Path

import pytest
from servers import Answer
from support import write_numbered

import shmstream
from shmstream import StreamingDataLoader, StreamingDataset, errors
from shmstream._util._arguments import shown
from shmstream.cli import main

SECRET = "hunter2"
# The other arguments. The outputs are taken already, so that nothing is written.
CALLS = {
    "CenterCrop": lambda data: {"size": 8},
    "CombinedStreamingDataset": lambda data: {"datasets": [StreamingDataset(data)]},
    "LocalDataset": lambda data: {"local": data},
    "MDSWriter": lambda data: {"columns": {"id": "int"}, "out": data / "index.json"},
    "Normalize": lambda data: {"mean": [0.5], "std": [0.5]},
    "Pack": lambda data: {"seq_len": 8},
    "RandomResizedCrop": lambda data: {"size": 8},
    "Resize": lambda data: {"size": 8},
    "Stream": lambda data: {"remote": data},
    "StreamingDataLoader": lambda data: {"dataset": StreamingDataset(data), "batch_size": 2},
    "StreamingDataset": lambda data: {"path": data},
    "merge_index": lambda data: {"root_or_indexes": data},
    "optimize": lambda data: {"fn": str, "inputs": [1], "output_dir": data},
    "record_lengths": lambda data: {"source": data, "column": "missing"},
    "train_test_split": lambda data: {"streaming_dataset": StreamingDataset(data), "splits": [0.5]},
}
FUNCTIONS = sorted(
    set(shmstream.__all__) - {"ShmStreamError", "clean_stale_shared_memory", "Concat"}
)


@pytest.fixture
def urls(store):
    store.meddle = lambda *_: Answer(403)
    host = store.url.removeprefix("http://")
    return [
        f"http://me:{SECRET}@{host}/d?sig={SECRET}",
        f"http://me:x/{SECRET}@{host}/d",
        f" http://{SECRET}@{host}/d?code={SECRET}",
        f"s3://key:x/{SECRET}@bucket/d",
        f"s3://bucket/d?X-Amz-Signature={SECRET}",
    ]


@pytest.fixture
def values(urls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"storage_options": {"headers": {"x-own": SECRET}}, "account": SECRET}
    held = [urls[:1], (urls[0], urls[0]), Path(urls[0]), urls[0].encode(), options, [options]]
    return [*urls, *held, [("x-own", SECRET)], types.SimpleNamespace(password=SECRET)]


def leaks(call, *arguments, **keywords):
    """What a traceback would print, if it holds the secret."""
    try:
        call(*arguments, **keywords)
    except Exception as error:
        if SECRET in "".join(traceback.format_exception(error)) + repr(error.args):
            return [repr(error)]
    return []


def call_by_names(function, keywords):
    parameters = inspect.signature(function).parameters.values()
    positional = [
        keywords.pop(each.name) for each in parameters if each.kind == each.POSITIONAL_ONLY
    ]
    made = function(*positional, **keywords)
    # A stream's arguments are checked by its dataset.
    if isinstance(made, shmstream.Stream):
        StreamingDataset(streams=[made])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_of_the_public_names(name, tmp_path, values):
    function, found = getattr(shmstream, name), {}
    usual = CALLS.get(name, lambda data: {})(write_numbered(tmp_path / "d", 8, 8))
    for argument in inspect.signature(function).parameters:
        is_source = name == "StreamingDataset" and argument in ("streams", "remote", "input_dir")
        keywords = {} if is_source else usual
        for value in values:
            for error in leaks(call_by_names, function, keywords | {argument: value}):
                found[argument] = error
    assert not found


def test_the_methods_of_a_dataset_and_a_loader(sources, values):
    dataset = StreamingDataset(sources[3])
    loader = StreamingDataLoader(dataset, 2)
    methods = [dataset.subset, dataset.__getitem__, dataset.get_item, dataset.state_dict]
    methods += [getattr(o, n) for o in (dataset, loader) for n in ("set_epoch", "skip")]
    methods += [dataset.load_state_dict, loader.load_state_dict]
    methods += [lambda fn: StreamingDataset.from_generator(fn, name="n")]
    assert not [error for method in methods for value in values for error in leaks(method, value)]


@pytest.mark.parametrize(
    "options",
    [
        {"headers": f"x-own: {SECRET}"},
        {"headers": [("x-own", SECRET)]},
        {"headers": {f"x-own: {SECRET}": ""}},
        {"headers": {"x-own": f"{SECRET}\n"}},
        {"client_kwargs": SECRET},
        {"token": f"a\n{SECRET}"},
        {"proxy_url": f"http://me:{SECRET}@127.0.0.1:x"},
        {"timeout": SECRET},
        {"unknown": SECRET},
    ],
)
def test_wrong_storage_options(store, monkeypatch, options):
    monkeypatch.setenv("HF_ENDPOINT", store.url)
    for url in (f"{store.url}/d", "s3://bucket/d", "hf://datasets/org/repo"):
        with pytest.raises(errors.ShmStreamError) as raised:
            StreamingDataset(url, storage_options=options)
        assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_names_that_only_resemble_secrets_work(upload, bucket):
    name = "a@b/size=1&tokenizer=x:y?"
    url = upload(8, name=name)
    assert len(StreamingDataset(url)) == len(StreamingDataset(bucket / name)) == 8


def test_the_commands_arguments(urls, capsys):
    for url in urls:
        lines = [[url], ["status", url], ["status", "--token", SECRET], ["inspect", url]]
        lines += [["clean", option, url] for option in ("--max-size", "--older-than")]
        lines += [["inspect", "d", option, url] for option in ("--format", "--sample", "--split")]
        lines += [
            ["inspect", "d", f"{option}={url}"] for option in ("--s", "--json", "--block-size")
        ]
        for line in lines:
            with pytest.raises(SystemExit) as raised:
                main(line)
            assert SECRET not in f"{raised.value} {capsys.readouterr()}", line


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("train", "'train'"),
        (("a",), "('a',)"),
        ([0.5, None, int], "[0.5, None, <class 'int'>]"),
        (list(range(100)), "[0, 1, 2, 3, 4, 5, 6, 7, ...]"),
        ({"a": "b", "c": {"d": 1}}, "{'a': ***, 'c': {'d': 1}}"),
        ("https://me:pass@host:80/a@b", "'https://***@b'"),
        ("https://me:a b@host", "'https://***@host'"),
        ("az://c/d?sv=1&sig=abc&x=1", "'az://c/d?***'"),
        ("https://host:80/a@b?x=1", "'https://host:80/a@b?***'"),
        ("abfss://container@account/d", "'abfss://container@account/d'"),
        ("AccountName=me;AccountKey=abc", "'AccountName=me;AccountKey=***'"),
        ('{"secret": "abc"}', """'{"secret":***'"""),
    ],
)
def test_how_values_are_shown(value, text):
    assert shown(value) == text
