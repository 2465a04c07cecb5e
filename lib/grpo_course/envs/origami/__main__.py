"""Check a crease pattern in a .fold file, and print the result as JSON."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from grpo_course.envs.origami import check, read_fold, write_fold
from grpo_course.support.errors import CourseError
from grpo_course.support.files import atomic, check_picture


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 if the file was read, whether or not it folds; 2 if it is broken."""
    parser = argparse.ArgumentParser(prog="python -m grpo_course.envs.origami", description=__doc__)
    parser.add_argument("file", metavar="FILE.fold")
    parser.add_argument("--draw", type=Path, metavar="PICTURE", help="draw it, to a .png, .svg or .pdf file")
    parser.add_argument("--write", metavar="OUT.fold", help="write the pattern with its angles and faces")
    parser.add_argument("--write-folded", metavar="OUT.fold", help="write the folded form, in 3D")
    args = parser.parse_args(argv)
    try:
        check_picture("--draw", args.draw)
        pattern = read_fold(args.file)
        if args.draw:
            from grpo_course.envs.origami.drawing import draw_pattern

            with atomic(args.draw) as file:
                draw_pattern(pattern).savefig(file, format=args.draw.suffix[1:].lower(), dpi=150)
        if args.write:
            write_fold(pattern, args.write)
        if args.write_folded:
            write_fold(pattern, args.write_folded, folded=True)
    except (CourseError, OSError) as failure:
        print(f"origami: {failure}", file=sys.stderr)
        return 2
    print(json.dumps(check(pattern)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
