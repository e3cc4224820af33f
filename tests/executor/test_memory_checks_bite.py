"""Breaks one ownership rule at a time, and shows that the checks notice."""

import pytest
from random_programs import check, generate
from support import checked, parse

from pir.dialects.control import IfOp, WhileOp, YieldOp
from pir.errors import LeakError, RunError
from pir.executor.compile import lower
from pir.executor.reference import steps
from pir.executor.runtime.values import BORROWED
from pir.passes.analysis.liveness import Liveness


def break_liveness(monkeypatch, change):
    class Broken(Liveness):
        def __init__(self, root):
            super().__init__(root)
            for op in list(self.after):
                change(self, op)

    monkeypatch.setattr(lower, "Liveness", Broken)


def keep_yield_inputs(liveness, op):
    if isinstance(op, YieldOp):
        liveness.after[op] = []


def keep_what_the_other_branch_needs(liveness, op):
    for block in op.blocks if isinstance(op, IfOp) else ():
        liveness.on_entry[block] = []


def release_captures_after_the_first_trip(liveness, op):
    if isinstance(op, WhileOp):
        captures = [value for value in liveness.after[op] if value not in op.results]
        liveness.after[op] = [value for value in liveness.after[op] if value in op.results]
        liveness.after[op.body.last_op] += captures


def first_failure(level):
    """The error of the first random program that fails. The same programs pass with the rules intact."""
    for seed in range(30):
        try:
            check(generate(seed), level)
        except Exception as error:
            return error
    pytest.fail("no random program noticed the broken rule")


@pytest.mark.parametrize("level", [0, 1])
def test_the_leak_check_names_a_yielded_value_that_is_kept_out_of_collection(monkeypatch, level):
    program = parse("""pir.program version 1 (%x: tensor<1024xf32>, %c: tensor<i1>) {
      %r = pir.if %c {
        %forgotten = pir.exp %x
        pir.yield %forgotten
      } else {
        pir.yield %x
      }
      %sum = pir.reduce_max %r {axes = [0]}
      pir.return %sum
    }""")
    inputs = {"x": [0.0] * 1024, "c": True}
    checked(program, level).run(inputs)
    break_liveness(monkeypatch, keep_yield_inputs)
    with pytest.raises(LeakError, match=r"%forgotten \(tensor<1024xf32>\), made by pir.exp at .*:3:\d+.*4096 bytes"):
        checked(program, level).run(inputs)


@pytest.mark.parametrize("change", [keep_yield_inputs, keep_what_the_other_branch_needs])
def test_the_random_programs_notice_a_missing_release(monkeypatch, change):
    break_liveness(monkeypatch, change)
    assert isinstance(first_failure(0), LeakError)


def test_the_random_programs_notice_an_early_release(monkeypatch):
    break_liveness(monkeypatch, release_captures_after_the_first_trip)
    first_failure(0)


def test_the_random_programs_notice_a_view_that_does_not_hold_its_base(monkeypatch):
    view_step = steps.view_step

    def borrowing_view_step(record, op, memory):
        step, target = view_step(record, op, memory), record.outputs[0]

        def run(frame):
            step(frame)
            frame.owners[target].release(frame.pool)
            frame.owners[target] = BORROWED
            BORROWED.count += 1

        return run

    monkeypatch.setattr(steps, "view_step", borrowing_view_step)
    assert isinstance(first_failure(0), AssertionError | RunError)  # it reads the poison


def test_the_random_programs_notice_a_write_to_a_shared_buffer(monkeypatch):
    may_overwrite = steps.may_overwrite

    def ignoring_other_holders(array, owner, form):
        if owner is BORROWED:
            return False
        count, owner.count = owner.count, 1
        try:
            return may_overwrite(array, owner, form)
        finally:
            owner.count = count

    monkeypatch.setattr(steps, "may_overwrite", ignoring_other_holders)
    assert isinstance(first_failure(1), AssertionError)
