"""The rules by which --preset=auto chooses hyperparameters."""

from hypothesis import given
from hypothesis import strategies as st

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


def test_more_speed_buys_a_larger_model_only_where_the_text_can_carry_it():
    def size(*arguments):
        flags = planned(*arguments)
        return flags["n_layer"] * flags["d_model"] ** 2

    assert size(10**8, LAPTOP, 1) < size(10**8, LAPTOP, 60) < size(10**8, A100, 60)
    assert size(20_000, A100, 60) == size(20_000, LAPTOP, 60) < size(10**8, LAPTOP, 60)
    assert planned(10**8)["dropout"] == 0 < planned(300_000)["dropout"]
    counts = [subword_count(size, 0, A100.flops, 10) for size in (5e4, 1e6, 5e8)]
    assert 512 == counts[0] < counts[1] < counts[2] <= 32_768
    assert subword_count(45_000, 1100, LAPTOP.flops, 5) == 1024  # A short text in Chinese.


def test_a_scarce_text_is_guarded_against_learning_by_heart():
    scarce, ample = planned(30_000), planned(80_000)
    assert scarce["tie_weight"] and not ample["tie_weight"]
    assert scarce["weight_decay"] > 2 * ample["weight_decay"]


def test_a_narrow_model_reads_many_short_streams():
    narrow, wide = planned(3 * 10**6, LAPTOP, 2), planned(10**8, LAPTOP, 60)
    assert (narrow["tgt_len"], narrow["train_batch_size"]) == (32, 64)
    assert wide["tgt_len"] > 32
