import pytest

from packing.media import kinds
from packing.media.files import AbsolutePath
from packing.media.references import located
from tests.prepare.readers.helpers import fields, write

IMAGE = {"type": "image"}
ANSWER = {"role": "assistant", "content": "A"}


def text(words):
    return {"type": "text", "text": words}


def llava(question, **more):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A"}], **more}


def captioned(path, caption, prompt="Describe this image in one sentence."):
    user = {"role": "user", "content": [IMAGE, text("\n" + prompt)]}
    return {"messages": [user, {"role": "assistant", "content": caption}], "images": [str(path)]}


def test_placeholders_become_parts_in_order(recognise, tmp_path):
    row = recognise(llava("<image>\nor <image>?", images=["a.png", "/b.png"]))
    assert row["messages"] == [{"role": "user", "content": [IMAGE, text("\nor "), IMAGE, text("?")]}, ANSWER]
    assert row["images"] == [str(tmp_path / "a.png"), "/b.png"]
    assert [isinstance(path, AbsolutePath) for path in row["images"]] == [False, True]


@pytest.mark.parametrize(
    ("record", "counts"),
    [
        (llava("<image><image>", image="a.png"), "2 image placeholder.* 1 image"),
        (llava("what is <image> here", image=None), "nothing in the row fills its <image>"),
        (llava("<image>\nQ"), "nothing in the row fills its <image>"),
    ],
)
def test_placeholders_and_images_must_agree_in_number(recognise, record, counts):
    with pytest.raises(ValueError, match=counts):
        recognise(record)


def test_the_word_in_a_file_without_images_stays_text(recognise):
    assert recognise(llava("SVG has an <image> tag"))["messages"][0]["content"] == "SVG has an <image> tag"
    assert "images" not in recognise(llava("<image>\nQ", image="a.png"), columns={"images": None})


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}},
        {"type": "image", "source": {"type": "base64", "data": "UE5H"}},
        {"type": "image", "image": {"bytes": "UE5H", "path": "a.png"}},
    ],
)
def test_an_image_inside_a_part_moves_to_the_list(recognise, part):
    row = recognise({"messages": [{"role": "user", "content": [part, text("Q")]}, ANSWER]})
    assert row == {"messages": [{"role": "user", "content": [IMAGE, text("Q")]}, ANSWER], "images": [b"PNG"]}


@pytest.mark.parametrize("url", ["https://example.com/a.png", "zip://a.png::s3://b/a.zip", "a::http://localhost/a.png"])
def test_a_row_cannot_send_us_to_any_site(recognise, url):
    with pytest.raises(ValueError, match="is a URL"):
        recognise(llava("<image>", image=url))


@pytest.mark.parametrize(("url", "root"), [("s3://b/a.png", "/data"), ("http://localhost/a.png", "http://localhost/x")])
def test_object_stores_and_the_sources_own_site_are_allowed(url, root):
    assert located(kinds.IMAGE, url, root) == url


def test_a_question_about_an_image_gets_it_in_front(recognise, tmp_path):
    assert recognise({"image": "a.png", "question": "Q", "answer": "A"}) == captioned(tmp_path / "a.png", "A", "Q")


@pytest.mark.parametrize(
    ("name", "content", "folder"),
    [
        ("metadata.csv", 'file_name,caption_0\na.jpg,A dog .\nb.jpg,""" Hi , "" it says"\n', "."),
        ("captions.txt", 'image,caption\na.jpg,A dog .\nb.jpg,""" Hi , "" it says"\n', "Images"),
        ("Flickr8k.token.txt", 'a.jpg#0\tA dog .\nb.jpg#4\t" Hi , " it says\n', "Flicker8k_Dataset"),
    ],
)
def test_the_three_flickr8k_layouts_give_the_same_rows(tmp_path, name, content, folder):
    root = write(tmp_path / folder / "a.jpg", "").parent
    expected = [captioned(root / "a.jpg", "A dog ."), captioned(root / "b.jpg", '" Hi , " it says')]
    assert fields(write(tmp_path / name, content)) == expected


def test_the_prompt_and_the_image_folder_can_be_given(recognise, tmp_path):
    for folder in "xy":
        write(tmp_path / folder / "a.jpg", "")
    record = {"image": "a.jpg", "caption": "C"}
    with pytest.raises(ValueError, match="choose one with `image_root`"):
        recognise(record)
    assert recognise(record, prompt="P", image_root=tmp_path / "y") == captioned(tmp_path / "y/a.jpg", "C", "P")


def test_further_captions_are_not_dropped_quietly(recognise):
    assert recognise({"file_name": "a.jpg", "caption_0": "C", "caption_1": "D"})["meta"] == {"caption_1": "D"}
    with pytest.raises(ValueError, match=r"2 captions.*captions\.0"):
        recognise({"image": "a.jpg", "captions": ["C", "D"]})


@pytest.mark.parametrize(("row", "reason"), [("a.jpg,", "no caption"), (",C", "names no image")])
def test_half_a_caption_row_is_broken(tmp_path, row, reason):
    with pytest.raises(ValueError, match=f"line 2: .*{reason}"):
        fields(write(tmp_path / "metadata.csv", f"file_name,caption_0\n{row}\n"))


def test_file_name_beside_text_is_an_image_only_when_it_names_one(recognise, tmp_path):
    assert recognise({"file_name": "a.jpg", "text": "T"}) == captioned(tmp_path / "a.jpg", "T")
    assert recognise({"file_name": "a.pdf", "text": "T"}) == {"text": "T", "meta": {"file_name": "a.pdf"}}


def test_space_around_a_caption_and_its_image_is_removed(recognise, tmp_path):
    assert recognise({"file_name": " a.jpg ", "caption_0": " C \n"}) == captioned(tmp_path / "a.jpg", "C")
