import gzip
import io

import numpy as np
import pytest

from packing.cli.length_files import holds_lengths, read_lengths

LENGTHS = [7, 7, 120, 1500]


@pytest.fixture
def read(tmp_path):
    def read(content, name="lengths.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_lengths(path).tolist() if holds_lengths(path) else None

    return read


def saved(save, array, **options):
    save(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "7\n7\n120\n1500\n",
        "7\r\n7\r\n\r\n120\r\n1500",
        "7\r7\r120\r1500\r",
        "\ufeff 7\n7.0\n1.2e2\n1,500\n",
        '# from the tokenizer\n"7"\n"7"\n"120"\n"1 500"\n',
        "Sequence lengths\n\nLength\n7,\n7,\n120,\n1500,\n",
        ",num_tokens\n0,7\n1,7\n2,120\n3,1500\n",
        "id,length,notes\na,7,\nb,7,fine\nc,120,\nd,1500,\n",
        "[7, 7,\n 120, 1500]",
        "[7, 7, 120, 1500]",
        "id,length\na,7\nid,length\nb,7\nc,120\nd,1500\n",
        "length,count\n7,2\n9,0\n120,1\n1500,1\n",
        'Lengths\n,\n Count , Length \n2,7\n1,120\n1,"1,500"\n',
        "sep=;\nlength;count\n7;2,0\n120;1\n1.500;1\nTotal;4\n",
        "seq_len\tfrequency\tshare\n7\t2\t0.5\n120\t1\t0.25\n1500\t1\t0.25\n",
        "length,count\n7,2\n\ufefflength,count\n120,1\n1500,1\n",
        "length,count\r\n7,2\r\n120,1\r\n1500,1\r\n".encode("utf-16"),
        gzip.compress(b"7\n7\n120\n1500\n", mtime=0),
        saved(np.savetxt, LENGTHS),
        saved(np.savetxt, [[7, 2], [120, 1], [1500, 1]], header="length count"),
        saved(np.save, np.array(LENGTHS, ">u2")),
        saved(np.save, np.array(LENGTHS, float).reshape(-1, 1)),
    ],
    ids=lambda content: ascii(content[:24]),
)
def test_files_as_people_save_them_read_like_clean_ones(read, content):
    assert read(content) == LENGTHS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("7\n-3\n9\n", r"csv:2: '-3' is not a whole number"),
        ("7\n\n3.5\n9\n", r"csv:3: '3.5' is not a whole number"),
        ("7\n1.500\n9\n", "thousands or a fraction"),
        ("7\n99999999999\n", r"csv:2: .* from 0 to 2,147,483,647"),
        ("7\n1e999\n", r"csv:2: '1e999'"),
        ("nan\n7\n9\n", r"csv:1: 'nan'"),
        ("length\nabout 5\n7\n9\n", r"csv:2: 'about 5'"),
        ('length\n7\n""\n9\n', r"csv:3: '' is not a whole number"),
        ("length,count\n#REF!,4\n7,1\n", r"csv:2: '#REF!'"),
        ("length,count\n7,1\n9\n", r"csv:3: '9' does not have 2 values"),
        ("length,count\n7,1,200\n", r"csv:2: .* does not have 2 values"),
        ("length,count\n", "holds no samples"),
        ("length,count\n7,2000000000\n8,2000000000\n", "this machine can plan"),
        ("0,7\n1,7\n2,120\n", "csv:1: .* under the header `length,count`"),
        ("7,2\n120,1\n1500,1\n", "csv:1: .* under the header `length,count`"),
        ("My run\n7\n7\n120\n1500\n", "csv:1: 'My run' is not a whole number"),
        ("1,500\n3,200\n", "put `length` or `length,count` above them"),
        ("length,weight\n7,2\n9,4\n", "csv:1: .* under the header `length,count`"),
        ("[7,\n8,\n9", "no closing"),
        ("[7, -8]", r"\[1\] is -8"),
        (saved(np.save, np.array([[7, 2], [9, 1]])), r"shape \(2, 2\)"),
        (saved(np.save, np.array([7.5])), r"\[0\] is 7.5"),
        (saved(np.save, np.array([7, None])), "not a whole .npy array"),
        (saved(np.save, np.arange(99))[:-8], "not a whole .npy array"),
        (saved(np.save, np.array([], int)), "holds no samples"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_what_is_broken_or_unclear_is_refused_with_its_line(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a", "length": 1, "count": 2}\n',
        '[{"text": "a"}]',
        "[1, 2]\n[3, 4]\n",
        "[[1, 2], [3, 4]]",
        "text,length\nhello,5\n",
        "What is 2 + 2?\t4\nAnd 3 + 3?\t6\n",
        "1\nCall me later.\nOr never.\n",
        "Size\nmatters less\nthan people think.\n",
        "",
        b"PAR1\x00\xff\x15\n",
    ],
)
def test_data_is_not_taken_for_lengths(read, content):
    assert read(content) is None


def test_a_long_file_is_read_whole_and_its_lines_are_counted_across_blocks(read):
    lengths = np.random.default_rng(0).integers(0, 10**6, 300_000).tolist()
    content = "length\r\n" + "\r\n".join(map(str, lengths))
    assert read(content) == lengths
    with pytest.raises(ValueError, match="csv:300002: 'x'"):
        read(content + "\r\nx")
