"""Whatever is sent arrives in order with its own descriptors, however the reads fall."""

import os
import select

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from safe_torch.base import procfs
from safe_torch.base.incident import Value
from safe_torch.protocol import messages, moves, questions
from safe_torch.protocol.link import LinkToProcess, LinkToSupervisor, descriptor_pair
from safe_torch.protocol.steps import Step

any_text = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from(["\udc80", "\n"]), max_size=20)
replies = st.one_of(
    st.builds(messages.SnapshotLink, any_text),
    st.builds(messages.Failed, any_text),
    st.builds(messages.Listening, st.dictionaries(any_text, any_text, max_size=2)),
    st.builds(moves.MoveProgress, st.just(Step("variable", "x" * 3000)), st.integers()),
)


class Conversation(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.open_before = procfs.own_descriptors()
        ours, theirs = descriptor_pair()
        self.sender, self.receiver, self.in_flight = LinkToSupervisor(theirs), LinkToProcess(ours), []

    @rule(reply=replies, count=st.integers(0, 3))
    def send(self, reply, count):
        pipes = [os.pipe() for _ in range(count)]
        self.sender.send(reply, [read_end for read_end, _ in pipes])
        self.in_flight.append((reply, [procfs.inode_of(read_end) for read_end, _ in pipes]))
        for end in sum(pipes, ()):
            os.close(end)

    @rule()
    def fail_to_send(self):
        with pytest.raises(TypeError):
            self.sender.send(messages.SnapshotLink(object()), [0])

    @rule()
    def read_ahead(self):
        if select.select([self.receiver], [], [], 0)[0]:
            self.receiver.fill()

    @rule()
    def receive(self):
        if self.in_flight:
            reply, descriptors = self.receiver.receive()
            assert (reply, list(map(procfs.inode_of, descriptors))) == self.in_flight.pop(0)
            for descriptor in descriptors:
                os.close(descriptor)

    def teardown(self):
        self.sender.close()
        self.receiver.close()
        assert procfs.own_descriptors() <= self.open_before


TestConversation = Conversation.TestCase
TestConversation.settings = settings(derandomize=True, deadline=None, max_examples=40, stateful_step_count=25)


def test_a_message_of_the_wrong_direction_or_shape_is_refused():
    for line in (messages.encode(messages.Stay()), b'{"type": "Dormant", "pid": "one"}', b"[", b"1"):
        with pytest.raises(ValueError):
            messages.decode_reply(line)


def test_an_answer_has_its_questions_type():
    answer = messages.decode_reply(messages.encode(messages.Answer(1, [Value("x\udc80", shape=[2])])))
    assert questions.LargestValues().read_answer(answer.answer) == [Value("x\udc80", shape=[2])]
