"""`--data` on folders of images, CSV files and arrays, as people keep them."""

import csv
import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import refused
from PIL import Image
from torch import nn

import wlab
from wlab.launch.data_option import csv_files, first_reading
from wlab.launch.data_option.fitting import fit
from wlab.launch.data_option.reading import read
from wlab.launch.model_file import ModelFile
from wlab.launch.replay import replay
from wlab.storage.database import DATABASE

SHADES = {"dark": 20, "light": 230}


def load(source, label_column=None, file=None):
    return fit(read(source, label_column), file)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, image=20, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.new("L", (4, 4), image) if isinstance(image, int) else image).save(path, **options)


def classes(pattern, each=2):
    """`pattern` has {} for the class, or else the classes go inside it."""
    for name, shade in SHADES.items():
        for i in range(each):
            save(f"data/{pattern.format(name) if '{}' in pattern else f'{pattern}/{name}'}/{i}.png", shade)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())
    return path


def shades(dataset):
    return [(round(255 * float(dataset[i][0].mean())), dataset[i][1]) for i in range(len(dataset))]


def said(splits):
    return "\n".join(splits.remarks)


def table(splits):
    return [tensor.tolist() for tensor in splits.train.tensors]


def for_model(source, model, **parts):
    return load(source, file=ModelFile(model, **parts))


@pytest.mark.parametrize(
    ("train", "held_out", "left_out"),
    [
        ("Training", "Testing", None),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred"),
        ("archive/set/train_set", "archive/set/Val", "archive/set/test_set"),
        ("trainSet", "validation data", None),
        ("{}/train", "{}/test", None),
        (".", "test", None),
        ("images", "test", None),
        ("set/train", "set/test", None),
        ("archive", None, None),
        ("train", None, None),
    ],
)
def test_splits_and_wrappers_are_not_classes(train, held_out, left_out):
    classes(train)
    for pattern, each in ((held_out, 1), (left_out, 3)):
        if pattern:
            classes(pattern, each)
    splits = load("data")
    assert splits.class_names == ["dark", "light"]
    assert shades(splits.train) == [(20, 0), (20, 0), (230, 1), (230, 1)]
    assert shades(splits.eval) == [(20, 0), (230, 1)] if held_out else splits.eval is None
    assert not left_out or left_out in said(splits)


@pytest.mark.parametrize("names", [["bus", "train"], ["invalid", "valid"], ["only"]])
def test_a_class_may_have_the_name_of_a_split(names):
    for name in names:
        save(f"data/{name}/1.png")
    assert load("data").class_names == names


@pytest.mark.parametrize("unlabelled", ["test", "test/test", "val/images"])
def test_an_unlabelled_split_is_left_out(unlabelled):
    classes("train")
    save(f"data/{unlabelled}/1.png")
    splits = load("data")
    assert splits.eval is None and f"data/{unlabelled.split('/')[0]} is left out" in said(splits)


def test_clutter_is_passed_over_and_other_files_are_mentioned():
    classes(".", 1)
    save("data/dark/a.JFIF", format="JPEG")
    for path in ("dark/.ipynb_checkpoints/0.png", "__MACOSX/dark/0.png", "dark/._0.png", "cover.png"):
        save(f"data/{path}")
    for path in ("dark/Thumbs.db", "dark/b.heic", "light/empty.jpg"):
        write(f"data/{path}", "")
    save("elsewhere/0.png")
    Path("data/light/linked").symlink_to("../../elsewhere")
    Path("data/light/loop").symlink_to("..")
    splits = load("./data/")
    expected = ["dark/0.png", "dark/a.JFIF", "light/0.png", "light/linked/0.png"]
    assert splits.train.sources == [f"data/{path}" for path in expected]
    assert all(word in said(splits) for word in ("b.heic", "empty.jpg", "1 image outside"))
    assert "Thumbs" not in said(splits)


def test_folders_that_cannot_be_trained_on_are_refused():
    save("flat/train/1.png")
    save("flat/test/1.png")
    with refused("invalid_data", "no labels"):
        load("flat")
    classes("val")
    classes("test")
    with refused("invalid_data", "no training folder"):
        load("data")
    save("data/train/a/1.png")
    with refused("invalid_data", "'dark'.*same names"):
        load("data")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_background_shows(mode, ink):
    if mode == "P":
        image = Image.new("P", (4, 4), 0)
        image.putpalette([ink] * 6)
        image.info["transparency"] = 0
    else:
        image = Image.new(mode, (4, 4), (ink,) * (len(mode) - 1) + (0,))
    image.putpixel((0, 0), 1 if mode == "P" else (ink,) * (len(mode) - 1) + (255,))
    save("data/a/1.png", image)
    assert load("data").train[0][0][0, 0, :2].tolist() == [ink / 255, 1 - ink / 255]


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (np.float32, (0.25, 0.75), (0.25, 0.75)),
        (np.float32, (51, 204), (0.2, 0.8)),
        (np.float32, (-1000, 3000), (0, 1)),
        (np.float32, (1e-6, 2e-6), (0, 1)),
        (np.float32, (np.nan, 0.5), (0, 0.5)),
        (np.uint16, (13107, 65535), (0.2, 1)),
        (np.uint16, (819, 4095), (0.2, 1)),
        (np.int32, (-5, 10**6), (0, 1)),
    ],
)
def test_deep_images_share_one_range(dtype, values, expected):
    for name, value in zip("ab", values):
        save(f"data/{name}/1.TIF", Image.fromarray(np.full((4, 4), value, dtype)))
    train = load("data").train
    assert [float(train[i][0].mean()) for i in (0, 1)] == pytest.approx(expected, abs=1e-6)


def test_images_get_the_channels_that_the_model_takes():
    save("data/a/1.tif", Image.new("CMYK", (4, 4), (0, 255, 255, 0)))
    assert load("data").train[0][0][:, 0, 0].tolist() == [1, 0, 0]
    assert for_model("data", nn.Conv2d(1, 2, 1)).train[0][0].shape == (1, 4, 4)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,label\n1.5,2,cat\n3,4,dog\n",
        "\ufeffA ; B ; Label\r\n1,5 ; 2 ; cat\r\n\r\n3;4;dog\r\n;;\r\n",
        'Target\ta\tb\n"cat"\t1.5\t2\n# a note, with commas, in it\ndog\t3\t4',
        'Pets,,,,\nMay,,,,\n,a,b,note,kind\n0,1.5,2,"x,\ny",cat\n1,3,4,z,dog\n',
        "sep=;\na;b;class;\n1.5;2;cat;\n3;4;dog;\n",
        "# a,b,label\n1.5,2,cat\n3,4,dog\n",
        "1.5,2,cat\n3,4,dog\n",
        "1.5  2 cat\n3  4 dog\n",
        "0,1,label\n1.5,2,cat\n3,4,dog\n9,9,\n",
        "#,a,b,label\n1,1.5,2,cat\n2,3,4,dog\n",
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(text):
    splits = load(write("t.csv", text))
    assert (table(splits), splits.class_names) == ([[[1.5, 2], [3, 4]], [0, 1]], ["cat", "dog"])


@pytest.mark.parametrize("cell", ["1 234,5", "1.234,5", "1,234.5", "1'234.5", "1\u202f234.5", "1.2345E+3"])
def test_numbers_as_spreadsheets_write_them(cell):
    assert table(load(write("t.csv", f"a;label\n{cell};x\n")))[0] == [[1234.5]]


@pytest.mark.parametrize("text", ["0,1,cat\n0.5,2,cat\n1,1,dog\n", "red,cat\nred,dog\nblue,cat\n"])
def test_a_first_row_of_data_is_not_taken_for_a_header(text):
    assert len(load(write("t.csv", text)).train) == 3


def test_a_row_of_pixels_becomes_an_image_for_a_model_that_takes_images():
    path = write("t.csv", "label," + ",".join(f"p{i}" for i in range(16)) + "\n1" + ",255" * 16)
    assert for_model(path, nn.Conv2d(1, 2, 4)).train[0][0].equal(torch.ones(1, 4, 4))


def test_random_tables_read_back_as_they_were_written():
    rng = random.Random(0)
    words = ["cat", "a, b", 'say "hi"', "x;y", "two\nlines", "größe", "#1", "a\tb"]
    for _ in range(150):
        delimiter, width = rng.choice(",;\t|"), rng.randint(1, 5)
        numbers = [[rng.randint(-4000, 4000) / 4 for _ in range(width)] for _ in range(rng.randint(2, 9))]
        labels, at = [rng.choice(words) for _ in numbers], rng.randint(0, width)
        point = "," if delimiter == ";" and rng.random() < 0.5 else "."
        rows = [[f"f{i}" for i in range(width)], *([str(n).replace(".", point) for n in row] for row in numbers)]
        for row, label in zip(rows, [rng.choice(["label", "LABEL", " Target "]), *labels]):
            row.insert(at, label)
        with open("t.csv", "w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
            quoting, end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
            for row in rows:
                file.write(rng.choice(["", "", end, f"# a note{end}"]))
                csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=end).writerow(row)
        splits = load("t.csv")
        inputs, targets = table(splits)
        assert (inputs, [splits.class_names[i] for i in targets]) == (numbers, labels), Path("t.csv").read_text()
        assert splits.train.sources == [f"t.csv:{i}" for i in range(len(labels))]


def test_ids_splits_gaps_and_text_columns():
    rows = ["7,1,red,0,train", "8,NA,blue,1,Train", "9,3,red,1,train", "10,5,red,,train", "11,,green,0,val"]
    path = write("t.csv", "\n".join(["PassengerId,age,colour,label,split", *rows, "12,1,red,0,test"]))
    splits = load(path)
    assert table(splits) == [[[1], [2], [3]], [0, 1, 1]]
    assert (splits.train.sources, splits.eval.sources) == (["t.csv:7", "t.csv:8", "t.csv:9"], ["t.csv:11"])
    assert all(word in said(splits) for word in ("PassengerId", "colour", "2 missing values", "line 5", "'test'"))
    wide = for_model(path, nn.Linear(3, 2))
    assert (table(wide)[0], wide.eval[0][0].tolist()) == ([[1, 0, 1], [2, 1, 0], [3, 0, 1]], [2, 0, 0])


def test_a_folder_of_tables():
    write("data/archive/train.csv", "won,a,b\n0,1,2\n1,3,4\n")
    write("data/archive/test.csv", "a,b\n1,2\n")
    write("data/archive/sample_submission.csv", "id,won\n1,0\n")
    splits = load("data")
    assert (table(splits), splits.eval) == ([[[1, 2], [3, 4]], [0, 1]], None)
    assert "test.csv, since it has no labels" in said(splits)
    write("data/archive/test.csv", "B,A,Won\n6,5,1\n")
    splits = load("data", "WON")
    assert (splits.eval[0][0].tolist(), splits.eval.sources) == ([5, 6], ["data/archive/test.csv:0"])


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("", "no table"),
        ("a,label\n", "no rows"),
        ("a,b,label\n1,2,0\n1,0\n", "Line 3.*2 cells"),
        ("a,label\n1,0\n1,2,0\n1,1\n", "Line 3.*3 cells"),
        ('a,label\n1,"x\n2,y\n', "Line 2.*quote"),
        ("a,A,label\n1,2,0\n", "two columns"),
        ('a,label\n"1,234",0\n', "Line 2.*'1,234'"),
        ("a,label\n" + "".join(f"{i},0\n" for i in range(20)) + "3 kg,1\n", "Line 22.*'3 kg'"),
        ("a,label\ninf,0\n", "Line 2.*'inf'"),
        ("a,label\n1,\n", "no labels"),
        ("text,label\nso good,1\nso bad,0\n", "token ids"),
        ("path,label\na.png,cat\n", "Line 2.*a.png"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(text, mention):
    with refused("invalid_data", mention):
        load(write("t.csv", text))


def test_other_refusals_of_tables(monkeypatch):
    with refused("invalid_value", "kind.*a, label", kind=wlab.UsageError):
        load(write("t.csv", "a,label\n1,0\n"), "kind")
    with refused("conflicting_options", "label-column", kind=wlab.UsageError):
        load("digits", "kind")
    Path("t.csv").write_text("a,label\n1,é\n", encoding="utf-16")
    with refused("invalid_data", "UTF-8"):
        load("t.csv")
    monkeypatch.setattr(csv_files, "MAX_CSV_BYTES", 3)
    with refused("limit_exceeded", "256 MiB"):
        load("t.csv")


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("path,label\n", "images/{}.png"),
        ("File Name,label\n", ".\\images\\{}.PNG"),
        ("path,label\n", "data/images/{}.png"),
        ("path,label\n", "C:\\Users\\me\\images\\{}.png"),
        ("id,label\n", "{}"),
        ("", "{}.png"),
    ],
)
def test_a_list_finds_its_images(header, cell):
    save("data/images/1.png", 20)
    save("data/images/2.png", 230)
    write("data/labels.csv", header + "".join(f"{cell.format(i)},{c}\n" for i, c in ((2, "b"), (1, "a"), (3, "a"))))
    for source in ("data", "data/labels.csv"):
        splits = load(source)
        assert shades(splits.train) == [(230, 1), (20, 0)]
        assert splits.train.sources == ["data/images/2.png", "data/images/1.png"]
        assert "1 row whose image is missing" in said(splits)


def test_a_name_in_two_folders_is_told_by_the_split_or_refused():
    for split, shade in (("train", 20), ("test", 230)):
        save(f"data/{split}_images/1.png", shade)
        write(f"data/{split}.csv", "image,label\n1.png,0\n")
    splits = load("data")
    assert (shades(splits.train), shades(splits.eval)) == ([(20, 0)], [(230, 0)])
    save("data/train_extra/1.png")
    with refused("invalid_data", "train_extra.*train_images"):
        load("data/train.csv")


@pytest.mark.parametrize(
    ("labels", "outputs", "parts", "expected", "names"),
    [
        ([0, 2, 1], 3, {}, torch.tensor([0, 2, 1]), None),
        ([1, 3, 2], 3, {}, torch.tensor([0, 2, 1]), ["1", "2", "3"]),
        ([1, 3, 2], 10, {"step": print}, torch.tensor([1, 3, 2]), None),
        ([-1, 1, 1], 1, {}, torch.tensor([0, 1, 1]), ["-1", "1"]),
        ([20, 35, 61], 1, {}, torch.tensor([20.0, 35, 61]), None),
        ([0, 2, 1], 1, {"loss": nn.MSELoss()}, torch.tensor([[0.0], [2], [1]]), None),
        ([0, 1, 1], 1, {"loss": nn.BCEWithLogitsLoss()}, torch.tensor([[0.0], [1], [1]]), None),
        ([0, 1, 1], 1, {"step": print}, torch.tensor([0.0, 1, 1]), None),
    ],
)
def test_whole_number_floats_are_classes_or_values_as_the_model_needs(labels, outputs, parts, expected, names):
    np.savez("a.npz", x=np.ones((3, 1)), y=np.array(labels, float))
    write("a.csv", "x,y\n" + "".join(f"1,{label}.0\n" for label in labels))
    for source in ("a.npz", "a.csv"):
        splits = for_model(source, nn.Linear(1, outputs), **parts)
        torch.testing.assert_close(splits.train.tensors[1], expected)
        assert splits.class_names == names


def test_more_classes_than_outputs_are_refused():
    with refused("invalid_data", "3 classes.*2 outputs"):
        for_model(write("t.csv", "x,label\n1,a\n2,b\n3,c\n"), nn.Linear(1, 2))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_token_ids_stay_whole_for_an_embedding(dtype):
    tokens = np.arange(12).reshape(3, 4)
    np.savez("a.npz", x=tokens.astype(dtype), y=tokens[:, ::-1].astype(dtype))
    inputs, targets = for_model("a.npz", nn.Sequential(nn.Embedding(12, 2), nn.Linear(2, 12))).train.tensors
    assert (inputs.dtype, targets.dtype, inputs.tolist()) == (torch.int64, torch.int64, tokens.tolist())
    assert for_model("a.npz", nn.Linear(4, 4)).train.tensors[0].dtype == torch.float32


def test_trying_the_model_changes_nothing():
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(), nn.Linear(4, 2))
    before = torch.get_rng_state()
    assert for_model(write("t.csv", "x,label\n1,5\n2,6\n"), model).class_names == ["5", "6"]
    assert torch.equal(before, torch.get_rng_state()) and model.training and model[0].has_uninitialized_params()


def test_a_table_trains_resumes_and_replays_with_its_label_column(serve):
    source = write("t.csv", "kind,a,b\n" + "".join(f"{'xy'[i % 2]},{i % 2},{i}\n" for i in range(8)))
    run = serve("model = nn.Linear(2, 2)", data=source, label_column="Kind")
    assert (run.step(2).step, run.sample(1).label_name) == (2, "y")
    with refused("run_incompatible", "label-column Kind"):
        serve(data=source, label_column="a")
    run = serve(data=source)
    assert (run.step(1).step, run.sample(1).label_name) == (3, "y")
    run.close()
    assert replay(run.run_dir).same


def test_a_model_that_does_not_fit_is_told_how_the_data_was_read(serve):
    with refused("user_code_failed", "1 column of numbers"):
        serve("model = nn.Linear(5, 2)", data=write("t.csv", "a,label\n1,0\n2,1\n"))


@pytest.mark.parametrize(("folders", "differs"), [(("Training", "Testing"), True), (("train", "test"), False)])
def test_a_run_that_stores_no_reading_keeps_the_first(serve, folders, differs):
    for folder in folders:
        classes(folder)
    run = serve("model = nn.Linear(16, 2)", data="data", data_reading=1)
    run.step(2)
    run.close()
    with closing(sqlite3.connect(run.run_dir / DATABASE)) as db, db:
        assert json.loads(db.execute("SELECT value FROM meta WHERE key = 'data_reading'").fetchone()[0]) == 1
        db.execute("DELETE FROM meta WHERE key = 'data_reading'")
    run = serve(data="data")
    assert run.state.class_names == (["Testing", "Training"] if differs else ["dark", "light"])
    assert any("old reading" in remark for remark in run.host.remarks) == differs
    run.close()
    replayed = replay(run.run_dir)
    assert replayed.same and any("old reading" in warning for warning in replayed.warnings) == differs


def test_the_readings_differ_in_one_transparent_image():
    classes(".")
    save("data/light/2.png", Image.new("LA", (4, 4), (0, 255)))
    assert first_reading.difference(first_reading.load("data"), load("data")) is None
    save("data/light/3.png", Image.new("LA", (4, 4), (0, 9)))
    assert first_reading.difference(first_reading.load("data"), load("data"))
