"""Whole programs, as users start them: the demo, the examples, and compute-sanitizer."""

import os
import re
import sys

import pytest
from support.harness import GPU, ROOT
from support.models import small
from support.programs import python, torchrun

from moe_comm import Dispatcher
from moe_comm.cli import demo


@pytest.mark.parametrize("launcher", [python, torchrun])
def test_demo(launcher):
    done = launcher("-m", "moe_comm", "demo", "--ranks=2", "--tokens=100")
    assert done.returncode == 0, done.stderr
    assert f"transport: {'nvshmem' if GPU else 'collective'}" in done.stdout
    rows = re.findall(r"^ +\d +(\S+) +(\d+) ", done.stdout, re.MULTILINE)
    assert [held for held, _ in rows] == ["0-15", "16-31"]
    assert sum(int(count) for _, count in rows) == 2 * 100 * 8
    assert "OK: every rank matches" in done.stdout


def demo_with_a_wrong_combine():
    combine = Dispatcher.combine
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dispatcher, "combine", lambda ep, y, plan: combine(ep, y.flip(0), plan))
        return demo._run(20, "cpu", "auto")


def test_demo_notices_a_wrong_result(on_ranks):
    assert on_ranks(3, demo_with_a_wrong_combine) == [False] * 3


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--ranks=0"], "'0' is not a positive"),
        (["--device=cpu", "--transport=nvshmem"], "is a CPU"),
    ],
)
def test_demo_refuses_without_a_traceback(flags, text):
    done = python("-m", "moe_comm", "demo", "--ranks=1", *flags)
    assert done.returncode and text in done.stderr and "Traceback" not in done.stderr


def test_readme_example(tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    done = torchrun(tmp_path / "example.py")
    assert done.returncode == 0, done.stderr


EXAMPLES = ROOT / "examples"


def test_training_on_two_ranks_follows_one_process():
    runs = [launcher(EXAMPLES / "train.py") for launcher in (python, torchrun)]
    assert not any(done.returncode for done in runs), [done.stderr for done in runs]
    one, two = ([*map(float, re.findall(r"loss (\S+)", done.stdout))] for done in runs)
    assert len(one) == 8 and one[-1] < 0.9 * one[0] and two == pytest.approx(one, rel=1e-3)


REAL_MODEL = pytest.mark.skipif(
    not os.environ.get("MOE_COMM_TEST_MODEL"), reason="downloads 2.7 GB"
)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=REAL_MODEL)])
def test_a_tuned_model_reloads_in_one_plain_process(real, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    script = EXAMPLES / "finetune.py", "--output", tmp_path / "tuned"
    if not real:
        small("granitemoe").save_pretrained(tmp_path)
        words = Tokenizer(models.WordLevel({"?": 0, ".": 1, "the": 2, "What": 3}, "?"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".", pad_token="?")
        tokenizer.save_pretrained(tmp_path)
        script += "--model", tmp_path
    # NCCL and Accelerate accept ranks that share a GPU only with these variables.
    each = "--no-python", "sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$@"', "sh", sys.executable
    variables = {"ACCELERATE_BYPASS_DEVICE_MAP": "true", "NCCL_SOCKET_IFNAME": "lo"}
    done = torchrun(*each, *script, "--steps", 4, **variables)
    assert done.returncode == 0, done.stderr
    losses = [*map(float, re.findall(r"'loss': '([^']+)'", done.stdout))]
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert (tmp_path / "tuned/model.safetensors.index.json").exists(), "the experts were sharded"
    done = python(*script, "--check")
    assert done.returncode == 0 and "the same logits" in done.stdout, done.stderr


@REAL_MODEL
def test_granite_generates_the_tokens_of_one_process():
    done = torchrun(EXAMPLES / "generate.py", "--check")
    assert done.returncode == 0 and done.stdout.count("the same tokens") == 2, done.stderr
    assert len({*re.findall(r", (\d+) tokens", done.stdout)}) == 2


@pytest.mark.alone
def test_the_survivors_of_a_killed_rank_go_on():
    done = python(ROOT / "examples/lose_a_rank.py")
    assert done.returncode == 0, done.stdout + done.stderr
    transport = "nvshmem" if GPU else "collective"
    assert "Ranks (2,) are masked" in done.stdout and f"opened the {transport}" in done.stdout
