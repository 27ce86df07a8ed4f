"""A whole training step in one graph. The reference is the same step, run eagerly from the same seed."""

import functools

import pytest
import torch
from graph_checks import assert_eager, assert_replays, assert_same, needs_gpu, randn
from torch import nn

import taut.graph
from taut.graph import wrap

pytestmark = needs_gpu
STEP_COUNT = 12


@pytest.fixture(autouse=True)
def enable_gradients(reset_graph_settings):
    with torch.enable_grad():
        yield


def make_adamw(parameters, **options):
    return torch.optim.AdamW(parameters, **{"lr": torch.tensor(0.01, device="cuda"), "capturable": True} | options)


class Trainer:
    def __init__(self, make_optimizer=make_adamw, dtype=torch.bfloat16):
        torch.manual_seed(1)
        shared = nn.Linear(32, 32)  # Used twice, so autocast's weight cache affects the rounding of its gradient.
        layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), shared, nn.Dropout(0.25), shared, nn.Linear(32, 16)
        self.model = nn.Sequential(*layers).cuda()
        self.optimizer = make_optimizer(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEP_COUNT)
        self.scaler = torch.amp.GradScaler(enabled=dtype is torch.float16, growth_interval=3)
        self.dtype = dtype

    def backpropagate(self, x):
        with torch.autocast("cuda", self.dtype):
            loss = nn.functional.mse_loss(self.model(x), x)
        self.scaler.scale(loss).backward()
        return loss

    def update(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self, x, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)
        loss = self.backpropagate(x)
        self.update()
        return loss

    def step_and_clear(self, x):
        loss = self.backpropagate(x)
        self.update()
        self.optimizer.zero_grad()
        return loss

    def step_with_scheduler(self, x):
        loss = self.step(x)
        self.scheduler.step()
        return loss


def check_training(get_step, after_step=lambda trainer, index: trainer.scheduler.step(), row_counts=(8,), **options):
    """Compares the losses, the values that `after_step` returns, and the final weights, gradients and state."""
    assume_static, histories = options.pop("assume_static", False), []
    for transform in (lambda step: step, functools.partial(wrap, assume_static=assume_static)):
        trainer = Trainer(**options)
        step, history = transform(get_step(trainer)), []
        for index, row_count in enumerate(row_counts * STEP_COUNT):
            history += [step(randn(row_count, 16)), after_step(trainer, index)]
        gradients = [parameter.grad for parameter in trainer.model.parameters()]
        histories.append([history, trainer.model.state_dict(), gradients, trainer.optimizer.state_dict()["state"]])
    assert_same(histories[1], histories[0])
    return step


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"assume_static": True},
        {"make_optimizer": functools.partial(make_adamw, foreach=False)},
        {"make_optimizer": functools.partial(make_adamw, fused=True)},
        {"make_optimizer": functools.partial(make_adamw, fused=True), "dtype": torch.float16},
        {"make_optimizer": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), "after_step": lambda *_: None},
    ],
)
def test_training_step_replays(options):
    assert_replays(check_training(lambda trainer: trainer.step, **options))


@pytest.mark.parametrize(("mode", "validate"), [("adaptive", False), ("standard", True)])
def test_training_step_in_other_modes(mode, validate):
    taut.graph.configure(replay_mode=mode, validate=validate)
    stats = check_training(lambda trainer: trainer.step).stats()
    assert (stats["capture_count"], stats["validation_failures"]) == (1, 0)


def test_each_way_of_clearing_gradients():
    assert_replays(check_training(lambda trainer: trainer.step_and_clear))
    assert_replays(check_training(lambda trainer: functools.partial(trainer.step, set_to_none=False)))

    def update_and_clear(trainer, index):
        trainer.update()
        trainer.optimizer.zero_grad()

    assert_replays(check_training(lambda trainer: trainer.backpropagate, update_and_clear))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradient_accumulation(set_to_none):
    def update_every_third_step(trainer, index):
        if index % 3 == 2:
            trainer.update()
            trainer.optimizer.zero_grad(set_to_none)

    check_training(lambda trainer: trainer.backpropagate, update_every_third_step, row_counts=(8, 8, 8))


def test_graphs_of_two_batch_sizes_keep_their_own_gradients():
    def sum_gradient(trainer, index):
        return trainer.model[0].weight.grad.sum()

    assert_replays(check_training(lambda trainer: trainer.step, sum_gradient, row_counts=(8, 8, 5)), capture_count=2)


def test_gradients_that_the_caller_keeps_are_not_overwritten():
    assert_replays(check_training(lambda trainer: trainer.step, lambda trainer, _: trainer.model[0].weight.grad))
    step = check_training(lambda trainer: trainer.step, lambda trainer, _: trainer.model[0].weight.grad[0])
    assert_eager(step, "a view of the previous step's gradient")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.register_hook(torch.neg),
        lambda model: model[0].weight.register_post_accumulate_grad_hook(
            lambda weight: weight.grad.neg_() is None or None
        ),
        lambda model: model[0].requires_grad_(False),
        lambda model: model[4].eval(),
    ],
)
def test_changes_to_the_model_cause_a_new_capture(change):
    def change_once(trainer, index):
        if index == 6:
            change(trainer.model)

    assert_replays(check_training(lambda trainer: trainer.step, change_once), capture_count=2)


@pytest.mark.parametrize(
    ("make_optimizer", "method", "advice"),
    [
        (functools.partial(make_adamw, lr=0.01), "step", "'lr' changed repeatedly after capture; hold the learning"),
        (
            functools.partial(torch.optim.SGD, lr=0.1),
            "step",
            "'lr' changed repeatedly after capture; hold the learning",
        ),
        (lambda parameters: make_adamw(parameters, lr=torch.tensor(0.01)), "step", "learning rate in a GPU tensor"),
        (torch.optim.AdamW, "step", "capturable=True"),
        (make_adamw, "step_with_scheduler", "call scheduler.step() outside"),
    ],
)
def test_host_state_of_an_optimizer_runs_eagerly_with_advice(make_optimizer, method, advice):
    assert_eager(check_training(lambda trainer: getattr(trainer, method), make_optimizer=make_optimizer), advice)


def test_a_capture_that_fails_after_the_backward_pass_restores_gradients_and_host_state():
    """GradScaler reads its overflow flag on the host, unless the optimizer is fused."""
    assert_eager(check_training(lambda trainer: trainer.step, dtype=torch.float16), "wait for the GPU")


def test_autograd_graphs_that_cross_the_call_run_eagerly():
    first, second = nn.Linear(8, 8).cuda(), nn.Linear(8, 8).cuda()

    def return_live_graph(x):
        first(x).square().sum().backward()
        return second(x)

    wrapped = wrap(return_live_graph)
    for _ in range(5):
        x = randn(4, 8)
        assert_same(torch.autograd.grad(wrapped(x).sum(), second.weight)[0], x.sum(0).expand(8, 8))
    assert_eager(wrapped, "gradients")

    wrapped = wrap(lambda x: x.square().sum().backward())
    for _ in range(5):
        x = randn(8, requires_grad=True)
        wrapped(x)
        assert_same(x.grad, 2 * x.detach())
    assert_eager(wrapped, "gradients")
