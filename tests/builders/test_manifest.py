import csv
import itertools
import json
import os
import re
import sys
import unicodedata
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from builders.manifest import read_manifest, read_user_data
from builders.schema import COLUMNS, LABEL_WORDS, validate_rows
from real_or_clone.tables.csv_files import write_csv
from real_or_clone.tables.reading import read_table

CLEAN = """path,label,split,speaker,generator,lang,seconds
real/José.wav,real,train,007,,no,1.5
real/b.wav,real,validation,NA,,en,
fake/c.wav,clone,test,007,xtts,no,12.25
"""


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.fixture
def read_rows(tmp_path):
    create_files(tmp_path, "real/José.wav", "real/b.wav", "fake/c.wav")

    def read_rows(text, encoding="utf-8"):
        (tmp_path / "manifest.csv").write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / "manifest.csv")

    return read_rows


def test_clean_manifest(read_rows, tmp_path):
    rows = read_rows(CLEAN)
    assert tuple(rows.columns) == COLUMNS
    assert rows.path[0] == str(tmp_path / "real/José.wav")
    assert rows.label.tolist() == [0, 0, 1]
    assert rows.speaker.tolist() == ["007", "NA", "007"]
    assert rows.lang.tolist() == ["no", "en", "no"]
    assert rows.seconds.fillna(-1).tolist() == [1.5, -1, 12.25]
    assert rows.unseen.tolist() == [False, True, True]
    assert rows.attrs["notes"] == []


def test_other_columns_are_kept_as_text(read_rows):
    rows = read_rows("path,label,origin,fake_spans\nreal/b.wav,real,007,\nfake/c.wav,fake,1e3,1.50-2.00;3-4\n")
    assert rows[["origin", "fake_spans"]].to_numpy().tolist() == [["007", ""], ["1e3", "1.50-2.00;3-4"]]


def create_flag_manifest(heading, for_real, for_clone):
    return CLEAN.replace("label", heading).replace(",real,", f",{for_real},").replace(",clone,", f",{for_clone},")


MANIFEST_VARIANTS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("1.5", "1,5").replace("12.25", "12,25"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "Windows": CLEAN.replace("/", "\\").replace("\n", "\r\n"),
    "another machine": CLEAN.replace("real/", "C:\\Users\\me\\real\\").replace("fake/", "\\\\nas\\x\\fake\\"),
    "another Linux machine": CLEAN.replace("real/", "/data/voices/real/").replace("fake/", "~/voices/fake/"),
    "ground truth": CLEAN.replace("label", "Ground Truth"),
    "macOS accents": unicodedata.normalize("NFD", CLEAN),
    "title and empty rows": "sep=,\nClips by path\n,,\n" + CLEAN.replace("\nfake", "\n\nfake") + ",,,\n",
    "other headers": CLEAN.replace("path,label,split,speaker", "File Name, LABEL ,Subset,Speaker ID"),
    "pandas index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "other words": CLEAN.replace(",real,t", ",Bona-Fide,T")
    .replace("real,validation", "HUMAN,dev")
    .replace("clone,test", "spoof,eval"),
    "numbers": CLEAN.replace(",real,", ",0,").replace(",clone,", ",1.0,"),
    "placeholder generator": CLEAN.replace("007,,", "007,-,").replace("NA,,", "NA,real,"),
    "is_fake": create_flag_manifest("is_fake", "FALSE", "TRUE"),
    "is_real": create_flag_manifest("Is Real?", "True", "false"),
    "is_bonafide, in numbers": create_flag_manifest("isBonafide", "1", "0"),
    "yes and no": create_flag_manifest("spoof", "no", "Yes"),
    "AI": create_flag_manifest("label", "Human", "AI"),
    "NeMo's path": CLEAN.replace("path", "audio_filepath"),
    "splits as sets": CLEAN.replace("train", "train_set").replace("test", "Test Data"),
    "short row": CLEAN.replace("en,\n", "en\n"),
}


@pytest.mark.parametrize("form", MANIFEST_VARIANTS)
def test_manifest_variants_give_the_clean_rows(read_rows, form):
    pd.testing.assert_frame_equal(read_rows(MANIFEST_VARIANTS[form]), read_rows(CLEAN))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_excel_encodings(read_rows, encoding):
    rows = read_rows(CLEAN, encoding)
    pd.testing.assert_frame_equal(rows, read_rows(CLEAN))
    assert len(rows.attrs["notes"]) == (encoding == "cp1252")


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("texts", [['"Come in', "she said", 'at last"'], ['"Yes," she said', "", '5" nails']])
def test_unescaped_quotes_in_transcripts_lose_no_row(read_rows, separator, texts):
    lines = zip(
        ["path", "real/b.wav", "real/José.wav", "fake/c.wav"],
        ["label", "real", '"real"', "fake"],
        ["text", *texts],
        strict=True,
    )
    assert read_rows("\n".join(map(separator.join, lines))).text.tolist() == texts


def test_letter_case_makes_no_second_group(read_rows):
    rows = read_rows("path,label,generator,gender\nreal/b.wav,real,,F\nfake/c.wav,fake,XTTS,f\ngone.wav,fake,xtts,M\n")
    assert (rows.generator.tolist(), rows.gender.tolist()) == (["", "XTTS", "XTTS"], ["F", "F", "M"])


cell = st.text(
    st.characters(categories=["L", "N", "P", "S"], exclude_characters="|") | st.sampled_from(' ,;"\n'), max_size=8
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(cell, min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_in_a_cell_survives(tmp_path, cells, separator):
    cells = [*(cell.replace(" \n", "\n") for cell in cells), "帘跟馈憨"]
    with (tmp_path / "table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(cells)])
    table = read_table(tmp_path / "table.csv", ["id"])
    assert table.columns["text"].to_pylist() == [cell.strip() for cell in cells]


def write_workbook(path, **sheets):
    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    relation = f'<Relationship Id="%s" Type="{kind}/%s" Target="%s"/>'
    relations = "".join(relation % (name, "worksheet", f"worksheets/{name}.xml") for name in sheets)
    sheet_elements = "".join(f'<sheet name="{name}" sheetId="{n}" r:id="{name}"/>' for n, name in enumerate(sheets, 1))
    with zipfile.ZipFile(path, "w") as book:
        data_directory = relation % ("r1", "officeDocument", "xl/workbook.xml")
        book.writestr("_rels/.rels", f"<Relationships>{data_directory}</Relationships>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{relations}</Relationships>")
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{sheet_elements}</sheets></workbook>')
        for name, rows in sheets.items():
            sheet = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{sheet}</sheetData></worksheet>")


def test_workbook(tmp_path):
    create_files(tmp_path, "a.wav", "b.wav")
    cells = [["My clips"], ["Path", "Label", "Speaker"], ["a.wav", 0, 12], ["b.wav", 1, "007"]]
    write_workbook(tmp_path / "manifest.xlsx", Clips=cells)
    assert read_user_data(tmp_path)[["label", "speaker"]].to_numpy().tolist() == [[0, "12"], [1, "007"]]
    write_workbook(tmp_path / "manifest.xlsx", Clips=[*cells, ["c.wav", 2]])
    with pytest.raises(ValueError, match="line 5: label '2'"):
        read_user_data(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace("clone", "maybe"), "line 6: label 'maybe' is not one of: real, bonafide"),
        (CLEAN.replace("NA", '"N\nA"').replace("clone", "-1"), "line 5: label '-1'"),
        (CLEAN.replace("clone", "0.1"), "line 4: label '0.1'"),
        (CLEAN.replace("clone", ""), "line 4: label is empty"),
        (CLEAN.replace("test", "holdout"), "line 4: split 'holdout'"),
        (CLEAN.replace("1.5", "1,5"), "line 2: there are more than 7 cells"),
        (CLEAN.replace("1.5", "1.5 s"), "line 2: seconds '1.5 s' is not a number"),
        (CLEAN.replace("NA", '"NA'), "line 3: a quote opens a cell"),
        (CLEAN.replace("lang", "Label"), "line 1: there are two label columns"),
        (CLEAN.replace(",real,", ",1,").replace(",clone,", ",0,"), "line 2: label '1' contradicts"),
        ("path,label\nreal/José.wav,0\nreal/b.wav,1\nfake/c.wav,0\n", "line 3: label '1' contradicts"),
        (CLEAN + "real/b.wav,fake\n", "line 5: path 'real/b.wav' was listed above with the other label"),
        (CLEAN.replace(".wav", ".mp3"), "line 2: there is no file .*José.mp3"),
        (CLEAN.replace("label", "colour"), "needs the columns path, label"),
        (create_flag_manifest("label", "TRUE", "FALSE"), "line 2: label 'TRUE' is not one of"),
        (create_flag_manifest("is_fake", "FALSE", "maybe"), "line 4: label 'maybe' is not one of"),
        (CLEAN.replace("split", "set").replace("test", "holdout"), "line 4: set 'holdout'"),
        ("path,label,a,b\nreal/b.wav,real,train,test\nfake/c.wav,fake,test,test\n", "a and b each look like the split"),
        ("path,label\n", "has a header but no rows"),
        ("", "is empty"),
        ("RIFF\0\0\0\1WAVE", "is not a text table"),
    ],
)
def test_errors_name_the_line(read_rows, text, message):
    with pytest.raises(ValueError, match=message):
        read_rows(text)


@pytest.mark.parametrize("word", [*LABEL_WORDS, "Bona Fide", "AI_generated"])
def test_every_label_word_in_a_directory_name_detects_swapped_numbers(read_rows, word):
    label = LABEL_WORDS.get(word, int(word.startswith("AI")))
    other_directory = "real" if label else "fake"
    with pytest.raises(ValueError, match=f"line 2: label '{1 - label}' contradicts"):
        read_rows(f"path,label\n{word}/a.wav,{1 - label}\n{other_directory}/b.wav,{label}\n")


@pytest.mark.parametrize("generator", ["HumanVoice", "Bona fide", "N/A"])
def test_real_row_has_no_generator(read_rows, generator):
    assert read_rows(f"path,label,generator\nreal/b.wav,real,{generator}\n").generator.tolist() == [""]


@pytest.mark.parametrize("name", ["Manifest.csv", "MANIFEST.CSV", "Metadata.csv"])
def test_table_in_a_directory_is_found_in_any_letter_case(tmp_path, name):
    create_files(tmp_path, "real/a.wav", "fake/b.wav")
    (tmp_path / name).write_text("file_name,label,split\nreal/a.wav,real,train\nfake/b.wav,fake,test\n")
    assert read_user_data(tmp_path).split.tolist() == ["train", "test"]


def test_cells_that_we_escaped_are_read_back_unchanged(tmp_path):
    create_files(tmp_path, "a.wav")
    cells = {"speaker": "+447700900123", "text": "- Allô", "snr_db": "-3", "quoted": "'=1", "plain": "'Tis"}
    write_csv(tmp_path / "manifest.csv", ["path", "label", *cells], [["a.wav", "real", *cells.values()]])
    assert read_user_data(tmp_path).loc[0, list(cells)].to_dict() == cells


def test_every_sheet_of_clips_is_read_and_its_name_gives_the_split(tmp_path):
    create_files(tmp_path, "a.wav", "b.wav", "c.wav")
    sheets = {
        "About": [["Collected in spring"]],
        "Training": [["path", "label", "speaker"], ["a.wav", "real", "ann"]],
        "Blank": [["path", "label"]],
        "test_set": [["is_real", "file"], ["FALSE", "b.wav"], ["TRUE", "c.wav"]],
    }
    write_workbook(tmp_path / "manifest.xlsx", **sheets)
    rows = read_user_data(tmp_path)
    assert rows[["label", "split", "speaker"]].to_numpy().tolist() == [
        [0, "train", "ann"], [1, "test", ""], [0, "test", ""],
    ]  # fmt: skip
    assert rows.attrs["notes"] == ["manifest.xlsx: left out About, for lack of paths and labels."]
    write_workbook(tmp_path / "manifest.xlsx", **sheets, More=[["path", "label"], ["a.wav", "?"]])
    with pytest.raises(ValueError, match="line 2 of sheet More: label"):
        read_user_data(tmp_path)


@pytest.mark.parametrize("heading", ["set", "Fold", "data_split", "use for"])
def test_split_is_found_under_any_heading(read_rows, heading):
    rows = read_rows(CLEAN.replace("split", heading))
    assert rows.split.tolist() == ["train", "validation", "test"]
    assert "is read as the split" in rows.attrs["notes"][0]


@pytest.mark.parametrize(
    ("heading", "cells", "splits"),
    [
        ("is_test", ["FALSE", "FALSE", "TRUE"], ["train", "train", "test"]),
        ("is_train", ["1", "1", "0"], ["train", "train", "test"]),
        ("set", ["A", "B", "B"], ["", "", ""]),
        ("text", ["test", "one", "two"], ["", "", ""]),
        ("notes", ["test", "", ""], ["", "", ""]),
        ("speaker", ["Val", "Dev", "Dev"], ["", "", ""]),
    ],
)
def test_only_a_column_of_splits_is_read_as_the_split(read_rows, heading, cells, splits):
    lines = ["path,label", "real/José.wav,real", "real/b.wav,real", "fake/c.wav,fake"]
    assert read_rows("\n".join(map(",".join, zip(lines, [heading, *cells], strict=True)))).split.tolist() == splits


@pytest.mark.parametrize("with_manifest", [False, True])
@pytest.mark.parametrize(
    "directories",
    [
        {"train_set": "train", "test_set": "test"},
        {"01 TrainingData": "train", "02 devset": "validation", "03 testSet": "test"},
        {"ASVspoof2019_LA_dev": "validation", "ASVspoof2019_LA_eval": "test", "ASVspoof2019_LA_train": "train"},
        {"my_test_project/train": "train", "my_test_project/test-clean": "test"},
        {"Val Kilmer": "", "train station": "", "contest": "", "latest": ""},
    ],
)
def test_directories_named_for_splits_are_kept_apart(tmp_path, directories, with_manifest):
    clips = {f"{directory}/real/a.wav": split for directory, split in directories.items()}
    create_files(tmp_path, *clips)
    if with_manifest:
        (tmp_path / "manifest.csv").write_text("".join(f"{clip},real\n" for clip in clips))
    rows = read_user_data(tmp_path)
    assert dict(zip(rows.path, rows.split, strict=True)) == {str(tmp_path / clip): clips[clip] for clip in clips}


def test_real_speech_from_some_corpus_test_directory_is_not_separated_from_the_clones(tmp_path):
    create_files(tmp_path, "real/test-clean/a.wav", "fake/xtts/a.wav")
    rows = read_user_data(tmp_path)
    assert rows.split.tolist() == ["", ""]
    assert rows.attrs["notes"][0].startswith("test-clean is not held out")


@pytest.mark.parametrize(
    ("manifest_paths", "present", "expected"),
    [
        (["C:/d/real/a.wav", "C:/d/xtts/001.opus"], ["real/a.wav", "001.opus"], ["real/a.wav", None]),
        (["a.wav", "C:/d/xtts/001.opus"], ["a.wav", "001.opus"], ["a.wav", None]),
        (["C:/d/real/1.wav", "C:/d/xtts/wavs/1.wav"], ["real/1.wav", "wavs/1.wav"], ["real/1.wav", None]),
        (["a.wav", "C:/f5/wavs/1.wav", "C:/xtts/wavs/1.wav"], ["a.wav", "wavs/1.wav"], ["a.wav", None, None]),
        (["C:/d/1.wav", "c:/D/xtts/1.wav"], ["1.wav", "xtts/1.wav"], ["1.wav", "xtts/1.wav"]),
        (["C:/renamed/1.wav", "C:/renamed/2.wav"], ["1.wav", "2.wav"], ["1.wav", "2.wav"]),
        (["C:/me/Clips/1.wav"], ["1.wav"], ["1.wav"]),
    ],
)
@pytest.mark.parametrize("system", ["windows", "posix"])
def test_path_from_another_machine_resolves_to_its_own_file_or_none(
    tmp_path, manifest_paths, present, expected, system
):
    data_directory = tmp_path / "clips"
    create_files(data_directory, *present)
    text = "".join(f"{path},real\n" for path in manifest_paths)
    text = text.replace("/", "\\") if system == "windows" else re.sub("(?i)c:", "/mnt", text)
    (data_directory / "manifest.csv").write_text(text)
    paths = map(Path, read_user_data(data_directory).path)
    assert [path.relative_to(data_directory).as_posix() if path.exists() else None for path in paths] == expected


def test_file_missing_from_a_local_directory_is_not_replaced_by_a_namesake(tmp_path):
    create_files(tmp_path, "corpus/wavs/1.wav", "lists/wavs/2.wav")
    paths = [str(tmp_path / "corpus/wavs" / name) for name in ("1.wav", "2.wav")]
    (tmp_path / "lists/manifest.csv").write_text("".join(f"{path},real\n" for path in paths))
    assert read_user_data(tmp_path / "lists").path.tolist() == paths


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("columns", list(itertools.permutations(["path", "split", "label"])), ids=" ".join)
def test_headerless_list_has_path_split_and_label_in_any_order(read_rows, separator, columns):
    clips = [{"path": "real/b.wav", "split": "dev", "label": "bonafide"}]
    clips.append({"path": "fake/c.wav", "split": "Test", "label": "fake"})
    rows = read_rows("\n".join(separator.join(clip[name] for name in columns) for clip in clips))
    assert rows[["label", "split"]].to_numpy().tolist() == [[0, "validation"], [1, "test"]]


def test_headerless_list_may_have_trailing_separators(read_rows):
    assert read_rows("real/b.wav,test,real,,\nfake/c.wav,test,fake,,\n").label.tolist() == [0, 1]


def test_audio_folder_is_read_from_its_metadata(tmp_path):
    create_files(tmp_path, "data/a.wav", "data/b.wav", "data/unlisted.wav")
    (tmp_path / "metadata.csv").write_text("file_name,label,speaker\ndata/a.wav,real,ann\ndata/b.wav,fake,bob\n")
    rows = read_user_data(tmp_path)
    assert rows[["path", "label", "speaker"]].to_numpy().tolist() == [
        [str(tmp_path / "data/a.wav"), 0, "ann"], [str(tmp_path / "data/b.wav"), 1, "bob"],
    ]  # fmt: skip
    assert rows.attrs["notes"] == ["Left out 1 audio files that the metadata does not list, such as data/unlisted.wav."]


def test_audio_folder_may_have_metadata_in_each_split_directory(tmp_path):
    create_files(tmp_path, "data/train/a.wav", "data/test/a.wav", "data/test/b.wav")
    (tmp_path / "data/train/metadata.jsonl").write_text('{"file_name": "a.wav", "label": "fake", "attack": "xtts"}')
    (tmp_path / "data/test/metadata.csv").write_text("file_name,label,attack,age\na.wav,fake,xtts,9\nb.wav,fake,f5,8")
    assert read_user_data(tmp_path)[["split", "generator", "unseen", "age"]].to_numpy().tolist() == [
        ["test", "xtts", False, "9"], ["test", "f5", True, "8"], ["train", "xtts", False, ""],
    ]  # fmt: skip


def test_labelled_directory_ignores_metadata_without_labels(tmp_path):
    create_files(tmp_path, "real/a.wav", "fake/b.wav")
    (tmp_path / "metadata.csv").write_text("file_name,transcription\nreal/a.wav,Hello\n")
    assert read_user_data(tmp_path).label.tolist() == [0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject file names that are not Unicode")
@pytest.mark.parametrize("has_manifest", [False, True])
@pytest.mark.parametrize("directory_name", [b"clips", b"enqu\xeate"])
def test_file_names_that_are_not_utf8_are_readable(tmp_path, monkeypatch, has_manifest, directory_name):
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "data"))
    directory = tmp_path / os.fsdecode(directory_name)
    names = [b"real/caf\xe9 cr\xe8me.wav", b"real/plain.wav", b"fake/\xe9t\xe9/a.wav"]
    create_files(directory, *map(os.fsdecode, names), os.fsdecode(b"r\xe9sum\xe9.txt"))
    for name in names:
        (directory / os.fsdecode(name)).write_bytes(name)
    if has_manifest:
        (directory / "manifest.csv").write_bytes(b"".join(name + b"," + name[:4] + b"\n" for name in names))
    rows = read_user_data(directory)
    assert [Path(path).read_bytes() for path in rows.path] == names
    assert Path(rows.path[0]).name == "caf%E9 cr%E8me.wav"
    assert ("read as cp1252" if has_manifest else "r%E9sum%E9.txt") in " ".join(rows.attrs["notes"])
    pd.testing.assert_frame_equal(read_user_data(directory), rows)


def test_notes_name_no_directory_above_the_data(tmp_path):
    directory = tmp_path / "o'brien" / "Smith, J (case 12)"
    create_files(directory, "real/a.wav", "misc/b.wav", "notes.txt")
    notes = read_user_data(directory).attrs["notes"]
    paths = [directory / "real/a.wav", "/Users/o'brien/acme/test/gone.wav", "C:\\Smith, J\\acme\\lost.wav"]
    pd.DataFrame({"path": [*paths, paths[0]], "label": "real"}).to_csv(directory / "manifest.csv", index=False)
    notes += read_user_data(directory).attrs["notes"]
    assert len(notes) == 5
    assert not re.search("brien|Smith|acme", " ".join(notes))


@pytest.mark.parametrize("separator", [";", "\t", "|", " "])
def test_scores_without_a_header_may_have_decimal_commas(tmp_path, separator):
    (tmp_path / "scores").write_text("c0;2,51\nc1;-0,5\nc2;3\n".replace(";", separator))
    table = read_table(tmp_path / "scores", ["id", "score"], layouts={r"\S+ [-,\d]+": "id score"})
    assert (table.columns["id"].to_pylist(), table.parse_numbers("score").tolist()) == (
        ["c0", "c1", "c2"],
        [2.51, -0.5, 3],
    )


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_parquet_and_json_lines_give_the_clean_rows(read_rows, tmp_path, suffix):
    clean = read_rows(CLEAN)
    path = tmp_path / f"clips.{suffix}"
    rows = clean.assign(is_real=clean.label == 0, split=clean.split.astype("category")).drop(columns="label")
    rows = rows.rename(columns={"path": "audio_filepath"}).set_axis([7, 3, 5])
    rows.to_parquet(path) if suffix == "parquet" else rows.to_json(path, orient="records", lines=True)
    pd.testing.assert_frame_equal(read_manifest(path), clean)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"clips.{suffix} can't be read"):
        read_manifest(path)


def test_datasets_table_gives_its_audio_and_its_labels_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "data"))
    create_files(tmp_path, "a.wav")
    features = {"speech": {"_type": "Audio"}, "label": {"names": ["fake", "real"], "_type": "ClassLabel"}}
    columns = {
        "path": ["/gone/a.wav", "/gone/b.wav"],
        "speech": [{"bytes": None, "path": "a.wav"}, {"bytes": b"sound", "path": "../../a.wav"}],
        "spans": [None, [[0.5, 1.0]]],
    }

    def save(labels):
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.table(columns | {"label": labels}, metadata=metadata), tmp_path / "manifest.parquet")

    save([1, 0])
    rows = read_user_data(tmp_path)
    assert (rows.label.tolist(), rows.spans.tolist()) == ([0, 1], ["", "[[0.5, 1.0]]"])
    assert rows.path[0] == str(tmp_path / "a.wav")
    assert Path(rows.path[1]).is_relative_to(tmp_path / "data") and Path(rows.path[1]).read_bytes() == b"sound"
    assert Path(rows.path[1]).name == "a.wav"
    save([1, -1])
    with pytest.raises(ValueError, match="line 2: label is empty"):
        read_user_data(tmp_path)


def test_missing_and_repeated_files_stay_and_are_noted(read_rows):
    rows = read_rows("real/b.wav,real\ngone.wav,fake\nreal/b.wav,real\n")
    assert rows.label.tolist() == [0, 1, 0]
    missing, repeated = rows.attrs["notes"]
    assert "1 of 3 rows name a missing file, first on line 2" in missing
    assert "already listed, first on line 3" in repeated


def test_published_voice_note_manifest_points_at_the_voice_notes(read_rows, tmp_path):
    (row,) = read_rows("path,label,vn_path,aug\nfleurs/a.wav,0,real/b.wav,opus\n").itertuples()
    assert (row.path, row.condition) == (str(tmp_path / "real/b.wav"), "opus")


def test_labelled_directory(tmp_path):
    data_directory = tmp_path / "fake" / "test"
    create_files(data_directory, "Training/Real/a.WAV", "spoof/dev/xtts/b.opus", "clone/c.mp3", "misc/d.wav")
    create_files(data_directory, "clone/._c.mp3", "clone/notes.txt", "__MACOSX/clone/c.mp3")
    (data_directory / "clone/loop").symlink_to(data_directory)
    rows = read_user_data(data_directory)
    assert rows[["label", "split", "folder"]].to_numpy().tolist() == [
        [0, "train", "Training/Real"],
        [1, "", "clone"],
        [1, "validation", "spoof/dev/xtts"],
    ]
    assert [note.rpartition(" ")[2] for note in rows.attrs["notes"]] == ["misc/d.wav.", "clone/loop."]
    assert "Left out 2 files not named as audio" in rows.attrs["notes"][1]
    with pytest.raises(ValueError, match="no audio in a real/ or clone/"):
        read_user_data(data_directory / "misc")
    with pytest.raises(ValueError, match="Real is named both real and clone"):
        read_user_data(tmp_path)


def test_unseen_is_decided_by_generator_or_else_by_speaker():
    cases = [
        ("train", "a", "ann", False),
        ("test", "a", "bob", False),
        ("test", "b", "ann", True),
        ("train", "Glow-TTS", "ann", False),
        ("test", "glowtts", "bob", False),
        ("test", "glowtts++", "ann", True),
        ("test", "语音", "ann", True),
        ("test", "Unknown", "ANN", False),
        ("test", None, "None", False),
        ("test", None, "ann", False),
        ("test", None, "bob", True),
        ("test", None, None, False),
    ]
    rows = pd.DataFrame(cases, columns=["split", "generator", "speaker", "expected"]).assign(path="x", label=0)
    assert validate_rows(rows).unseen.tolist() == rows.expected.tolist()
    with pytest.raises(ValueError, match="label is '2'"):
        validate_rows(rows.assign(label=2))
