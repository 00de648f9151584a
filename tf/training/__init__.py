"""The parts of a training run. main.py puts them together, and has the training loop itself.

Before the loop:
    start.py           starts the ranks, and opens the corpus
    run.py             a run in its model folder, from joining the ranks to the final score
    resume.py          finds the checkpoint to start from
    describe.py        makes the run's model.json
    same_settings.py   checks that all ranks train the same run
    resource_check.py  checks the memory and the disk

One step:
    step.py            the whole step, on any number of ranks: start here
    gradients.py       the forward and backward pass, with compiled_gradient.py and
                       output_gradient.py
    schedule.py, loss_scale.py, ngram_optimizer.py

Between steps:
    hooks.py           makes the monitor, the saver and the pacer for the loop
    monitor.py         measures the run, and tracks the best validation
    divergence.py      stops a run that has diverged
    saver.py           decides when to save; state.py has what a checkpoint holds
    stop_signals.py    stops all ranks together on Ctrl-C
    pacing.py          fits the run's length to --minutes
    validation.py      the text that validations read

Output:
    reporter.py        everything that a run tells its user, as log lines
    terminal_reporter.py   the same as a progress bar, for a run of auto on a terminal
    curves.py          the report, history.json and TensorBoard
    verdict.py         what the score of a run of auto means, and what would improve it
"""
