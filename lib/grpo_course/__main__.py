from grpo_course.cli import main

raise SystemExit(main())
