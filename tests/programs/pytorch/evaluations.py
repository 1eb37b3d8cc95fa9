"""Loops that evaluate, and loops that only look as if they do.

The first argument picks the function to run. Marks show what an evaluation must and must not hold.
"""

import copy
import sys

import torch
from torch.utils.data import DataLoader

import profd
from torch_models import Net, sgd, train

model = Net()
teacher = copy.deepcopy(model).eval()
optimizer = sgd(model)


class Rows:
    def __init__(self, count, mark):
        self.count, self.mark = count, mark

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        profd.mark(self.mark)
        return torch.ones(8)


def batches(count, mark="outside"):
    return DataLoader(Rows(count, mark))


def learn(batch):
    model(batch).sum().backward()
    optimizer.step()


def epochs(evaluate):
    for _ in range(2):
        for batch in batches(6):
            with torch.no_grad():
                teacher(batch)
            learn(batch)
        evaluate()


def run(evaluated, data):
    loss = torch.nn.MSELoss()
    for batch in data:
        loss(evaluated(batch), batch)


def between_eval_and_train(data, has_gradients):
    model.eval()
    profd.mark("inside")
    with torch.set_grad_enabled(has_gradients):
        run(model, data)
    profd.mark("inside")
    model.train()
    profd.mark("outside")


def usual():
    epochs(lambda: between_eval_and_train(batches(3, "inside"), False))


def without_no_grad():
    epochs(lambda: between_eval_and_train(batches(3, "inside"), True))


def without_a_loader():
    epochs(lambda: between_eval_and_train([torch.ones(2, 8)] * 3, False))


def one_batch():
    epochs(lambda: between_eval_and_train([torch.ones(2, 8)], True))


def before_training():
    for _ in range(2):
        between_eval_and_train([torch.ones(2, 8)] * 2, False)
    train(model, 2, optimizer)


def without_eval():
    epochs(torch.no_grad()(lambda: run(model, batches(3, "inside"))))
    profd.mark("outside")


def of_an_average_on_two_sets():
    epochs(torch.no_grad()(lambda: [run(teacher, batches(2, "inside")) for _ in range(2)]))


def without_train_but_with_a_checkpoint():
    def evaluate():
        model.eval()
        with torch.no_grad():
            run(model, batches(3, "inside"))
        torch.save({}, "checkpoint.pt")
        profd.mark("outside")

    epochs(evaluate)


def teacher_on_two_loaders():
    for first, second in zip(batches(8), batches(8), strict=True):
        teacher.eval()
        with torch.no_grad():
            run(teacher, [first, second])
        learn(first)


def acts_in_eval_mode():
    for batch in batches(8):
        model.eval()
        with torch.no_grad():
            model(batch)
        model.train()
        learn(batch)
        learn(batch)


def rollouts():
    for batch in batches(8):
        with torch.no_grad():
            run(model, [batch] * 5)
        learn(batch)


def trains_in_eval_mode():
    train(model, 6, optimizer)
    model.eval()
    for batch in batches(8):
        learn(batch)


globals()[sys.argv[1]]()
