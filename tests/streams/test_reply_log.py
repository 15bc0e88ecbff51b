import json

from hypothesis import given, settings
from hypothesis import strategies as st

from ringserve.frontend.sessions.reply_log import ReplyLog
from ringserve.protocol.limits import MAX_REPLAY_BYTES

steps = st.lists(st.tuples(st.sampled_from(["add", "take", "ack", "seek"]), st.integers(0, 40)))


@settings(derandomize=True, deadline=None, database=None)
@given(acks=st.booleans(), steps=steps)
def test_replies_come_in_order_and_only_those_delivered_are_dropped(acks, steps):
    log, expected, acknowledged, furthest = ReplyLog(acks), 0, -1, -1
    for step, number in steps:
        if step == "add" and not log.full:
            log.add({"text": "é" * number * 2000})
        elif step == "take":
            for text in iter(log.take, None):
                assert json.loads(text)["seq"] == expected
                expected += 1
            assert expected == log.next_seq
            furthest = max(furthest, expected - 1)
        elif step == "ack" and number < expected:
            log.acknowledge(number)
            acknowledged = max(acknowledged, number)
        elif step == "seek" and log.first_seq - 1 <= number <= furthest:
            log.seek(number)
            expected, acknowledged = number + 1, max(acknowledged, number)
        assert log.first_seq <= (acknowledged + 1 if acks else furthest + 1)


def test_the_log_stays_within_its_size():
    log = ReplyLog(acks=False)
    for _ in range(5000):
        log.add({"text": "x" * 1000})
        log.take()
    assert 0.9 < (log.next_seq - log.first_seq) * 1000 / MAX_REPLAY_BYTES <= 1
