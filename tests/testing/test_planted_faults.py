"""The table of planted faults still fits the code that it changes."""

import runpy
from pathlib import Path

import pytest

import graphdsl as gd

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "fuzz" / "planted_faults.py"))
FAULTS = SCRIPT["FAULTS"]


def test_names_are_distinct():
    assert len({fault.name for fault in FAULTS}) == len(FAULTS)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_fault_can_be_planted(fault):
    text = (SCRIPT["PACKAGE"] / fault.file).read_text()
    assert text.count(fault.old) == 1
    assert fault.new != fault.old
    compile(text.replace(fault.old, fault.new), fault.file, "exec")
    compile(fault.check, fault.name, "eval")
    if fault.witness:
        with gd.Graph():
            assert eval(fault.witness, SCRIPT["namespace"]())
