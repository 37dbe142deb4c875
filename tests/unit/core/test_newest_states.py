import msgpack

from controlplane.events.codec import DecodeError, NewerFormatError
from controlplane.events.inbox import Beat, Declaration, Report, Unreachable
from controlplane.model.demand import Demand
from controlplane.model.head import HeadReport, RayNode
from controlplane.store.codecs import MESSAGE
from controlplane.store.newest import decode_newest


def header(seq, producer="producer-a", **fields):
    return {"cluster": "c" * 256, "incarnation": producer, "seq": seq, "at": seq} | fields


def declaration(seq, **fields):
    return Declaration(**header(seq, **fields), name="job", demands=[Demand(id="a", count=seq)])


def report(seq):
    nodes = [RayNode(id=f"ray-{n}", total={"CPU": seq}, free={}) for n in range(50)]
    return Report(**header(seq, "the-bridge"), report=HeadReport(nodes=nodes))


def kept(*messages):
    entries = [m if isinstance(m, bytes) else MESSAGE.encode(m) for m in messages]
    return [message for _, message in decode_newest(entries, MESSAGE.decode)]


def test_each_producers_newest_state_is_kept_in_order_with_all_that_is_no_state():
    other = declaration(1, producer="producer-b")
    beat, away = Beat(**header(1)), Unreachable(**header(1, "the-bridge"), reason="down")
    sent = [declaration(1), beat, report(1), away, other, declaration(2), report(2), declaration(3)]
    assert kept(*sent) == [beat, away, other, report(2), declaration(3)]


def test_a_straggler_does_not_replace_the_state_that_overtook_it():
    assert kept(*map(declaration, (1, 3, 2))) == [declaration(3), declaration(2)]


def test_an_invalid_state_replaces_nothing():
    spoilt = MESSAGE.encode(declaration(3)).replace(b"demands", b"demanks")
    valid, error = kept(declaration(1), declaration(2), spoilt)
    assert valid == declaration(2)
    assert isinstance(error, DecodeError)


def test_junk_and_later_formats_are_refused_even_behind_a_newer_state():
    later_format = msgpack.packb([99, declaration(1).model_dump()])
    odd_header = msgpack.packb([1, declaration(1).model_dump() | {"incarnation": [], "seq": "1"}])
    *errors, valid = kept(b"", b"\xc1", odd_header, later_format, declaration(2))
    assert [type(error) for error in errors] == [*[DecodeError] * 3, NewerFormatError]
    assert valid == declaration(2)


def test_the_newest_trace_of_the_states_that_were_passed_over_is_carried_on():
    traced = [declaration(1, trace="first"), declaration(2, trace="second")]
    assert kept(*traced, declaration(3)) == [declaration(3, trace="second")]
    assert kept(*traced, declaration(3, trace="own")) == [declaration(3, trace="own")]
