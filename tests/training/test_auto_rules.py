"""The rules by which --preset=auto chooses hyperparameters."""

from hypothesis import given
from hypothesis import strategies as st

from transformer_xl.config import auto_machine
from transformer_xl.config.auto_rules import Machine, Tokens, plan, subword_count
from transformer_xl.config.command_settings import RunSettings

LAPTOP, A100 = Machine(3e11, amp=False, gpu=False), Machine(2.5e14, amp=True, gpu=True)


def planned(count, machine=LAPTOP, minutes=10, **chosen):
    return plan(Tokens(count, 2000), machine, minutes, chosen, fine_tuning=False).flags


@given(
    st.integers(30, 10**10),
    st.sampled_from([LAPTOP, A100, Machine(1e15, True, True, ranks=6)]),
    st.floats(0.05, 1e4),
    st.fixed_dictionaries(
        {},
        optional={
            "d_model": st.sampled_from([6, 410]),
            "n_head": st.integers(1, 9),
            "batch_chunk": st.integers(1, 5),
            "train_steps": st.integers(1, 10**5),
            "optimizer": st.just("lamb"),
            "dropout": st.sampled_from([0.0, 0.6]),
            "eval_interval": st.just(0),
        },
    ),
)
def test_every_plan_is_a_valid_run_that_keeps_the_given_flags(count, machine, minutes, chosen):
    flags = planned(count, machine, minutes, **chosen)
    assert all(flags.get(name, value) == value for name, value in chosen.items())
    settings = RunSettings.build(flags | chosen, given=chosen)
    assert settings.train.micro_batch_size % machine.ranks == 0
    assert settings.optimizer.warmup_steps <= settings.train.train_steps // 4


def size(*arguments):
    flags = planned(*arguments)
    return flags["n_layer"] * flags["d_model"] ** 2


def test_more_time_or_speed_buys_a_larger_model():
    assert size(10**8, LAPTOP, 1) < size(10**8, LAPTOP, 60) < size(10**8, A100, 60)


def test_a_short_text_limits_the_model_whatever_the_speed():
    assert size(20_000, A100, 60) == size(20_000, LAPTOP, 60) < size(10**8, LAPTOP, 60)


def test_only_a_text_that_is_read_many_times_gets_dropout():
    read_once = planned(10**8)
    read_often = planned(300_000)
    assert read_once["dropout"] == 0 < read_often["dropout"]
    assert read_once["ngram_dropout"] == 0 < read_often["ngram_dropout"]


def test_the_vocabulary_grows_with_the_text():
    counts = [subword_count(size, 0, A100.flops, 10) for size in (5e4, 1e6, 5e8)]
    assert 512 == counts[0] < counts[1] < counts[2] <= 32_768


def test_a_large_alphabet_gets_more_subwords():
    assert subword_count(45_000, 1100, LAPTOP.flops, 5) == 1024  # A short text in Chinese.


def test_a_scarce_text_is_guarded_against_learning_by_heart():
    scarce = planned(30_000)
    ample = planned(80_000)
    assert scarce["tie_weight"] and not ample["tie_weight"]
    assert scarce["weight_decay"] > 2 * ample["weight_decay"]


def test_a_narrow_model_reads_many_short_sequences():
    narrow = planned(3 * 10**6, LAPTOP, 2)
    wide = planned(10**8, LAPTOP, 60)
    assert narrow["tgt_len"] < wide["tgt_len"]
    assert narrow["train_batch_size"] >= 64


def test_every_plan_has_the_match_model():
    assert planned(30)["match_window"] == planned(10**9, A100)["match_window"] > 0


def test_a_typical_machine_has_only_the_cores_that_may_be_used(monkeypatch):
    monkeypatch.setattr(auto_machine, "usable_cores", lambda: 1)
    one_core = auto_machine.typical_machine(1).flops
    monkeypatch.setattr(auto_machine, "usable_cores", lambda: 3)
    assert auto_machine.typical_machine(1).flops == 3 * one_core
