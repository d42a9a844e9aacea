"""Which of the files on a command line are to train on, and which to test on."""

from typing import Any

from typer.core import TyperCommand

from recsys_tools.errors import quoted


class Command(TyperCommand):
    """Lets `--test` take several files, as the shell makes of `--test day_2/*`.

    Click gives an option one value, and would add the others to the files to train on.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [p for p in self.get_params(ctx) if p.param_type_name == "option"]
        with_value = {name for option in options if not option.is_flag for name in option.opts}
        # The files' places: before any --test or after "--", right after a --test's value, or else.
        trained: list[int] = []
        adjoining: list[int] = []
        later: list[int] = []
        files, words = trained, enumerate(args)
        for at, word in words:
            if word == "--":
                trained += [at for at, _ in words]
            elif word == "-" or not word.startswith("-"):
                files.append(at)
            else:
                if word.partition("=")[0] == "--test":
                    files = adjoining
                elif files is adjoining:
                    files = later
                if word in with_value:
                    next(words, None)
        if trained:
            unclear = later
            args = [f"--test={word}" if at in adjoining else word for at, word in enumerate(args)]
        else:  # `--test FILE` may come first, as long as one reading alone leaves rows to train on.
            unclear = adjoining if len(adjoining + later) > 1 else []
        if unclear:
            ctx.fail(
                f"is {quoted(args[unclear[0]])} to train on or to test on? Name the files to train "
                "on first, and those to test on right after --test"
            )
        return super().parse_args(ctx, args)
