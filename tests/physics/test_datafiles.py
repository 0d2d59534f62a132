import pickle
import struct
import zipfile

import numpy as np
import pytest
import support
import torch
from scipy.io import savemat
from scipy.sparse import csc_array
from torch.testing import assert_close

from onward.errors import InputError
from onward.physics import Box, load_fields
from onward.physics.datafiles import arrays, delimited
from onward.recipes import burgers

TABLE = [[0.0, 0.5, -1.25], [1.0, 1.5, 0.002], [2.0, 2.5, 300.0]]
ROWS = "0,0.5,-1.25\n1,1.5,2e-3\n2,2.5,300\n"
SPACED = ROWS.replace(",", " ")
GERMAN = ROWS.replace(",", ";").replace(".", ",")
COMSOL = "% Model:   a.mph\n% Version: COMSOL 6.0.0.354\n% Dimension: 2\n% Length unit: m\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **options):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return load_fields(tmp_path / "data.csv", **options)

    return load


@pytest.fixture(params=["npz", "mat"])
def save(request, tmp_path):
    def save(**fields):
        path = tmp_path / f"data.{request.param}"
        if request.param == "npz":
            np.savez_compressed(path, **fields)
        else:
            savemat(path, fields, do_compression=True)
        return path

    return save


FORMS = {
    "plain": "x,y,u\n" + ROWS,
    "crlf and blank lines": ("\nx,y,u\n\n" + ROWS + "\n  \n,,\n").replace("\n", "\r\n"),
    "tabs": ("x,y,u\n" + ROWS).replace(",", "\t"),
    "aligning tabs": "x\t\ty\tu\n0\t\t0.5\t-1.25\n1\t1.5\t\t2e-3\n2\t2.5\t300",
    "padded": "  x    y     u\n  0  0.5 -1.25\n  1  1.5  2e-3 # checked\n  2  2.5   300",
    "spaces after commas": ("x,y,u\n" + ROWS).replace(",", ", "),
    "decimal commas": "sep=;\nx;y;u\n" + GERMAN,
    "decimal commas and tabs": "x\ty\tu\n" + GERMAN.replace(";", "\t"),
    "decimal commas and spaces": "x y u\n" + GERMAN.replace(";", " "),
    "quoted decimal commas": 'x,y,u\n0,"0,5","-1,25"\n1,"1,5","0,002"\n2,"2,5",300',
    "quoted header": '"x","y","u"\n' + ROWS,
    "comments": "# run 3, of 4\nx,y,u\n# 9,9,9\n" + ROWS + "% the end",
    "savetxt": "# made today\n# x y u\n" + SPACED,
    "savetxt with other commas": "# x, y, u\n" + SPACED,
    "savetxt with other spaces": "# x y u\n# ------\n" + ROWS,
    "titles": "Wind tunnel,,\nRun,3,\n,,\nx,y,u\n" + ROWS,
    "a row of units": "x,y,u\nmm,mm,m/s\n" + ROWS,
    "units in the names": "X [ m ],Y[m],U (m/s)\n" + ROWS,
    "units between spaces": "x (m) y (m) u (kg m/s)\n" + SPACED,
    "pandas index": ",x,y,u\n0,0,0.5,-1.25\n1,1,1.5,2e-3\n2,2,2.5,300",
    "empty columns": ",x,y,u,,\n,0,0.5,-1.25,,\n,1,1.5,2e-3,,\n,2,2.5,300,,",
    "labels": 'at,x,y,u,note\n1 May,0,.5,-1.25,"a,\nb"\n2 May,1,1.5,.002\n3 May,2,2.5,300,NaN',
    "fortran": "x y u\n0.1-400 5.0D-01 -1.25d0\n1. 1.5E+00 0.2-002\n2 2.5 0.3+003",
    "typeset minus": "x,y,u\n" + ROWS.replace("-", "−"),
    "comsol": COMSOL + "% X                Y                u (1)\n" + SPACED,
    "comsol csv": '% Version,COMSOL 6.1\n% Date,"May 2 2023, 18:27"\n% X,Y,u (m/s)\n' + ROWS,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it(load, form):
    assert load(FORMS[form]).columns("x", "y", "u").tolist() == TABLE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(load, encoding):
    assert load(FORMS["tabs"], encoding).columns("x", "y", "u").tolist() == TABLE


def test_it_is_a_mapping_that_cannot_be_changed(load):
    data = load("x,u (m/s),label\n0.1,2,a\n")
    assert [*data] == ["x", "u", "label"] and "label" in data and "v" not in data
    assert data.get("v") is None and data["x"].dtype == torch.float64
    data["u"].zero_()
    assert data["u"].tolist() == data["u (m/s)"].tolist() == data[1].tolist() == [2]
    assert repr(pickle.loads(pickle.dumps(data))) == "FieldData(x: [1], u: [1], label: unusable)"


@pytest.mark.parametrize("text", [ROWS, SPACED, "# Some notes, no names.\n" + SPACED])
def test_a_table_without_a_header(load, text):
    assert load(text).columns(0, 1, 2).tolist() == TABLE
    assert load(text, names=["a", "b", "c"]).columns("a", "b", "c").tolist() == TABLE
    with pytest.raises(InputError, match=r"no header. Pass names=\[...\] for its 3 columns"):
        load(text)["x"]


def test_names_replace_a_header(load):
    assert load("first one\n" + SPACED, names=("a", "b", "c"))["c"].tolist() == [-1.25, 0.002, 300]


def test_headers_of_other_programs(load):
    paraview = load('"Points:0","Points:1","U:0"\n' + ROWS)
    assert paraview.columns("Points:0", "Points:1", "U:0").tolist() == TABLE
    assert load(",0,1\n" + ROWS).columns(0, 1, 2).tolist() == TABLE
    assert [*load("x,0.1,0.2\n" + ROWS)] == ["x", "0.1", "0.2"]
    assert [*load("x,T (K),T (°C)\n" + ROWS)] == ["x", "T (K)", "T (°C)"]
    assert [*load(COMSOL + "% X,d(u,x) (1/m),u[0]\n" + ROWS)] == ["x", "d(u,x)", "u[0]"]
    long = COMSOL + "% x      Velocity field, x component (m/s) Total pressure (Pa)\n"
    assert [*load(long + SPACED)] == ["x", "Velocity field, x component", "Total pressure"]


@pytest.mark.parametrize("separator", ["    ", " ", ","])
def test_comsols_times_become_rows(load, separator):
    names = ["X", *(f"{name} @ t={t}" for t in ("0", "1E-1") for name in ("u (m/s)", "T (K)"))]
    rows = [names, "12345", "67890"]
    data = load(COMSOL + "% " + "\n".join(map(separator.join, rows)))
    assert [*data] == ["x", "t", "u", "T"]
    expected = [[1, 0, 2, 3], [6, 0, 7, 8], [1, 0.1, 4, 5], [6, 0.1, 9, 0]]
    assert data.columns(*data).tolist() == expected


def test_comsols_sweeps_become_rows(load):
    data = load(COMSOL + "% x     Wall shear (Pa) @ t=1, k=2 Wall shear (Pa) @ t=1, k=3\n5 6 7")
    assert data.columns("x", "t", "k", "Wall shear").tolist() == [[5, 1, 2, 6], [5, 1, 3, 7]]


def test_a_comma_that_may_group_thousands_needs_the_decimal_mark(load):
    text = "x\tu\n1\t1,234\n2\t5,678\n"
    with pytest.raises(InputError, match='line 2: .* pass decimal=","'):
        load(text)["u"]
    assert load(text, decimal=",")["u"].tolist() == [1.234, 5.678]
    assert load("u\n1,5\n2,5", decimal=",")["u"].tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,u\n\n1,2\n3,oops\n", "line 4: 'u' is 'oops', which is no number"),
        ("u,x\noops,2\n3,4\n", "line 2: 'u' is 'oops'"),
        ("u,x\n1,2\n#DIV/0!,4\n", "line 3: 'u' is '#DIV/0!'"),
        ("x,u\n1,2\n3,1_2\n", "line 3: 'u' is '1_2'"),
        ("x,u\n1,2\n3,12-100\n", "line 3: 'u' is '12-100'"),
        ("x;u\n0,5;2,5\n1,5;1.234\n", "line 3: 'u' is '1.234'"),
        ("x,u\n1,\n3,4\n", "line 2: 'u' is missing"),
        ("x\tu\tv\n1\t2\t3\n4\t\t6\n", "line 3: 'u' is missing"),
        ("u,x\n1,2\n#N/A,4\n", "line 3: 'u' is missing"),
        (COMSOL + "% x  u @ t=0  u @ t=1\n1 2 3\n4 5 NaN", "line 7: 'u' is missing, NaN"),
        ("x u v\n1 2 3\n4 6\n7 8 9\n", "line 3 has 2 values, but the header has 3"),
        ("x,u\n0,5,1,5\n", "line 2 has 4 values, but the header has 2"),
        ('u,note\n1,a\n2,"b\n3,c\n', "line 3: .*quotes"),
        ("x,uu\n1,2\n", r"no field 'u'. Did you mean 'uu'\?"),
        ("u,u\n1,2\n", "no field 'u'. Choose from: u#0, u#1"),
        ("x,u\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        (COMSOL + "% Coordinates\n0 1\n% Data\n3\n", "Spreadsheet"),
    ],
)
def test_a_bad_table(load, text, message):
    with pytest.raises(InputError, match=f"data.csv.*{message}"):
        load(text)["u"]


def test_temperature_does_not_pass_for_time(load):
    with pytest.raises(InputError, match="no field 't'. Did you mean 'T'"):
        load("x,T\n1,300")["t"]


def test_rows_with_missing_values_can_be_dropped(load):
    data = load("x,u,v\n1,NaN,1\n2,5,\n3,6,1\n").drop_missing("u")
    assert data.columns("x", "u").tolist() == [[2, 5], [3, 6]]
    with pytest.raises(InputError, match="line 3: 'v' is missing"):
        data["v"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "xyu"}, "names must be"),
        ({"names": ["x", "x", "u"]}, "names must be"),
        ({"names": ["x", "u"]}, "line 1 has 3 values, but names has 2"),
        ({"names": [*"abcd"]}, "line 1 has 3 values, but names has 4"),
        ({"decimal": ";"}, "decimal must be"),
    ],
)
def test_a_bad_option(load, options, message):
    with pytest.raises(InputError, match=message):
        load(ROWS, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", None, "Could not read"),
        ("a.mat", None, "Could not read"),
        ("a.xlsx", b"PK", "Save it as CSV"),
        ("a.npz", pickle.dumps({"x": 1}), "no .npz file"),
        ("a.mat", b"", "no .mat file"),
        ("a.mat", b"# Created by Octave\n" * 20, "'-v7'"),
        ("a.mat", b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM", "v7.3 .*'-v7'"),
    ],
)
def test_a_bad_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_fields(tmp_path / name)


def test_a_file_that_was_cut_off(save):
    path = save(x=np.arange(1000.0))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="is damaged"):
        load_fields(path)


def test_arrays(save):
    points = np.array(TABLE)[:, :2]
    data = load_fields(save(X=points, u=np.array([[1], [2], [3]], ">i2"), nu=0.5, c=1j, s="text"))
    assert data.columns("X", "u").tolist() == [[0, 0.5, 1], [1, 1.5, 2], [2, 2.5, 3]]
    assert data["u"].shape == (3,) and data["nu"].item() == 0.5
    for name, message in [("c", "complex"), ("s", "text")]:
        with pytest.raises(InputError, match=f"'{name}' holds {message}"):
            data[name]


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("an object was unpickled",)


def test_objects_are_never_unpickled(tmp_path):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", "i4"), ("b", "f4")])
    np.savez(tmp_path / "a.npz", table=records, settings=np.array([Unpickled()]))
    data = load_fields(tmp_path / "a.npz")
    assert data["table.b"].tolist() == [2.5, 4.5]
    with pytest.raises(InputError, match="'settings' is no plain array"):
        data["settings"]


def test_matlab_structs(tmp_path):
    cells = np.array([np.ones(2), np.ones(3)], object)
    run = {"x": [1, 2], "flow": {"u": [3, 4]}, "cells": cells, "sparse": csc_array(np.eye(2))}
    savemat(tmp_path / "a.mat", {"run": run})
    data = load_fields(tmp_path / "a.mat")
    assert data.columns("run.x", "run.flow.u").tolist() == [[1, 3], [2, 4]]
    for name in ("run.cells", "run.sparse"):
        with pytest.raises(InputError, match="Save it as a full array"):
            data[name]


def test_a_matlab_table_is_named(tmp_path):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    # SciPy can't write objects: class 17, its name, system and type, and a matrix to refer to it.
    path = tmp_path / "a.mat"
    savemat(path, {"x": np.arange(3.0)})
    texts = b"".join(element(1, text) for text in (b"probes", b"MCOS", b"table"))
    table = element(14, element(6, struct.pack("<II", 17, 0)) + texts + path.read_bytes()[128:])
    path.write_bytes(path.read_bytes() + table)
    data = load_fields(path)
    assert data["x"].tolist() == [0, 1, 2]
    with pytest.raises(InputError, match=r"'probes' is a MATLAB object.* writetable"):
        data["probes"]


def test_the_limit_is_on_what_a_file_unpacks_to(save, monkeypatch):
    path = save(a=np.zeros(5000), b=np.zeros(5000))
    monkeypatch.setattr(arrays, "MAX_ARRAY_BYTES", 60_000)
    assert path.stat().st_size < 1000
    with pytest.raises(InputError, match=r"unpacks to 80,... bytes; the limit is 60,000"):
        load_fields(path)


def test_an_array_that_claims_more_than_it_has(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("u.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(InputError):
        load_fields(tmp_path / "a.npz")["u"]


@pytest.mark.parametrize("limit", ["MAX_TEXT_BYTES", "MAX_LINES", "MAX_CELLS"])
def test_the_limits_of_a_table(load, monkeypatch, limit):
    monkeypatch.setattr(delimited, limit, 2)
    with pytest.raises(InputError, match="the limit is 2|more than 2"):
        load(ROWS)


def test_fields_on_a_grid_are_found_by_their_shapes(save):
    x, t = np.arange(3.0), np.arange(4.0)
    u = 10 * x[:, None] + t
    data = load_fields(save(x=x, t=t, u=u, turned=u.T, both=np.stack([u, -u]), start=u[:, 0]))
    rows = data.on_grid("x", "t")
    assert rows.columns("x", "t").tolist() == Box([0, 0], [2, 3]).grid(3, 4).tolist()
    expected = 10 * rows["x"] + rows["t"]
    assert_close(rows.columns("u", "turned", "both").T, torch.stack([*[expected] * 3, -expected]))
    with pytest.raises(InputError, match=r"'start' is \[3\], and not on x \(3\) × t \(4\)"):
        rows["start"]
    with pytest.raises(InputError, match=r"x is \[3\], t is \[4\].*on_grid"):
        data.columns("x", "t")


def test_a_square_grid_needs_its_order(save):
    x, t = np.arange(3.0), np.arange(3.0)
    data = load_fields(save(x=x, t=t, u=10 * x + t[:, None]))
    with pytest.raises(InputError, match=r"order=\('t', 'x'\) for u\[t, x\]"):
        data.on_grid("x", "t")
    rows = data.on_grid("x", "t", order=("t", "x"))
    assert_close(rows["u"], 10 * rows["x"] + rows["t"])
    with pytest.raises(InputError, match="the same ones"):
        data.on_grid("x", "t", order=("t", "u"))


def test_other_kinds_of_grid(save):
    x, t = np.meshgrid(np.arange(3.0), np.arange(3.0))
    rows = load_fields(save(x=x, t=t, u=10 * x + t)).on_grid("x", "t")
    assert_close(rows["u"], 10 * rows["x"] + rows["t"])

    nodes, t = np.arange(10.0).reshape(5, 2), np.arange(3.0)
    rows = load_fields(save(nodes=nodes, t=t, v=nodes[:, :, None] * t)).on_grid("nodes", "t")
    assert rows.columns("nodes", "t").shape == (15, 3)
    assert_close(rows["v"], rows["nodes"] * rows.columns("t"))

    rows = load_fields(save(x=t, t=0.5, u=2 * t)).on_grid("x", "t")
    assert rows.columns("x", "t", "u").tolist() == [[0, 0.5, 0], [1, 0.5, 2], [2, 0.5, 4]]


def test_rows_are_no_grid(load):
    with pytest.raises(InputError, match="no field on the grid"):
        load(FORMS["plain"]).on_grid("x", "y")


def test_the_published_grids():
    rows = load_fields(support.shared_data("pinn/burgers_shock.mat")).on_grid("x", "t")
    assert_close(rows["usol"], burgers.reference(rows.columns("x", "t")), rtol=0, atol=1e-9)

    rows = load_fields(support.shared_data("pinn/allen_cahn.mat")).on_grid("x", "tt")
    x, u = rows.columns("x", "uu")[rows["tt"] == 0].T
    assert len(rows["uu"]) == 512 * 201
    assert_close(u, x**2 * torch.cos(torch.pi * x), rtol=0, atol=1e-2)


def test_the_published_tables():
    plate = load_fields(support.shared_data("pinn/plate_with_holes.dat"))
    assert [*plate] == ["x", "y", "u"] and plate.columns("X", "Y").shape == (1246, 2)
    assert plate["u"][plate["x"] == 0.5].unique().tolist() == [1]

    cavity = load_fields(support.shared_data("pinn/cavity_re100.txt"), names=["y", "u"])
    assert cavity.columns("y", "u")[[0, 8, 16]].tolist() == [[0, 0], [0.5, -0.20581], [1, 1]]


@pytest.mark.parametrize("missing", ["NaN", "nan", "NA", "#N/A"])
def test_a_first_row_of_missing_values_is_a_row_like_any_other(tmp_path, missing):
    (path := tmp_path / "data.csv").write_text(f"t,u\n{missing},{missing}\n1,2\n3,4\n")
    with pytest.raises(InputError, match="line 2"):
        load_fields(path)["u"]
    assert load_fields(path).drop_missing("u")["u"].tolist() == [2, 4]
