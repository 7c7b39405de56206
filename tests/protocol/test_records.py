"""Properties of the pure rules: chunks and their reducers, histories, plans and mismatches."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import ValidationError

from collabopt.codecs import BLOCK_ALIGNMENT
from collabopt.protocol.contact import Contact
from collabopt.protocol.records import Head, Plan, Seat, best_history
from collabopt.protocol.spec import (
    MAX_CHUNK,
    MAX_VALUES,
    Layout,
    RunSpec,
    Section,
    TensorSpec,
    divide,
    explain_mismatch,
)
from tests.protocol.strategies import examples, records

sizes = st.integers(0, 10) | st.integers(0, 10**5) | st.integers(0, 2 * 10**7)
phases = st.lists(sizes, max_size=4)
shares = st.lists(st.integers(0, 3) | st.integers(0, 2**62 - 1), min_size=1, max_size=8).filter(any)
digests = st.binary(min_size=16, max_size=16)
# Few sample counts, so that ties are common.
heads = st.builds(Head, epoch=st.integers(0, 3), id=digests, samples=st.integers(0, 3))


def changed(record, **fields):
    return type(record)(**record.model_dump() | fields)


def layout_of(*phases):
    return Layout(phases=tuple(tuple(Section(numel=n, codec=f"c{n}") for n in phase) for phase in phases))


def seat(name, *, samples=1, share=1, listens=True):
    return Seat(contact=Contact(id=name), samples=samples, share=share, listens=listens)


def tensor(name, shape=(32, 32), dtype="float32", role="in parameter group 0"):
    return TensorSpec(name=name, shape=shape, dtype=dtype, role=role)


FIRST = Head(epoch=0, id=bytes(16), samples=0)
PLAN = Plan(parent=FIRST, attempt=0, seats=(seat("a"), seat("b")), hyperparameters=(0.1,))
SPEC = RunSpec(
    settings={"codec": "int8", "optimizer": "AdamW"},
    tensors=(tensor("weight"), tensor("bias")),
    target_samples=64,
    hyperparameters=1,
    layouts=(layout_of([2048]),),
)


# Chunks


@examples(50)
@given(st.lists(phases, min_size=1, max_size=4))
def test_chunks_cover_each_section_once_in_order_and_start_on_a_block(numels):
    layout = layout_of(*numels)
    for sections, chunks in zip(layout.phases, layout.chunks, strict=True):
        assert list(chunks) == sorted(chunks)
        covered = [0] * len(sections)
        for chunk in chunks:
            assert chunk.start == covered[chunk.section]
            assert chunk.start % BLOCK_ALIGNMENT == 0
            assert 0 < chunk.numel <= MAX_CHUNK
            assert chunk.codec == sections[chunk.section].codec
            covered[chunk.section] = chunk.stop
        assert covered == [section.numel for section in sections]


@pytest.mark.parametrize(
    ("numel", "codec", "size"),
    [(500_000, "none", 32768), (10**6, "none", 16384), (10**7, "int8", 32768), (10**8, "auto", 131072)],
)
def test_chunks_are_cut_as_in_the_logs_that_organisers_have_stored(numel, codec, size):
    [chunks] = Layout(phases=((Section(numel=numel, codec=codec),),)).chunks
    assert [chunk.start for chunk in chunks] == list(range(0, numel, size))


@examples(100)
@given(phases, shares)
def test_each_chunk_has_one_reducer_who_gets_its_share_to_within_a_chunk(numels, shares):
    (chunks,) = layout_of(numels).chunks
    runs = divide(chunks, shares)
    assert [index for run in runs for index in run] == list(range(len(chunks)))
    largest = max((chunk.numel for chunk in chunks), default=0)
    for run, share in zip(runs, shares, strict=True):
        values = sum(chunks[index].numel for index in run)
        assert abs(values * sum(shares) - share * sum(numels)) <= largest * sum(shares)
        assert share or not run


def test_a_run_too_large_to_cut_into_chunks_is_refused():
    with pytest.raises(ValidationError, match="at most"):
        changed(SPEC, layouts=(layout_of([MAX_VALUES]), layout_of([1])))


# Histories and plans


@examples(50)
@given(st.lists(heads, min_size=1, unique_by=lambda head: head.id), st.data())
def test_the_best_history_has_most_samples_however_the_heads_meet(heads, data):
    best = best_history(heads)
    assert best.samples == max(head.samples for head in heads)
    shuffled, cut = data.draw(st.permutations(heads)), data.draw(st.integers(0, len(heads)))
    sides = best_history(shuffled[:cut]), best_history(shuffled[cut:])
    assert best_history(side for side in sides if side is not None) == best


@examples(15)
@given(records(Plan), digests)
def test_a_commit_extends_its_parent_and_beats_it(plan, digest):
    head = plan.head_after(digest)
    samples = plan.whole.samples if plan.whole else sum(seat.samples for seat in plan.seats)  # an excerpt
    assert head.epoch == plan.parent.epoch + 1
    assert head.samples == plan.parent.samples + samples
    assert best_history([plan.parent, head]) == head
    assert [plan.seat_of(seat.contact.id) for seat in plan.seats] == list(plan.seats)
    assert plan.seat_of("no such peer") is None


@pytest.mark.parametrize("field", Plan.model_fields)
@examples(5)
@given(other=records(Plan))
def test_a_commit_id_depends_on_every_field_of_the_plan(field, other):
    assume(getattr(other, field) != getattr(PLAN, field))
    assume(field != "seats" or any(each.samples for each in other.seats))  # An excerpt's may have none.
    plan = changed(PLAN, **{field: getattr(other, field)})
    assert plan.head_after(bytes(16)).id != PLAN.head_after(bytes(16)).id


def test_every_member_of_a_crowd_comes_to_the_same_outline_of_a_commit():
    volunteers = [seat(f"v{number}", share=0) for number in range(40)]
    planned = changed(PLAN, seats=(seat("a"), seat("b"), *volunteers))
    amended = [changed(planned.seat_of(name), missed=((0, 1),)) for name in ("b", "v3")]
    plan = planned.amended(amended)
    assert plan.outline.seats == plan.seats[:2] and plan.outline.id == plan.id
    for name in "v0", "v3":
        held = planned.excerpt(name).amended(plan.concerning(name, amended), plan.summary)
        assert held.seat_of(name) == plan.seat_of(name)
        assert held.outline.packed == plan.outline.packed


def test_a_commit_id_depends_on_the_result_and_the_order_of_summing():
    commits = [(PLAN, bytes(16)), (PLAN, b"\1" * 16), (changed(PLAN, seats=PLAN.seats[::-1]), bytes(16))]
    assert len({plan.head_after(digest).id for plan, digest in commits}) == 3
    assert changed(PLAN).head_after(bytes(16)) == PLAN.head_after(bytes(16))


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"seats": ()}, "needs a reducer"),
        ({"seats": (seat("a", share=0),)}, "needs a reducer"),
        ({"seats": (seat("a", samples=0),)}, "and a contributor"),
        ({"seats": (seat("a"), seat("a"))}, "two seats"),
        ({"seats": (seat("a", listens=False),)}, "must receive"),
        ({"parent": changed(FIRST, epoch=2**62 - 1)}, "cannot grow"),
        ({"parent": changed(FIRST, samples=2**62 - 2)}, "cannot grow"),
        ({"hyperparameters": (float("nan"),)}, "finite"),
    ],
)
def test_a_plan_that_cannot_be_carried_out_is_refused(fields, complaint):
    with pytest.raises(ValidationError, match=complaint):
        changed(PLAN, **fields)


# Mismatches


@examples(15)
@given(records(RunSpec), records(RunSpec))
def test_any_two_specs_get_an_explanation_and_a_remedy(ours, theirs):
    explanation = explain_mismatch(ours, theirs, "poems")
    subject = "These settings do" if ours.tensors == theirs.tensors else "This model does"
    assert explanation.startswith(f"{subject} not match run 'poems': ")
    assert explanation.endswith("or choose another run_id.")


@pytest.mark.parametrize(
    ("fields", "difference"),
    [
        ({"tensors": (tensor("weight", (48, 32)), tensor("bias"))}, "weight is 48 x 32 here and 32 x 32 in"),
        ({"tensors": (tensor("weight"), tensor("bias", ()))}, "bias is a scalar here"),
        ({"tensors": (tensor("weight", dtype="bfloat16"), tensor("bias"))}, "bfloat16 here and float32 in"),
        ({"tensors": (tensor("weight", role="frozen"), tensor("bias"))}, "weight is frozen here"),
        ({"tensors": (*SPEC.tensors, tensor("gain"))}, "gain exists here and not in the run"),
        ({"tensors": SPEC.tensors[:1]}, "bias exists in the run and not here"),
        ({"tensors": SPEC.tensors[::-1]}, "another order"),
        ({"settings": SPEC.settings | {"codec": "int4"}}, "codec is int4 here and int8 in the run"),
        ({"settings": {"codec": "int8"}}, "optimizer is not set here and AdamW in the run"),
        ({"layouts": (layout_of([1024, 1024]),)}, "another layout"),
    ],
)
def test_a_mismatch_names_the_difference(fields, difference):
    ours = changed(SPEC, **fields)
    assert ours.id != SPEC.id
    assert difference in explain_mismatch(ours, SPEC, "poems")
