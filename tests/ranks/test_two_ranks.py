import os
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, close, one_warning
from ranks import jobs
from torch_helpers import Net, assert_same_weights, train

import lrplan.tools
import lrplan.torch

pytestmark = [
    pytest.mark.xdist_group("ranks"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
JOBS = [
    "jobs.a_killed_job_ends_as_one_that_never_stopped",
    "jobs.ddp_thaws_whether_bound_before_or_after_wrapping",
    "jobs.the_first_thawed_update_is_averaged",
    "jobs.a_thaw_that_ddp_would_not_average_is_refused",
    "jobs.fsdp2_equals_one_process_with_one_collective_for_the_norms",
    "jobs.replicated_shards_are_not_counted_twice",
    "jobs.stale_and_flattened_parameters_are_refused",
    "jobs.an_edit_and_a_metric_reach_all_ranks_at_one_update",
    "jobs.ranks_that_disagree_are_all_told_without_a_collective",
    "jobs.an_earlier_attempts_edits_are_not_replayed",
    "jobs.tune_finds_one_plan_for_all_ranks",
    "scale_jobs.a_pipeline_equals_one_process_and_resumes",
    "scale_jobs.stages_take_edits_and_metrics_together_and_are_told_only_if_they_differ",
    "scale_jobs.a_stage_without_the_whole_is_refused",
    "scale_jobs.tensors_on_different_meshes_and_plain_ones_train_together",
    "muon_jobs.ddp_and_fsdp2_equal_one_process_and_resume",
    "muon_jobs.each_matrix_is_orthogonalised_whole_and_on_one_rank",
    "muon_jobs.trainer_resumes_under_ddp_and_fsdp2",
    "muon_jobs.accelerate_with_fsdp2_resumes_before_muon_has_moved_anything",
    "muon_jobs.lightning_with_fsdp2_resumes",
    "monitor_jobs.figures_are_of_whole_tensors",
    "trainer_jobs.accelerate_counts_each_update_once",
    "trainer_jobs.accelerate_with_fsdp2_resumes_before_a_thaw",
    "trainer_jobs.trainer_counts_a_split_batch_once",
    "trainer_jobs.trainer_resumes_exactly",
    "trainer_jobs.trainer_with_fsdp2_resumes_under_any_plan",
    "trainer_jobs.trainer_with_fsdp2_takes_over_a_stock_checkpoint",
    "trainer_jobs.trainer_with_fsdp1_is_refused",
    "trainer_jobs.lightning_with_fsdp2_resumes_under_any_plan",
]


def on_two_ranks(folder, names):
    environment = {**os.environ, "PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT / 'tests'}"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "ranks.rank", folder, rank, *names], env=environment
        )
        for rank in "01"
    ]
    try:
        return [rank.wait(900) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Starting a process costs seconds, so one pair runs all the jobs."""
    folder = tmp_path_factory.mktemp("ranks")
    assert -signal.SIGKILL in on_two_ranks(folder, ["jobs.killed"])
    on_two_ranks(folder, JOBS)
    return folder


@pytest.mark.parametrize("job", JOBS)
def test_on_two_ranks(folder, job):
    for rank in "01":
        outcome = (folder / f"{job}-{rank}").read_text()
        assert outcome == "passed", outcome


@pytest.mark.parametrize("step", [3, 6])
def test_a_run_saved_on_two_ranks_resumes_on_one(folder, step):
    whole, its = jobs.alone(jobs.PLAN, 2)
    its.run.scale(0.5, "head.weight")
    train(whole, its, range(2, 10))
    model = Net()
    jobs.load(
        model, optimizer := lrplan.torch.optimizer(model, jobs.PLAN), folder / f"whole/step-{step}"
    )
    train(model, optimizer, range(step, 10))
    assert_same_weights(model, whole, 1e-5)
    assert optimizer.run.history == its.run.history
    assert lrplan.tools.inspect(folder / f"whole/step-{step}")[0].rates == its.run.rates(step)


def test_and_under_a_changed_plan(folder):
    model = Net()
    optimizer = lrplan.torch.optimizer(
        model, jobs.PLAN.replace(rules=[{"kind": "bias", "lr": 1}], total=12)
    )
    with one_warning("total: 10 -> 12"):
        jobs.load(model, optimizer, folder / "whole/step-6")
    assert (optimizer.run.lr("head.bias"), optimizer.run.lr("head.weight")) == close((0.5, 0.0025))
    assert (
        optimizer.state[model.stem.bias]["step"],
        model.blocks[0].norm.bias in optimizer.state,
    ) == (2, False)
