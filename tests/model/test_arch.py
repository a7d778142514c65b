import pytest

from jitkern._model.arch import compile_target, parse_arch, parse_archs
from jitkern._model.dtypes import parse_dtype
from tests.support.processes import cli


@pytest.mark.parametrize(
    "spelling", ["sm_90", "sm_90a", "sm90", "90", "9.0", "9.0a", 90, 9.0, " SM_90A\r\n", "9.0+PTX"]
)
def test_every_spelling_of_hopper_is_one_arch(spelling):
    assert parse_arch(spelling) == 90


def test_three_digit_archs():
    assert [parse_arch(s) for s in ("10.0", "sm_103a", "120", "12.1")] == [100, 103, 120, 121]


def test_targets_from_hopper_on_are_arch_specific():
    assert [compile_target(a) for a in (89, 90, 120)] == ["sm_89", "sm_90a", "sm_120a"]


def test_lists_follow_torch():
    assert parse_archs(["8.0;8.6 9.0+PTX", "sm_90a,Ada;"]) == (80, 86, 90, 89)


@pytest.mark.parametrize("spelling", ["", "sm_75", "9", "banana", "sm_9000", "../90", "gfx90a"])
def test_a_bad_arch_is_refused_with_the_choices(spelling):
    with pytest.raises(ValueError, match="sm_80, sm_86"):
        parse_archs([spelling])


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", "torch.bfloat16", " bf16\n"])
def test_dtype_spellings(spelling):
    assert parse_dtype(spelling) == "bfloat16"


@pytest.mark.parametrize(
    "text", ["7.0 7.5 8.0 9.0+PTX", "75-real;80-real;90a-real;90-virtual", "Turing;8.0;Hopper+PTX"]
)
def test_an_images_list_loses_only_its_old_archs(text):
    assert parse_archs([text]) == (80, 90)


def test_the_command_says_what_it_skips():
    words = ["warm", "--op", "ltx2_residual_add3", "--check", "--arch"]
    assert "skipping sm_75" in cli(*words, "7.5;8.0", status=1).stderr
    assert "sm_70, sm_75 is too old" in cli(*words, "7.0;7.5", status=2).stderr
