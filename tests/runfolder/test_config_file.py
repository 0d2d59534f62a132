import argparse
import enum
from collections import OrderedDict, namedtuple
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import torch
import yaml
from omegaconf import OmegaConf


def test_any_value_in_the_config_is_written_plainly(run_dir, train):
    pairs = [
        (Path("data/set"), "data/set"),
        (np.float64(0.1), 0.1),
        (np.float32(0.5), 0.5),
        (np.longdouble(0.5), "0.5"),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.arange(2), [0, 1]),
        (torch.tensor(2.0), 2.0),
        (torch.Size([2, 3]), [2, 3]),
        (torch.__version__, str(torch.__version__)),
        (torch.float32, "torch.float32"),
        (torch.device("cpu"), "cpu"),
        (torch.nn.ReLU, "torch.nn.modules.activation.ReLU"),
        (enum.Enum("Kind", {"A": "a"}).A, "a"),
        (OrderedDict({Path("k"): (1,)}), {"k": [1]}),
        (namedtuple("Pair", "a b")(1, 2), [1, 2]),
        (make_dataclass("Options", ["root"])(Path("x")), {"root": "x"}),
        (argparse.Namespace(root=Path("x")), {"root": "x"}),
        (OmegaConf.create({"a": [1], "b": "${a}"}), {"a": [1], "b": [1]}),
    ]
    train(run_dir, max_steps=1, config={"notes": [given for given, _ in pairs]})
    written = yaml.safe_load((run_dir / "config.yaml").read_text())["notes"]
    assert written == [expected for _, expected in pairs]
