"""QM9's formats, as published and as people have them."""

import tarfile

import numpy as np
import pytest
import support

from onward.errors import InputError, OnwardWarning
from onward.recipes import download
from onward.recipes.qm9 import formats
from onward.recipes.qm9.data import load, read_molecules
from onward.yaml_jobs.compose import compose

EV = 27.211386246
NAMES = ["mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "U0", "U", "H", "G", "Cv"]
COLUMNS = [*NAMES[:7], "u0", "u298", "h298", "g298", "cv"]
IDS = range(1, 13)
POSITIONS = [[0.0001, 0.9775, -0.25], [0.0648, 0.0206, 0.5], [-0.8718, 1.3008, 0.75]]


def values(number):
    return [number + column / 16 for column in range(12)]


def xyz(number):
    properties = "\t".join(map(str, values(number)))
    atoms = [
        f"{e}\t {x}\t {y}\t {z}\t 0.1\n" for e, (x, y, z) in zip("OHH", POSITIONS, strict=True)
    ]
    text = f"3\ngdb {number}\t7.9\t4.3\t2.8\t{properties}\t\n{''.join(atoms)}"
    return text.replace("0.0001", "1.*^-4") + "1671.4\t3803.6\nO\tO\t\nInChI=1S/H2O/h1H2\n"


def sdf(number):
    pairs = zip("OHH", POSITIONS, strict=True)
    atoms = "".join(f"{x:10.4f}{y:10.4f}{z:10.4f} {e}   0  0\n" for e, (x, y, z) in pairs)
    counts = "  3  2  0     0  0  0  0  0  0999 V2000"
    return f"gdb_{number}\n  program\n\n{counts}\n{atoms}  1  2  1  0\n  1  3  1  0\nM  END\n$$$$\n"


ROWS = [["mol_id", *COLUMNS], *([f"gdb_{n}", *map(str, values(n))] for n in IDS)]
CSV = "".join(",".join(row) + "\n" for row in ROWS)
SDF = "".join(map(sdf, IDS))


def write_folder(folder, save=str.encode):
    (folder / "xyz").mkdir()
    for number in IDS:
        (folder / "xyz" / f"{number}.xyz").write_bytes(save(xyz(number)))
    (folder / "xyz" / "._1.xyz").write_bytes(b"\0\5\x16\7\xff")
    return folder / "xyz"


def write_archive(folder, save=str.encode):
    with tarfile.open(folder / "qm9.tar.bz2", "w:bz2") as archive:
        archive.add(write_folder(folder, save), "inner")
    return folder / "qm9.tar.bz2"


def write_one_file(folder, save=str.encode):
    (folder / "all.XYZ").write_bytes(save("".join(map(xyz, IDS))))
    return folder / "all.XYZ"


def write_sdf(folder, save=str.encode, records=SDF, table=CSV):
    (folder / "gdb9.sdf").write_bytes(save(records))
    (folder / "gdb9.sdf.csv").write_bytes(save(table))
    return folder / "gdb9.sdf"


def write_npz(folder, **changes):
    arrays = {
        "index": np.array(IDS),
        "num_atoms": np.full(12, 3),
        "z": np.tile([8, 1, 1], 12),
        "pos": np.tile(POSITIONS, (12, 1)),
        "y": np.array([*map(values, IDS)]),
        "target_names": np.array(NAMES),
    }
    np.savez(folder / "qm9.npz", **{k: v for k, v in (arrays | changes).items() if v is not None})
    return folder / "qm9.npz"


def assert_all_read(path, target="homo", column=2, unit=EV):
    molecules = read_molecules(path, target)
    assert [(m.id, m.target) for m in molecules] == [(n, values(n)[column] * unit) for n in IDS]
    for molecule in molecules:
        assert molecule.z.tolist() == [8, 1, 1]
        assert np.array_equal(molecule.positions, np.float32(POSITIONS))


def split(path, *overrides):
    parts = load(compose("qm9", [f"data.path={path}", *overrides]).data)
    return [[molecule.id for molecule in part] for part in parts]


@pytest.mark.parametrize("write", [write_folder, write_archive, write_sdf, write_npz])
def test_every_property_in_its_real_unit(tmp_path, write):
    path = write(tmp_path)
    for column, name in enumerate(NAMES):
        assert_all_read(
            path, name.lower(), column, 1 if name in ("mu", "alpha", "r2", "Cv") else EV
        )


@pytest.mark.parametrize("write", [write_folder, write_archive, write_one_file, write_sdf])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
        lambda text: text.replace("\t", "   ").rstrip().encode(),
        lambda text: text.lower().encode(),
    ],
)
def test_files_as_editors_save_them(tmp_path, write, save):
    assert_all_read(write(tmp_path, save))


@pytest.mark.parametrize(
    "table",
    [
        CSV.replace(",", ";").replace(".", ","),
        "sep=;\nQM9 properties;;\n" + CSV.replace(",", ";").upper() + ";;;\n",
        CSV.replace(",", "\t").replace("gdb_", ""),
        "".join(", ".join(f'"{cell}"' for cell in reversed(row)) + ",\n" for row in ROWS),
        "".join(f"{row[3]},{row[0]}\n" for row in [ROWS[0], *ROWS[:0:-1]]),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, table):
    write_sdf(tmp_path, table=table)
    assert_all_read(tmp_path / "gdb9.sdf.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3\ngdb", "three\ngdb", "line 1: expected a number of atoms"),
        ("3\ngdb", "99999999\ngdb", "line 1: expected a number of atoms up to 200"),
        ("3\ngdb", "4\ngdb", "line 6: expected an atom"),
        ("3\ngdb", "2\ngdb", "line 5: there are more than the 2 atoms"),
        ("\t7.9", "", "line 2: .* not 16 fields"),
        ("5.125", "nan", "line 2: expected a number, but found 'nan'"),
        ("O\t 1.", "Xe\t 1.", "line 3: expected an atom of H, C, N, O, F, but found 'Xe'"),
        ("0.0206", "0.02o6", "line 4: expected a number, but found '0.02o6'"),
        ("0.0206", "1e30", "line 4: an atom needs three coordinates"),
        (xyz(5)[xyz(5).index("H\t") :], "", "line 3: the file ends before all 3 atoms"),
    ],
)
def test_a_broken_xyz_record_is_named_by_file_and_line(tmp_path, old, new, message):
    def save(text):
        return (text.replace(old, new) if "gdb 5" in text else text).encode()

    with pytest.raises(InputError, match=f"qm9.tar.bz2/inner/5.xyz, {message}"):
        read_molecules(write_archive(tmp_path, save), "homo")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.125", "", "csv, line 3: expected a number"),
        ("2.125", "2,125", "csv, line 3: the row has 14 cells"),
        ("homo", "hoomo", "csv, line 1: expected one column homo"),
        ("mol_id", "name", "csv, line 13: .* no header"),
        ("gdb_3,", "gdb_2,", "csv, line 4: gdb_2 has a row already"),
        ("gdb_2,", "gdb_20,", "sdf, line 12: the CSV file has no row for gdb_2"),
        ("V2000", "V3000", "sdf, line 5: expected the line of counts"),
        ("  3  2", "  2  2", "sdf, line 7: there are more than the 2 atoms"),
        ("  3  2", "  4  2", "sdf, line 8: expected an atom"),
        ("$$$$\n", "", "sdf, line 14: the record before this one doesn't end"),
    ],
)
def test_a_broken_sdf_or_csv_record_is_named_by_file_and_line(tmp_path, old, new, message):
    path = write_sdf(tmp_path, records=SDF.replace(old, new, 1), table=CSV.replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        read_molecules(path, "homo")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pos": None}, "lacks pos"),
        ({"z": np.ones(35)}, r"z should have the shape \(36,\)"),
        ({"z": np.where(np.arange(36) == 6, 17, 1)}, "row 2 has"),
        ({"y": np.full((12, 12), np.nan)}, "row 0 has"),
        ({"index": np.ones(12, int)}, "more than once: 1"),
        ({"target_units": np.array(["kcal/mol"] * 12)}, "homo is in kcal/mol"),
        ({"y": np.array([{}], dtype=object)}, "allow_pickle=False"),
    ],
)
def test_a_broken_npz(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_molecules(write_npz(tmp_path, **changes), "homo")


def test_energies_that_are_in_ev_already(tmp_path):
    assert_all_read(write_npz(tmp_path, target_units=np.array(["eV"] * 12)), unit=1)


def test_paths_that_hold_no_molecules(tmp_path):
    for folder in ("empty", "lone"):
        (tmp_path / folder).mkdir()
    (tmp_path / "lone" / "gdb9.sdf").write_text(SDF)
    (tmp_path / "text.npz").write_text("Not Found")
    (tmp_path / "cut.tar.bz2").write_bytes(write_archive(tmp_path).read_bytes()[:-50])
    for name, message in {
        "absent": "doesn't exist",
        "empty": "no molecules",
        "lone": "gdb9.csv beside it",
        "text.npz": "not a sound .npz",
        "cut.tar.bz2": "damaged",
    }.items():
        with pytest.raises(InputError, match=message):
            read_molecules(tmp_path / name, "homo")


def test_an_archive_past_the_limit_is_refused_by_its_header(tmp_path):
    member = tarfile.TarInfo("huge.xyz")
    member.size = formats.MAX_BYTES + 1
    (tmp_path / "huge.tar").write_bytes(member.tobuf() + bytes(1024))
    with pytest.raises(InputError, match="the limit"):
        read_molecules(tmp_path / "huge.tar", "homo")


def test_every_format_gives_the_same_split_without_the_uncharacterised(tmp_path):
    (tmp_path / "uncharacterized.txt").write_text("Among the 133885\n# Index\n   7  CC  6.0\n===\n")
    train, held_out = split(write_archive(tmp_path))
    assert sorted(train + held_out) == [n for n in IDS if n != 7] != train + held_out
    assert len(held_out) == 2
    for path in (tmp_path / "xyz", write_sdf(tmp_path), write_npz(tmp_path)):
        assert split(path, "training.seed=5") == [train, held_out]
    assert split(tmp_path / "xyz", "data.train_size=4") == [train[:4], held_out]


def test_a_missing_list_is_said_and_not_downloaded(tmp_path, monkeypatch):
    monkeypatch.delattr(download, "fetch")
    (tmp_path / "deep").mkdir()
    path = write_sdf(tmp_path / "deep")
    with pytest.warns(OnwardWarning, match="data.uncharacterized="):
        kept = split(path)
    assert kept == split(path, "data.uncharacterized=false")
    assert sum(map(len, kept)) == 12


@pytest.mark.parametrize("key", ["target=hommo", "held_out=2000", "train_size=0"])
def test_bad_settings(tmp_path, key):
    with pytest.raises(InputError, match=f"data.{key.partition('=')[0]}"):
        split(write_npz(tmp_path), f"data.{key}")


def test_the_published_files():
    folder = support.shared_data("qm9")
    from_xyz = {m.id: m for m in read_molecules(folder / "xyz_original", "homo")}
    assert from_xyz[1].target == -0.3877 * EV
    assert from_xyz[5005].positions[7, 2] == np.float32(7.9254e-6)
    assert read_molecules(folder / "sdf", "u0")[0].target == -40.47893 * EV
    for molecule in read_molecules(folder / "sdf", "homo")[:3]:
        assert molecule.target == from_xyz[molecule.id].target
        assert np.allclose(molecule.positions, from_xyz[molecule.id].positions, atol=1e-4)
    train, held_out = split(folder / "xyz_original")
    assert {*train, *held_out} == from_xyz.keys() - {5003}

    npz = folder / "qm9_random_12k.npz"
    ids = np.load(npz)["index"].tolist()
    assert split(npz) == [ids[:10_000], ids[10_000:]]
    from_npz = {m.id: m for m in read_molecules(npz, "gap")}
    archived = read_molecules(folder / "qm9_rebuilt_xyz_1k.tar.bz2", "gap")
    common = [molecule for molecule in archived if molecule.id in from_npz]
    assert len(archived) == 1003 and common
    for molecule in common:
        assert molecule.target == from_npz[molecule.id].target
        assert np.allclose(molecule.positions, from_npz[molecule.id].positions, atol=1e-6)
