"""`keelrl train`."""

from collections.abc import Sequence

from keelrl.cli._output import output_of_training, report_run, stdout_reserved


def run(argv: Sequence[str]) -> int:
    if _has_seeds(argv):
        from keelrl.cli._seeds import train_seeds

        return train_seeds(argv)

    from keelrl.cli._train_flags import parse_train
    from keelrl.training import train

    arguments, several = parse_train(argv)
    if several["jobs"] is not None:
        raise ValueError("--jobs says how many seeds train at once. Give --seeds too.")
    as_json = arguments.pop("json")
    with output_of_training(as_json):
        result = train(progress=True, **arguments)
    report_run(result, as_json=as_json)
    return 0


def _has_seeds(argv: Sequence[str]) -> bool:
    """For a built-in algorithm it loads no torch, which only the seeds' own processes need."""
    flags = {word.partition("=")[0] for word in argv}
    if "--seeds" not in flags or flags & {"-h", "--help"}:
        return False
    if argv[0].isalnum():
        return True
    from keelrl.cli._train_flags import parse_train

    with stdout_reserved("--json" in argv):  # the flag may be one of the algorithm's own
        return parse_train(argv)[1]["seeds"] is not None
