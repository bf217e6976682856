"""Sending, receiving and deleting, one message at a time."""

import re
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest

from support.digests import md5_of_body
from support.queues import LONG, bodies, reason, refused, string
from support.waiting import now_ms

MIB = 1 << 20
BODIES = {
    "plain": "hello",
    "unicode": "größe 大きさ 🦀 \u0085\u2028\ud7ff\ue000\ufffd\U0010ffff",
    "line ends": "a\rb\nc\r\nd\n\r",
    "white space": " \t ",
    "xml": "<a b=\"c\" d='e'>&amp; &#xD; <![CDATA[x]]></a>",
    "json": '{"a": "\\u0000\\n", "b": [1, 2]}',
    "form": "a+b=c&d=%20%zz",
    "largest": "x" * MIB,
    "largest when escaped": "é" * (MIB // 2),
}


def test_a_message_is_sent_received_and_deleted(queue):
    sent = queue.send("hello")
    assert set(sent) == {"MessageId", "MD5OfMessageBody", "ResponseMetadata"}
    assert str(UUID(sent["MessageId"])) == sent["MessageId"]
    assert queue.counts() == (1, 0, 0)
    [message] = queue.receive_message()["Messages"]
    assert set(message) == {"MessageId", "ReceiptHandle", "MD5OfBody", "Body"}
    assert (message["MessageId"], message["Body"]) == (sent["MessageId"], "hello")
    assert queue.counts() == (0, 1, 0)
    assert "Messages" not in queue.receive_message()
    queue.delete(message)
    assert queue.counts() == (0, 0, 0)
    queue.delete(message)


@pytest.mark.parametrize("kind", BODIES)
def test_a_body_arrives_unchanged(queue, kind):
    digest = md5_of_body(BODIES[kind])
    assert queue.send(BODIES[kind])["MD5OfMessageBody"] == digest
    message = queue.next()
    assert md5_of_body(message["Body"]) == message["MD5OfBody"] == digest


@pytest.mark.parametrize("character", [0, 8, 0x1B, 0xFFFE, 0xFFFF])
def test_characters_that_xml_lacks_are_refused(queue, character):
    with refused("InvalidMessageContents"):
        queue.send(f"a{chr(character)}")


def test_a_body_has_1_byte_to_1_mib(queue):
    with refused("MissingParameter"):
        queue.send("")
    with refused("InvalidParameterValue"):
        queue.send("x" * (MIB + 1))
    assert queue.counts() == (0, 0, 0)


def test_the_size_limit_of_a_queue_counts_bytes_and_attributes(create):
    queue, attributes = create(MaximumMessageSize=1024), {"n": string("v")}
    room = 1024 - len("nStringv")
    queue.send("x" * room, MessageAttributes=attributes)
    with refused("InvalidParameterValue"):
        queue.send("x" * (room + 1), MessageAttributes=attributes)
    with refused("InvalidParameterValue"):
        queue.send("é" * 513)


def test_a_receive_takes_as_many_as_it_asks_for(queue):
    for number in range(13):
        queue.send(str(number))
    assert bodies(queue.receive_message()["Messages"]) == ["0"]
    assert bodies(queue.receive()) == [str(number) for number in range(1, 11)]
    assert bodies(queue.receive()) == ["11", "12"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MaxNumberOfMessages", 0),
        ("MaxNumberOfMessages", 11),
        ("WaitTimeSeconds", -1),
        ("WaitTimeSeconds", 21),
        ("VisibilityTimeout", -1),
        ("VisibilityTimeout", 43_201),
    ],
)
def test_a_receive_keeps_to_its_ranges(queue, name, value):
    with refused("InvalidParameterValue"):
        queue.receive(**{name: value})


def test_empty_lists_and_maps_are_like_absent_ones(queue):
    queue.send(MessageAttributes={}, MessageSystemAttributes={})
    [message] = queue.receive(AttributeNames=[], MessageAttributeNames=[])
    assert set(message) == {"MessageId", "ReceiptHandle", "MD5OfBody", "Body"}


def test_receivers_side_by_side_get_each_message_once(queue):
    def drain(_):
        seen = []
        while messages := queue.receive(MaxNumberOfMessages=3):
            seen += [message["MessageId"] for message in messages]
        return seen

    with ThreadPoolExecutor(6) as pool:
        sent = [answer["MessageId"] for answer in pool.map(queue.send, ["same"] * 60)]
        assert len(set(sent)) == 60
        assert sorted(sum(pool.map(drain, range(6)), [])) == sorted(sent)


def test_a_standard_queue_is_not_held_up_by_a_group(queue):
    for body in "ab":
        queue.send(body, MessageGroupId="tenant")
    assert [message["Attributes"]["MessageGroupId"] for message in queue.receive()] == ["tenant"] * 2


def test_a_delayed_message_is_not_early(queue):
    before = now_ms()
    queue.send("late", DelaySeconds=1)
    assert queue.next()["Body"] == "late"
    assert now_ms() - before >= 1000


def test_the_delay_of_a_queue_holds_unless_a_message_has_its_own(create):
    queue = create(DelaySeconds=LONG)
    queue.send("delayed")
    queue.send("at once", DelaySeconds=0)
    assert queue.counts() == (1, 0, 1)
    assert bodies(queue.receive()) == ["at once"]


@pytest.mark.parametrize("seconds", [-1, 901])
def test_a_delay_is_at_most_15_minutes(queue, seconds):
    with refused("InvalidParameterValue"):
        queue.send(DelaySeconds=seconds)


@pytest.mark.parametrize("mib", [4, 8])
def test_a_request_over_4_mib_is_told_the_limit(queue, mib):
    with refused("InvalidParameterValue", 413) as raised:
        queue.send("x" * mib * MIB)
    assert re.search("4 MiB|4194304", reason(raised))
    queue.send("small")
    assert bodies(queue.receive()) == ["small"]
