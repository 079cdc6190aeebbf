"""The plugin, `validate` and the chart, on one set of files. Each says what is right for it."""

import contextlib
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import yaml

from dra_driver.cli.validate.command import check_file
from dra_driver.config.config_file import decode_config_file, read_config_file
from dra_driver.config.documents import parse_documents, read_documents
from dra_driver.config.node_config import multiple_of
from dra_driver.config.strict import InvalidConfig, errors_of
from dra_driver.config.wrappers import only_document
from tests.harness.chart import CHART, config_file, every, only, render, tool
from tests.harness.sharing import node_config, sizes

FILES = sorted(Path(__file__).with_name("files").iterdir())


def stated(file, word):
    return "".join(re.findall(rf"^# {word}: (.*)", file.read_text(), re.MULTILINE))


def files_with(word):
    return [pytest.param(file, id=file.stem) for file in FILES if stated(file, word)]


def by_size(config):
    return [each for profile in config.node.profiles for each in profile.by_size.values()]


def slices_of(config):
    cuts = (f"{each.name} {each.count or f'{each.size_mib}Mi'}" for each in by_size(config))
    return ", ".join(cuts) or "nothing"


def warnings_of(config):
    return [f"{each.sentence} {each.fix}" for each in config.warnings]


def said_by_validate(file, severity):
    problems = check_file(str(file)).problems
    return " ".join(f"{p.field or ''} {p.message}" for p in problems if p.severity == severity)


def as_string_and_mapping(file):
    document = only_document(read_documents(file))
    return f"--set-file=config={file}", f"--set-json=config={json.dumps(document)}"


def assert_chart_passes_on(argument, config):
    text = config_file(argument) or ""
    assert decode_config_file(only_document(parse_documents(text))).node == config.node
    classes = {each["metadata"]["name"] for each in every("DeviceClass", render(argument))}
    assert classes - {"gpu.nvidia.com", "mig.nvidia.com", "vfio.gpu.nvidia.com"} == {
        f"{multiple_of(profile.name, times) if times > 1 else profile.name}.gpu.nvidia.com"
        for profile in by_size(config)
        for times in range(1, (profile.keep_together or 1) + 1)
    }


def test_every_file_says_what_is_right():
    assert len(files_with("Gives")) + len(files_with("Refused")) == len(FILES)


@pytest.mark.parametrize("file", files_with("Gives"))
def test_all_accept(file):
    config, warning = read_config_file(file), stated(file, "Warns")

    assert slices_of(config) == stated(file, "Gives")
    assert [warning in each for each in warnings_of(config)] == ([True] if warning else [])
    assert said_by_validate(file, "error") == ""
    assert warning in said_by_validate(file, "warning")
    for argument in as_string_and_mapping(file):
        assert_chart_passes_on(argument, config)


@pytest.mark.parametrize("file", files_with("Refused"))
def test_all_refuse_in_the_same_words(file):
    reason = stated(file, "Refused")

    with pytest.raises(InvalidConfig, match=re.escape(reason)):
        read_config_file(file)
    assert reason in said_by_validate(file, "error")
    for argument in as_string_and_mapping(file):
        assert reason in tool("helm", "template", CHART, argument).stderr


CLEAN = Path(__file__).with_name("files") / "slices.yaml"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"# Größe: 🙂 \x7e \\ {{{{ . }}}}\n\n{text}\n\n".encode(),
        lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "comment", "JSON"],
)
def test_all_read_a_file_as_people_save_it(tmp_path, save):
    file = tmp_path / "saved"
    file.write_bytes(save(CLEAN.read_text()))

    assert read_config_file(file) == read_config_file(CLEAN)
    assert check_file(str(file)).problems == []
    assert_chart_passes_on(f"--set-file=config={file}", read_config_file(CLEAN))


@pytest.mark.parametrize(
    "content",
    [
        b'{"version": "v1", "\\udc00": 1}',
        b"version: v1\nflags: !!int ''",
        b"version: v1\nflags: !!bool maybe",
        b"version: v1\n---\nversion: v1",
        b"version: v1\nflags:\n\tmigStrategy: none",
        "version: v1 # Größe".encode("latin-1"),
        b"my-config.yaml",
    ],
)
def test_all_refuse_what_is_not_one_yaml_mapping(tmp_path, content):
    file = tmp_path / "saved"
    file.write_bytes(content)

    with pytest.raises(InvalidConfig):
        read_config_file(file)
    assert check_file(str(file)).errors
    assert "config " in tool("helm", "template", CHART, f"--set-file=config={file}").stderr


WORDS = [
    *("", "~", "[]", "{}", "[1]", "[a]", "{a: 1}", "true", "no", "y", "0", "-1", "1", "128", "129"),
    *("1025", "2.5", "3.0", "1e3", "0x10", "010", "09", "1_000", "9" * 25, "'4'", "''", "a", "A"),
    *(
        "1Mi",
        "1023Ki",
        "1048576",
        "1Ti",
        "1025Gi",
        "1.Gi",
        ".5Gi",
        "+1Gi",
        "-1Gi",
        "1G",
        "1g",
        "1E",
    ),
    *("1e", "1e9", "1e999", "500m", "Gi", "' 2Gi '", "gpu", "v1", "/", "Pooled", "TimeSliced"),
    *("Excluded", "Spread", "Dynamic", "Static", "[{name: a, size: 1Gi}]"),
]
KEYS = [
    *("name", "count", "size", "compute", "mode", "maxShare", "multiUser", "resourceName"),
    *("select", "indexes", "nodeLabels", "profiles", "serverAllowance", "maxShmSize", "kind"),
    *("maxSharesPerGpu", "version", "flags", "sharing", "mps", "resources", "renameByDefault"),
    *("config", "default", "map", "data", "apiVersion", "other"),
    *("sizes", "placement", "keepTogether", "migStrategy", "mig"),
]


def spoiled(text, rng):
    """With a value replaced, a key added, or a line lost."""
    lines = text.splitlines()
    number = rng.choice([n for n, line in enumerate(lines) if line[:1] not in "#%"])
    line, word, key = lines[number], rng.choice(WORDS), rng.choice(KEYS)
    values = list(re.finditer(r"(?<=: )[^,{}[\]|]+", line))
    if values and rng.random() < 0.6:
        value = rng.choice(values)
        line = line[: value.start()] + word + line[value.end() :]
    elif "{" in line:
        # Helm lets a merge override the keys before it, as the manual says.
        line = re.sub(r"{(<<: \*\w+, )?", rf"\g<0>{key}: {word}, ", line, count=1)
    else:
        line = rng.choice(["", f"{' ' * (len(line) - len(line.lstrip()))}{key}: {word}\n{line}"])
    return "\n".join([*lines[:number], line, *lines[number + 1 :], ""])


def spoiled_files(count, seed):
    rng = random.Random(seed)
    texts = [file.read_text() for file in FILES if stated(file, "Gives") not in ("", "nothing")]
    return [spoiled(rng.choice(texts), rng) for _ in range(count)]


def read_by_chart(texts, directory):
    """All in one run of helm."""
    chart = shutil.copytree(CHART, directory / "chart")
    (chart / "texts.json").write_text(json.dumps(texts))
    (chart / "templates/verdicts.yaml").write_text(
        'kind: Verdicts\nall:\n{{- range .Files.Get "texts.json" | fromJsonArray }}\n'
        '- {{ include "dra-driver.readConfig" (dict "root" $ "text" .) }}\n{{- end }}\n'
    )
    return only("Verdicts", render(chart=chart))["all"]


def test_all_agree_on_spoiled_files(tmp_path):
    texts, file, accepted = spoiled_files(800, seed=1), tmp_path / "config.yaml", 0

    for text, by_chart in zip(texts, read_by_chart(texts, tmp_path), strict=True):
        file.write_text(text)
        by_validate = check_file(str(file))
        try:
            profiles, refusal = by_size(read_config_file(file)), ""
        except InvalidConfig as error:
            refusal = str(error)
        if refusal:
            # Some other program's file is no error: validate says that it checked nothing.
            assert by_validate.errors or not by_validate.checked, text
            # Helm cannot see a key that appears twice.
            assert by_chart["errors"] or "appears twice" in refusal, (text, refusal)
        else:
            accepted += 1
            assert (by_validate.errors, by_chart["errors"]) == (0, []), text
            assert [p.get("name") for p in by_chart["profiles"]] == [p.name for p in profiles]
    assert 100 < accepted < 700


def test_all_agree_on_what_goes_with_mig(tmp_path):
    others = [{}, {"count": 2}, {"size": "1Gi"}, sizes(1), {"mode": "Excluded"}, {"mode": "Pooled"}]
    modes = ["Dynamic", "Static", "dynamic", True, None]
    configs = [node_config({"mig": mode} | other) for mode in modes for other in others]

    verdicts = read_by_chart(list(map(json.dumps, configs)), tmp_path)

    for config, by_chart in zip(configs, verdicts, strict=True):
        errors = errors_of(decode_config_file, config)
        assert len(by_chart["errors"]) == len(errors), config
        for error, words in zip(errors, by_chart["errors"], strict=True):
            assert error.type != "Conflict" or f"{error.sentence} {error.fix}" in words
    assert sum(not each["errors"] for each in verdicts) == 2 + 2 * len(others)


def flags(strategy):
    return f"flags: {{migStrategy: {strategy}}}"


# A file, its migStrategy, and the key that is warned of.
MIG_STRATEGIES = [
    (flags("none"), "none", None),
    (flags("''"), None, None),
    (flags("mixed"), "mixed", None),
    *((flags(bad), None, "flags.migStrategy") for bad in ("Mixed", "no", "0", "[single]", "{}")),
    (f"{{kind: ConfigMap, data: {{a: '{flags('single')}'}}}}", "single", None),
    (
        f"config: {{default: b, map: {{a: '{flags('x')}', b: '{flags('mixed')}'}}}}",
        "mixed",
        "map.a",
    ),
    (f"devicePlugin: {{config: {{data: {{a: '{flags('mixed')}'}}}}}}", "mixed", None),
    ("migStrategy: mixed", "mixed", None),
    ("{migStrategy: mixed, profles: [{count: 2}]}", "mixed", "profles"),
    ("{migStrategy: mixed, config: {name: '', map: {}}}", "mixed", None),
    (f"{{migStrategy: single, config: {{map: {{a: '{flags('mixed')}'}}}}}}", "single", None),
    (f"{{migStrategy: mixd, config: {{{flags('single')}}}}}", "single", "migStrategy"),
    ("{mig: {strategy: single}, driver: {enabled: false}}", "single", None),
    (f"{{mig: {{strategy: none}}, devicePlugin: {{config: '{flags('mixed')}'}}}}", "none", None),
    ("{version: v1, mig: {strategy: mixed}}", None, None),
]


def test_all_find_the_same_mig_strategy_and_refuse_none(tmp_path):
    verdicts = read_by_chart([text for text, _, _ in MIG_STRATEGIES], tmp_path)

    for (text, strategy, key), by_chart in zip(MIG_STRATEGIES, verdicts, strict=True):
        config = decode_config_file(yaml.safe_load(text))
        assert (config.mig_strategy and config.mig_strategy.value) == strategy, text
        assert (by_chart.get("migStrategy"), by_chart["errors"]) == (strategy, []), text
        assert [key in each for each in warnings_of(config)] == ([True] if key else []), text
        is_misspelt = bool(key) and key.endswith("migStrategy")
        assert [key in each for each in by_chart["warnings"]] == [True] * is_misspelt, text


HAZARDS = [
    *(b'"\\ud800"', b'"\\U00110000"', b'"\\0"', b"\xed\xa0\x80", b"\xff\xfe", b"\0", b"\x1b[2J"),
    *(b"1" + b":59" * 400, b"1" + b":59" * 400 + b".5", b"9" * 5000, b"0x" + b"f" * 90, b"0b_"),
    *(b"1.0e+999", b"1.0e+308", b".nan", b"-.inf", b"._", b"1e999999999", b"2024-13-45", b"="),
    *(b"!!int ''", b"!!int -", b"!!float ''", b"!!bool ''", b"!!binary =", b"!!binary aGk="),
    *(b"!!set {a}", b"!!omap [a: 1]", b"!!pairs [a: 1]", b"!!timestamp []", b"!!int {}", b"!x y"),
    *(b"!!map a", b"!!seq a", b"!!str []", b"!!python/name:os.system", b"{[a]: 1}", b"{<<: 1}"),
    *(b"[" * 5000, b"- " * 5000, b"{a: " * 63 + b"}" * 63, b"&a [*a]", b"*a", b"<<", b"? "),
    b"[&a0 [x, x]" + b"".join(b", &a%d [*a%d, *a%d]" % (n + 1, n, n) for n in range(40)) + b"]",
    *(b"\n---\n", b"\n...\n", b"\n%TAG ! x\n", b"\r", b"\t", b'"', b'"a\\"]["', b"|9", b"\xc2\x85"),
]


def test_no_bytes_end_in_a_traceback(tmp_path):
    rng, file = random.Random(1), tmp_path / "file"
    examples = sorted((CHART.parents[1] / "examples").glob("*.yaml"))
    samples = [each.read_bytes() for each in (*FILES, *examples)]

    for hazard in HAZARDS * 10:
        content = rng.choice(samples)
        # In place of a value or of a key, or anywhere.
        pattern = rng.choice([rb"(?<=: )[^,{}\n]+", rb"(?<=: )[^,{}\n]+", rb"\w+(?=:)", rb"(?s)."])
        start, end = rng.choice(list(re.finditer(pattern, content))).span()
        file.write_bytes(content[:start] + hazard + content[end:])

        with contextlib.suppress(InvalidConfig):
            assert all(each.isprintable() for each in warnings_of(read_config_file(file)))
        assert all(f"{p.field} {p.message}".isprintable() for p in check_file(str(file)).problems)
