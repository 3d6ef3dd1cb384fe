"""Who gets KV blocks and who is preempted: one example of each rule. A block has 16 tokens."""

import pytest

from hotstage.protos.worker_pb2 import Offer
from hotstage.scheduler.preemption import Preempt
from hotstage.scheduler.sequence import Stage
from tests.support.by_hand import ByHand


def test_a_prompt_that_the_next_step_has_no_room_for_takes_no_blocks():
    worker = ByHand()
    worker.prompt("first", 200, ttft_s=5)
    worker.prompt("second", 200, ttft_s=6)
    assert worker.admit() == ["first"]
    worker.prompt("more urgent", 200, ttft_s=1)
    assert worker.admit() == ["more urgent"]


@pytest.mark.parametrize(("output_tokens", "admitted"), [(50, ["a", "b"]), (200, ["a"])])
def test_a_sequence_waits_if_the_expected_outputs_would_overfill_the_pool(output_tokens, admitted):
    worker = ByHand(kv_blocks=20)
    for name in "ab":
        worker.prompt(name, 10, output_tokens=output_tokens)
    assert worker.admit() == admitted


@pytest.mark.parametrize(("kv_blocks", "admitted"), [(5, ["second"]), (4, [])])
def test_admission_leaves_each_running_sequence_a_block_to_grow_into(kv_blocks, admitted):
    worker = ByHand(kv_blocks=kv_blocks)
    worker.stream("first", output_tokens=40, expected_tokens=1)
    worker.prompt("second", 4, output_tokens=40, expected_tokens=1)  # Each starts with 2 blocks.
    assert worker.admit() == admitted


def test_a_higher_class_preempts_the_youngest_of_a_lower_one_which_then_cools_off():
    worker = ByHand(kv_blocks=20)
    old, young = (worker.stream(name, "batch", tokens=120, output_tokens=5) for name in "ab")
    chat = worker.prompt("chat", 100, output_tokens=5)
    assert worker.admit() == ["chat"]
    assert (old.stage, young.stage) == (Stage.RUNNING, Stage.WAITING)
    worker.scheduler.end(chat)
    assert worker.admit() == []
    worker.now += 10
    assert worker.admit() == ["b"]


@pytest.mark.parametrize(("min_share", "admitted"), [(0, ["chat"]), (0.1, [])])
def test_a_class_with_a_min_share_keeps_one_sequence(min_share, admitted):
    worker = ByHand(kv_blocks=20, batch={"min_share": min_share})
    worker.stream("document", "batch", tokens=120, output_tokens=5)
    worker.prompt("chat", 250, output_tokens=5)
    assert worker.admit() == admitted


def test_a_class_that_is_owed_its_share_and_has_nothing_running_is_admitted_first():
    worker = ByHand(batch={"min_share": 0.1})
    worker.prompt("chat", 20)
    worker.lane_of(worker.prompt("document", 20, "batch")).owed_s = 0.1
    assert worker.admit() == ["document", "chat"]


def test_a_light_tenant_preempts_a_heavy_one_that_fills_the_class():
    worker = ByHand(chat={"max_batch_size": 3})
    flood = [worker.stream(name, tenant="flood") for name in "abc"]
    worker.lane_of(flood[0]).fairness.charge("flood", 2000, weight=1)
    worker.prompt("light", 20, ttft_s=1, tenant="light")
    assert worker.admit() == ["light"]
    assert [sequence.stage for sequence in flood] == [Stage.RUNNING, Stage.RUNNING, Stage.WAITING]


def test_when_a_decode_finds_no_free_block_the_lowest_class_is_preempted():
    worker = ByHand(kv_blocks=5)
    document = worker.stream("document", "batch", tokens=16, output_tokens=40, expected_tokens=1)
    worker.stream("chat", tokens=16, output_tokens=40, expected_tokens=1)
    for _ in range(16):
        worker.step()
    assert worker.scheduler.schedule(worker.now) == Preempt([document])


@pytest.mark.parametrize(("traffic_class", "admitted"), [("chat", ["next"]), ("batch", [])])
def test_a_lower_class_starts_no_hand_off_while_offers_pin_half_the_pool(traffic_class, admitted):
    worker = ByHand(kv_blocks=20)
    offered = worker.stream("offered", "batch", tokens=160, output_tokens=5)
    worker.core.producer.offer(offered.key, 0, offered.table, 160)
    worker.scheduler.end(offered)
    worker.prompt("next", 20, traffic_class, run={"hand_off": True})
    assert worker.admit() == admitted


@pytest.mark.parametrize(("traffic_class", "pulls"), [("chat", 4), ("batch", 2)])
def test_a_lower_class_pulls_about_8192_tokens_at_a_time(traffic_class, pulls):
    worker = ByHand()
    for name in "abcd":
        worker.prompt(name, 5000, traffic_class, run={"take_over": Offer(tokens=5000)})
    assert len(worker.admit()) == pulls
